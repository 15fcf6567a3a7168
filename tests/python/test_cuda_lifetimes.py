"""The shim's own copies, and memory that the caching allocator hands on while a stream lags.

Each stream wait and each record_stream() in the shim has a case here or in test_cuda.py that fails
without it.
"""

import contextlib
import os
import threading
import time

import pytest
import simulated_gpu
import stagewire
import torch
import torch.distributed as dist
from harness import LARGE, SMALL, Link, as_own_host, eventually, on_a_shared_gpu, seconds

pytestmark = pytest.mark.gpu
HUGE = 16 * LARGE  # unpacking it takes longer than reading its last element
either_api = pytest.mark.parametrize("api", ["torch", "value"])


def warm_ranks(body):
    """A kernel's first launch waits for the GPU, which would hide a missing wait."""

    @Link("cuda", {"CUDA_DEVICE_MAX_CONNECTIONS": "32"}, proven=True).ranks()
    def _(me):
        strided = me.blank(2 * SMALL)[::2]
        dist.send(strided.copy_(me.values(SMALL)), me.peer)
        dist.recv(strided, me.peer)
        me.check(strided + 0)
        assert are_untouched(reuse_freed_memory(me, SMALL))
        me.meet()
        body(me)
        me.meet()  # freeing a departed rank's staging memory waits for the GPU too


def receiver(api, make=lambda me: me.values(SMALL)):
    """Runs the body on rank 1. Rank 0 sends it one tensor, when it calls `me.meet()`."""

    def run(body):
        @warm_ranks
        def _(me):
            if me.rank == 1:
                body(me)
                return
            tensor = make(me)
            me.meet()
            (dist.send if api == "torch" else stagewire.send)(tensor, 1)

    return run


def slow_to_unpack(me):
    return torch.ones(HUGE, device=me.device)


def reuse_freed_memory(me, count):
    return [torch.full((count,), 7.0, device=me.device) for _ in range(16)]


def are_untouched(tensors):
    return all(tensor.tolist() == [7] * len(tensor) for tensor in tensors)


@pytest.mark.telling
@either_api
@pytest.mark.parametrize("step", [1, 2], ids=["dense", "strided"])
def test_a_tensor_sent_on_another_stream_may_be_dropped(api, step):
    @warm_ranks
    def _(me):
        if me.rank == 1:
            me.expect(SMALL, src=0) if api == "torch" else me.check(stagewire.recv(0))
            return
        tensor, side = me.blank(step * SMALL)[::step], torch.cuda.Stream()
        tensor.copy_(me.values(SMALL))
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            me.lag(200)
            handle = (dist.isend if api == "torch" else stagewire.isend)(tensor, 1)
        del tensor
        reuse_freed_memory(me, step * SMALL)
        handle.wait()


@either_api
def test_a_second_wait_follows_the_unpacking_on_the_first_ones_stream(api):
    @receiver(api, slow_to_unpack)
    def _(me):
        target = me.blank(2 * HUGE)[::2]
        torch.cuda.synchronize()
        handle = dist.irecv(target, 0) if api == "torch" else stagewire.irecv(0, out=target)
        with torch.cuda.stream(torch.cuda.Stream()):
            me.lag(400)
            me.meet()
            handle.wait()
        handle.wait()
        assert target[-1].item() == 1


def test_a_value_may_be_waited_for_on_another_stream_than_it_was_posted_on():
    @warm_ranks
    def _(me):
        if me.rank == 0:
            tensor = me.values(SMALL)
            me.lag(300)
            stagewire.send(tensor, 1)
            return
        handle = stagewire.irecv(0, out=me.blank(SMALL))
        with torch.cuda.stream(torch.cuda.Stream()):
            me.check(handle.wait())


@pytest.mark.parametrize("target_is", ["kept", "dropped"])
def test_memory_that_a_queued_unpacking_uses_is_not_handed_on(target_is):
    @receiver("value")
    def _(me):
        target, slow = me.blank(2 * SMALL)[::2], torch.cuda.Stream()
        handle = stagewire.irecv(0, out=target)
        me.meet()
        eventually(handle.is_completed)
        with torch.cuda.stream(slow):
            me.lag(400)
            handle.wait()
        del handle
        target = target if target_is == "kept" else None
        others = reuse_freed_memory(me, SMALL) + reuse_freed_memory(me, 2 * SMALL)
        slow.synchronize()
        assert are_untouched(others)
        if target is not None:
            me.check(target)


