"""The contract: posting, sends and handles."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from harness import LARGE, MIB, SMALL, eventually, seconds
from torch.multiprocessing.reductions import StorageWeakRef


def test_even_the_first_post_does_not_wait_for_a_stopped_peer(link):
    counts = [SMALL, LARGE, *[20_000] * 40]  # more than the ring holds

    @link.ranks()
    def _(me):
        me.meet()
        if me.rank == 1:
            me.meet()
            for seed, count in enumerate(counts):
                me.expect(count, seed, src=0)
            dist.send(me.values(SMALL), 0)
            return
        reply, tensors = (
            me.blank(SMALL),
            [me.values(count, seed) for seed, count in enumerate(counts)],
        )
        if link.cuda:
            torch.cuda.synchronize()
        with me.stopped(1):
            works = [dist.irecv(reply, 1), *(dist.isend(tensor, 1) for tensor in tensors)]
        me.meet()
        for work in works:
            work.wait()
        me.check(reply)


def test_transfers_progress_with_no_call_into_the_backend(link):
    @link.ranks(environment=link.budget(8))
    def _(me):
        tensors = [me.blank(SMALL), me.blank(LARGE), me.blank(3 * LARGE), me.blank(2 * LARGE)[::2]]
        if me.rank == 0:
            me.meet()
            works = [dist.isend(me.values(len(tensor)), 1) for tensor in tensors]
        else:
            works = [dist.irecv(tensor, 0) for tensor in tensors]
            me.meet()
            for tensor in tensors:
                eventually(lambda tensor=tensor: torch.equal(tensor, me.values(len(tensor))))
        me.meet()
        assert all(work.wait() for work in works)


def test_many_threads_share_one_group(link):
    @link.ranks()
    def _(me):
        def converse(tag):
            for turn in range(10):
                count = LARGE if turn % 4 == 0 else SMALL
                dist.send(me.values(count, tag + turn), me.peer, tag=tag)
                me.expect(count, tag + turn, src=me.peer, tag=tag)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(converse, range(4)))


def test_sends_complete_unreceived_up_to_the_budget_and_then_wait(link):
    @link.ranks(environment=link.budget(16))
    def _(me):
        fitting = [SMALL, LARGE, LARGE, LARGE]
        if me.rank == 1:
            me.meet()
            me.expect(SMALL, 0, src=0)
            me.expect(LARGE, 1, src=0)
            me.meet()  # the room that this made was enough
            for seed in (2, 3, 4):
                me.expect(LARGE, seed, src=0)
            return
        for seed, count in enumerate(fitting):
            tensor = me.values(count, seed)
            dist.send(tensor, 1)
            tensor.zero_()
        work = dist.isend(me.values(LARGE, 4), 1)
        with pytest.raises(RuntimeError, match=next(iter(link.budget(16)))):
            work.wait(seconds(0.5))
        me.meet()
        work.wait()
        me.meet()


def test_matched_transfers_need_no_budget(link):
    @link.ranks(environment={"STAGEWIRE_SEND_BUDGET": "0", "STAGEWIRE_CUDA_STAGING": "2MiB"})
    def _(me):
        for count in (0, 1, SMALL, 3 * LARGE):
            tensor = me.blank(count)
            work = dist.irecv(tensor, me.peer)
            dist.send(me.values(count, me.rank), me.peer)
            work.wait()
            me.check(tensor, me.peer)


def test_the_budget_is_reused_without_end(link):
    @link.ranks(environment=link.budget(2))
    def _(me):
        for turn in range(100):
            dist.send(me.values(25_000, turn), me.peer)
            me.expect(25_000, turn, src=me.peer)


def test_completed_sends_arrive_after_their_sender_has_gone(link):
    @link.ranks(killed=[0])
    def _(me):
        if me.rank == 0:
            for count in (SMALL, LARGE):
                dist.isend(me.values(count), 1).wait(seconds(20))
            me.die()
        with pytest.raises(RuntimeError, match="rank 0 died"):
            dist.recv(me.blank(1), 0, tag=1)
        me.expect(SMALL, src=0)
        me.expect(LARGE, src=0)


@pytest.mark.also_on("cuda-expandable", "cuda-empty-cache")
def test_dropping_the_handle_and_the_tensor_cancels_nothing(link):
    @link.ranks()
    def _(me):
        for count in (SMALL, LARGE):
            if me.rank == 0:
                dist.isend(me.values(count, 1), 1)
                dist.isend(me.values(count, 2), 1)
                me.blank(count)  # would reuse the memory, had it been freed
                me.meet()
            else:
                me.meet()
                dist.irecv(me.blank(count), 0)
                me.expect(count, 2, src=0)


def test_polling_repeated_waits_and_an_expired_wait(link):
    @link.ranks()
    def _(me):
        if me.rank == 0:
            me.meet()
            work = dist.isend(me.values(LARGE), 1)
            eventually(work.is_completed)
            return
        tensor = me.blank(LARGE)
        work = dist.irecv(tensor)
        with pytest.raises(RuntimeError, match="timed out"):
            work.wait(seconds(0.05))
        assert not work.is_completed()
        me.meet()
        eventually(work.is_completed)
        me.check(tensor)
        assert work.wait()
        assert work.wait(seconds(1))
        assert work._source_rank() == 0


def test_futures_give_the_tensor_or_the_error(link):
    @link.ranks()
    def _(me):
        if me.rank == 0:
            for count in (SMALL, LARGE, LARGE, SMALL):
                dist.isend(me.values(count), 1).get_future().wait()
            return
        for tensor in (me.blank(SMALL), me.blank(LARGE), me.blank(2 * LARGE)[::2]):
            me.check(dist.irecv(tensor.detach(), 0).get_future().wait()[0])
        work = dist.irecv(me.blank(1), 0)
        with pytest.raises(RuntimeError, match="rank 0 sent float32"):
            work.get_future().wait()
        assert work.is_completed()


def test_a_futures_callback_may_block_on_other_transfers(device):
    @device.ranks()
    def _(me):
        if me.rank == 0:
            me.meet()
            dist.send(me.values(SMALL, 1), 1)
            me.expect(1, src=1)
            dist.send(me.values(LARGE, 2), 1)
            dist.send(me.values(SMALL, 3), 1)
            return

        def receive_more(_):
            second = dist.irecv(me.blank(LARGE), 0).get_future()
            dist.send(me.values(1), 0)
            me.check(second.wait()[0], 2)
            me.expect(SMALL, 3, src=0)
            return threading.get_ident()

        future = dist.irecv(me.blank(SMALL), 0).get_future().then(receive_more)
        me.meet()
        assert future.wait() != threading.get_ident()


@pytest.mark.also_on("cuda-expandable", "cuda-empty-cache")
def test_storage_is_held_until_the_transfer_ends_and_no_longer(link):
    @link.ranks(environment=link.budget(2))
    def _(me):
        tensor = me.values(LARGE) if me.rank == 0 else me.blank(LARGE)
        storage = StorageWeakRef(tensor.untyped_storage())
        if me.rank == 0:
            work = dist.isend(tensor, 1)
            tensor.data = torch.empty(1, device=me.device)  # as Megatron does
            time.sleep(0.3)
            assert not storage.expired()
            me.meet()
        else:
            me.meet()
            work = dist.irecv(tensor, 0)
            work.wait()
            me.check(tensor)
            del tensor
        eventually(storage.expired)
        assert work.wait()


def test_a_receive_posted_while_its_message_is_being_buffered(cpu_link):
    @cpu_link.ranks()
    def _(me):
        for delay in (0.001, 0.003, 0.01, 0.03):
            tensor = me.values(15 * MIB) if me.rank == 0 else me.blank(15 * MIB)
            me.meet()
            if me.rank == 0:
                dist.send(tensor, 1)
            else:
                time.sleep(delay)
                dist.recv(tensor, 0)
                me.check(tensor)