def test_a_strided_receives_future_follows_its_unpacking():
    @receiver("torch", slow_to_unpack)
    def _(me):
        target = me.blank(2 * HUGE)[::2]
        torch.cuda.synchronize()
        future = dist.irecv(target, 0).get_future().then(lambda _: target[-1:] + 0)
        me.meet()
        assert future.wait().item() == 1


def test_a_received_value_that_another_stream_uses_may_be_dropped():
    @receiver("value")
    def _(me):
        handle, slow = stagewire.irecv(0), torch.cuda.Stream()
        me.meet()
        eventually(handle.is_completed)
        with torch.cuda.stream(slow):
            me.lag(200)
            copy = handle.wait() + 0
        del handle
        reuse_freed_memory(me, SMALL)
        slow.synchronize()
        me.check(copy)


def test_unpacking_does_not_queue_behind_the_programs_other_streams():
    @receiver("torch")
    def _(me):
        target, busy = me.blank(2 * SMALL)[::2], torch.cuda.Event()
        # Torch hands the 32 streams of a pool out in turn, so the first of these is the next.
        pools = [[torch.cuda.Stream(priority=level) for _ in range(32)] for level in range(-3, 1)]
        for pool in pools:
            with torch.cuda.stream(pool[0]):
                me.lag(1500)
        busy.record(pools[0][0])
        work = dist.irecv(target, 0)
        me.meet()
        eventually(work.is_completed)
        assert not busy.query()
        me.check(target)


@pytest.mark.parametrize("case", ["packed", "dropped"])
def test_a_replay_sends_no_memory_that_its_capture_has_reused(case):
    between_hosts = {"STAGEWIRE_LINK": "tcp", "STAGEWIRE_NCCL": "1"} if case == "packed" else {}

    @Link("cuda", between_hosts).ranks(environment=as_own_host)
    def _(me):
        main, side = torch.cuda.Stream(), torch.cuda.Stream()
        torch.cuda.set_stream(main)
        count = 1 << 16
        source, received = (torch.ones(size, device=me.device) for size in (2 * count, count))

        def step():
            if me.rank == 1:
                dist.recv(received, 0)
                return
            sent = source[::2] if case == "packed" else source[:count] * 1
            work = dist.isend(sent, 1) if case == "packed" else None
            side.wait_stream(main)
            with torch.cuda.stream(side):
                (work or dist.isend(sent, 1)).wait()
            del work, sent
            torch.full((count,), -7.0, device=me.device)
            main.wait_stream(side)

        step()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=main):
            step()
        for _ in range(10):
            received.zero_()
            graph.replay()
            assert me.rank == 0 or (received == 1).all().item()
        torch.cuda.synchronize()
        me.meet()


@pytest.mark.simulated
def test_giving_a_message_back_from_a_stalled_gpu_holds_up_no_other_transfer():
    @Link("cuda").ranks(limit=60)
    def _(me):
        if me.rank == 0:
            me.meet()
            dist.send(me.values(SMALL), 1)
            torch.cuda.synchronize()
            dist.recv(ping := torch.zeros(1), 1)
            dist.send(ping, 1)
            return

        def ping_and_resume():
            time.sleep(0.2)
            dist.send(torch.ones(1), 0)
            dist.recv(torch.ones(1), 0)
            simulated_gpu.resume(me.device)

        work = dist.irecv(me.blank(SMALL), 0)
        with contextlib.suppress(stagewire.TimeoutError):
            work.wait(seconds(0.01))
        me.meet()
        eventually(
            lambda: (each := stagewire.counters(0)).bytes_received > each.pending_receives == 0
        )
        simulated_gpu.stall(me.device)
        (pinging := threading.Thread(target=ping_and_resume)).start()
        del work
        pinging.join()
        me.expect(SMALL, src=0)


@pytest.mark.simulated
def test_a_fault_before_a_result_is_copied_back_is_its_works_error():
    @on_a_shared_gpu()
    def _(me):
        dist.all_reduce(tensor := me.values(SMALL))
        if me.rank == 0:
            me.meet()
            dist.all_reduce(tensor)
            me.meet()
            return
        torch.cuda.synchronize()
        work = dist.all_reduce(tensor, async_op=True)
        torch.cuda.synchronize()
        simulated_gpu.stall(me.device)
        me.meet()
        time.sleep(0.5)
        simulated_gpu.fault(me.device)
        time.sleep(0.3)  # for the background thread to look first
        with pytest.raises(RuntimeError, match="CUDA"):
            work.wait()
        me.meet()
        os._exit(0)  # nothing can be freed on that GPU
