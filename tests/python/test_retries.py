"""What a program gets when it gives up a receive or a barrier, and tries again."""

import asyncio
import contextlib
import gc
import multiprocessing
import os
import random
import signal
import threading
import time
import weakref
from datetime import timedelta

import pytest
import stagewire
import torch
import torch.distributed as dist
from harness import MIB, eventually, press_ctrl_c, process_state, seconds

SHORT = 0.02
WITH_A_HANDLE = "dist.irecv", "batch", "queue"
patience = seconds(40)  # the group's timeout, for the waits that are given one


def set_timeout(duration):
    global patience
    patience = duration
    dist.group.WORLD.set_timeout(duration)


def receivers(me, count=4):
    """Each way to receive floats from rank 0: its name, a send, and a blocking receive."""
    (stage,) = stagewire.Pipeline().stages

    def plain():
        tensor = me.blank(count)
        dist.recv(tensor, 0)
        return tensor

    def with_handle():
        tensor = me.blank(2 * count)[::2]
        work = dist.irecv(tensor, 0)
        work.wait(patience)
        return tensor

    def batched():
        tensor = me.blank(count)
        works = dist.batch_isend_irecv([dist.P2POp(dist.irecv, tensor, 0)])
        works[0].wait(patience)
        return tensor

    def queued():
        queue = stagewire.WaitQueue()
        queue.add(stagewire.irecv(0))
        return queue.wait_any(patience.total_seconds()).wait()

    def send_plain(tensor):
        dist.send(tensor, 1)

    def send_value(tensor):
        stagewire.send(tensor, 1)

    return [
        ("dist.recv", send_plain, plain),
        ("dist.irecv", send_plain, with_handle),
        ("batch", send_plain, batched),
        ("value", send_value, lambda: stagewire.recv(0)),
        ("out", send_value, lambda: stagewire.recv(0, out=me.blank(2 * count)[::2])),
        ("queue", send_value, queued),
        ("verb", stage.send_forward, stage.recv_forward),
    ]


@pytest.mark.parametrize("failure", [stagewire.TimeoutError, KeyboardInterrupt])
def test_a_retry_gets_the_first_message(device, failure):
    @device.ranks()
    def _(me):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for name, send, receive in receivers(me):
            if me.rank == 0:
                me.meet()
                send(me.values(4, 1))
                send(me.values(4, 2))
                torch.cuda.synchronize() if device.cuda else None
                me.meet()
                continue
            if failure is KeyboardInterrupt:
                press_ctrl_c()
            else:
                set_timeout(seconds(SHORT))
            try:
                receive()
                pytest.fail(name)
            except failure:  # its traceback holds the handle, and the messages come meanwhile
                set_timeout(seconds(40))
                me.meet()
                me.meet()
                if name in WITH_A_HANDLE:
                    with pytest.raises(dist.DistBackendError, match="a traceback keeps"):
                        receive()
                else:
                    me.check(receive(), 1)
            if name in WITH_A_HANDLE:
                gc.collect()  # pytest keeps the errors in a cycle
                me.check(receive(), 1)
            me.check(receive(), 2)


def test_a_handle_that_no_variable_holds_can_be_retried_in_the_handler(cpu):
    def queue_of_one():
        queue = stagewire.WaitQueue()
        queue.add(stagewire.irecv(0))
        return queue

    @cpu.ranks(1)
    def _(me):
        for way in range(3):
            try:
                if way == 0:
                    stagewire.irecv(0).wait(SHORT)
                queue_of_one().wait_any(SHORT) if way == 1 else queue_of_one().wait_all(SHORT)
            except stagewire.TimeoutError:
                stagewire.send(way, 0)
                assert stagewire.recv(0, timeout=20) == way


def test_no_traceback_is_changed(cpu):
    def train():
        batch = 42  # noqa: F841
        stagewire.irecv(0, tag=1).wait(0)

    @cpu.ranks(1)
    def _(me):
        async def exchange():
            await asyncio.gather(stagewire.isend(1, 0), stagewire.irecv(0))

        asyncio.run(exchange())
        try:
            train()
        except stagewire.TimeoutError as error:
            dist.all_reduce(torch.ones(1))
            stagewire.irecv(0, tag=2).cancel()
            assert error.__traceback__.tb_next.tb_frame.f_locals == {"batch": 42}  # noqa: PT017


def test_a_retry_that_is_posted_before_the_old_handle_goes_keeps_the_order(cpu):
    @cpu.ranks(1)
    def _(me):
        for arrived in 0, 1, 2:
            handle = stagewire.irecv(0)
            with contextlib.suppress(stagewire.TimeoutError):
                handle.wait(0)
            for number in range(arrived):
                stagewire.send(number, 0)
            eventually(lambda: stagewire.counters(0).pending_receives == (arrived == 0))  # noqa: B023
            handle = stagewire.irecv(0)
            for number in range(arrived, 2):
                stagewire.send(number, 0)
            if arrived == 2:
                with pytest.raises(dist.DistBackendError, match="took the message after"):
                    handle.wait()
                del handle
                gc.collect()  # pytest keeps the error in a cycle
                handle = stagewire.irecv(0)
            assert [handle.wait(), stagewire.recv(0)] == [0, 1]


def test_a_blocking_receive_that_failed_writes_nothing_later(link):
    @link.ranks()
    def _(me):
        if me.rank == 0:
            me.meet()
            dist.send(me.values(MIB), 1)
            stagewire.send(me.values(MIB), 1)
            return
        untouched = me.blank(2, MIB)
        set_timeout(seconds(SHORT))
        with pytest.raises(stagewire.TimeoutError) as kept:
            dist.recv(untouched[0], 0)
        set_timeout(seconds(40))
        with pytest.raises(stagewire.TimeoutError) as kept_too:
            stagewire.recv(0, out=untouched[1], timeout=SHORT)
        me.meet()
        me.expect(MIB, src=0)
        me.check(stagewire.recv(0))
        assert (untouched == -1).all()
        assert "timed out" in str(kept.value) + str(kept_too.value)


@pytest.mark.parametrize("cancels", [True, False])
def test_a_batch_that_failed_at_its_first_wait_is_retried_whole_or_refused(device, cancels):
    @device.ranks()
    def _(me):
        def attempt(timeout):
            tensors = [me.blank(4) for _ in range(3)]
            batch = [dist.P2POp(dist.irecv, each, 0, tag=i % 2) for i, each in enumerate(tensors)]
            handles = [*dist.batch_isend_irecv(batch), stagewire.irecv(0)]
            try:
                return tensors, [handle.wait(seconds(timeout)) for handle in handles][-1]
            except stagewire.TimeoutError:
                assert not cancels or all(handle.cancel() for handle in handles)

        if me.rank == 0:
            me.meet()
            for seed in 0, 1, 2, 3:
                dist.send(me.values(4, seed), 1, tag=int(seed == 1))
            stagewire.send("value", 1)
            me.meet()
            return
        assert attempt(SHORT) is None
        me.meet()
        me.meet()
        if not cancels:
            retries = (
                lambda: dist.irecv(me.blank(4), 0),
                lambda: dist.irecv(me.blank(4), tag=1),
                lambda: stagewire.irecv(0),
            )
            for retry in retries * 2:
                with pytest.raises(dist.DistBackendError, match="would skip its message"):
                    retry()
            return
        tensors, value = attempt(20)
        assert value == "value"
        for seed, tensor in enumerate(tensors):
            me.check(tensor, seed)
        forgotten = me.blank(4)  # with no failure since its post, dropping it cancels nothing
        dist.irecv(forgotten, 0)
        eventually(lambda: forgotten[3] == 6)


def test_a_batch_with_one_handle_has_one_timeout_and_is_retried_whole(cpu):
    def attempt(tensors, timeout):
        with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as batch:
            for tag, tensor in enumerate(tensors):
                dist.irecv(tensor, 0, tag=tag)
        with contextlib.suppress(stagewire.TimeoutError):
            return batch.works[0].wait(seconds(timeout))

    @cpu.ranks()
    def _(me):
        if me.rank == 0:
            for seed in range(2):
                me.meet()
                for tag in range(3):
                    time.sleep(0.3 * seed)  # each alone is well within the timeout
                    dist.send(me.values(4, tag), 1, tag=tag)
            return
        assert not attempt(me.blank(3, 4), SHORT)
        me.meet()
        tensors = me.blank(3, 4)
        assert attempt(tensors, 20)
        for tag, tensor in enumerate(tensors):
            me.check(tensor, tag)
        me.meet()
        assert not attempt(tensors, 0.5)
        dist.recv(me.blank(4), 0, tag=2)


def test_what_the_program_has_written_over_is_never_delivered_again(cpu):
    @cpu.ranks(1)
    def _(me):
        def send(*numbers):
            for number in numbers:
                dist.group.WORLD.send([torch.tensor([number])], 0, 0).wait()

        def receive():
            dist.irecv(tensor := torch.tensor([0])).wait()
            return tensor.item()

        listener, tensor = dist.irecv(torch.zeros(1), tag=9), torch.tensor([0])
        unread = dist.irecv(tensor)
        send(1, 2, 3)
        assert receive() == 2
        tensor += 100
        with contextlib.suppress(stagewire.TimeoutError):
            listener.wait(seconds(0.001))
        del unread
        assert receive() == 3

        failed = dist.irecv(tensor)
        with contextlib.suppress(stagewire.TimeoutError):
            failed.wait(seconds(0.001))
        send(4, 5)
        eventually(lambda: tensor == 4)
        tensor += 100
        del failed
        with pytest.raises(dist.DistBackendError, match="given up too late"):
            receive()
        assert receive() == 5


def test_what_was_polled_is_not_given_back_with_its_batch(cpu):
    @cpu.ranks(1)
    def _(me):
        tensors = me.blank(2, 4)
        listener = stagewire.irecv(0, tag=9)
        handles = [stagewire.irecv(0, out=tensors[0]), dist.irecv(tensors[1])]
        with pytest.raises(stagewire.TimeoutError):
            listener.wait(0)
        stagewire.send(me.values(4), 0)
        dist.group.WORLD.send([me.values(4, 4)], 0, 0).wait()
        eventually(lambda: all(handle.is_completed() for handle in handles))
        handles.clear()
        me.check(tensors)
        assert stagewire.counters(0).unreceived_messages == 0


def test_a_handle_that_is_kept_keeps_its_place(device):
    @device.ranks()
    def _(me):
        if me.rank == 0:
            me.meet()
            for seed in range(2):
                dist.send(me.values(4, seed), 1)
                stagewire.send(seed, 1)
            return
        tensors = me.blank(2, 4)
        first = [dist.irecv(tensors[0], 0), stagewire.irecv(0)]
        errors = []
        for handle in first:
            with pytest.raises(stagewire.TimeoutError) as error:
                handle.wait(seconds(SHORT))
            errors.append(error)
        second = [dist.irecv(tensors[1], 0), stagewire.irecv(0)]
        me.meet()
        assert [handle.wait() for handle in second + first] == [True, 1, True, 0]
        me.check(tensors[0], 0)
        me.check(tensors[1], 1)
        del first, second, handle  # they have been waited for, so nothing comes again
        assert stagewire.counters(0).unreceived_messages == 0


def test_cancel_says_whether_it_withdrew_the_receive(link):
    @link.ranks()
    def _(me):
        tensor = me.blank(4)
        posts = [lambda: dist.irecv(tensor, me.peer), lambda: stagewire.irecv(me.peer)]
        for handle in [post() for post in posts]:
            assert handle.cancel()
            assert handle.is_completed()
            with pytest.raises(dist.DistBackendError, match="withdrew its receive"):
                handle.wait()
        me.meet()
        sends = dist.isend(me.values(4), me.peer), stagewire.isend(7, me.peer)
        assert not any(handle.cancel() for handle in sends)
        handles = [post() for post in posts]
        eventually(lambda: all(handle.is_completed() for handle in handles))
        assert not any(handle.cancel() for handle in handles)
        assert [handle.wait() for handle in handles] == [True, 7]
        me.check(tensor)


@pytest.mark.parametrize("with_out", [False, True], ids=["new", "out"])
def test_wait_for_in_a_loop_gets_every_value_in_order(link, with_out):
    count = 25

    @link.ranks(environment=link.budget(2))
    def _(me):
        sizes = [random.Random(index).choice([0, 5, 50_000, MIB]) for index in range(count)]
        luck = random.Random(me.rank)

        async def receive(size):
            while True:
                out = [None, me.blank(size)] if with_out else None
                limit = luck.choice([0, 1e-6, 1e-4, 1e-3, 1e-2])
                with contextlib.suppress(asyncio.TimeoutError):
                    return await asyncio.wait_for(stagewire.irecv(0, out=out), limit)

        for index, size in enumerate(sizes):
            if me.rank == 0:
                time.sleep(luck.random() * 0.004)
                stagewire.send([index, me.values(size, index)], 1)
            else:
                got, tensor = asyncio.run(receive(size))
                assert got == index
                me.check(tensor, index)


@pytest.mark.parametrize("step", [1, 2], ids=["dense", "strided"])
def test_dropped_handles_in_a_loop_get_every_tensor_in_order(device, step):
    @device.ranks()
    def _(me):
        luck = random.Random(me.rank)
        for index in range(300):
            if me.rank == 0:
                time.sleep(luck.random() * 0.003)
                dist.send(torch.full((4,), index, device=me.device), 1)
                continue
            while True:
                tensor = torch.zeros(4 * step, dtype=torch.long, device=me.device)[::step]
                with contextlib.suppress(stagewire.TimeoutError):
                    dist.irecv(tensor, 0).wait(seconds(0.001))
                    break
            assert tensor.tolist() == [index] * 4


def test_a_saved_error_does_not_keep_a_cancelled_await_nor_end_its_task(cpu):
    @cpu.ranks(1)
    def _(me):
        async def impatient(errors, resume):
            try:
                await asyncio.wait_for(stagewire.irecv(0), SHORT)
            except asyncio.TimeoutError as error:
                errors.append(error)
                await resume.wait()
            return "resumed"

        async def main():
            errors, resume = [], asyncio.Event()
            task = asyncio.create_task(impatient(errors, resume))
            while not errors:
                await asyncio.sleep(0.005)
            stagewire.send(1, 0)
            stagewire.send(2, 0)
            values = [await stagewire.irecv(0), await stagewire.irecv(0)]
            resume.set()
            return values, await task

        assert asyncio.run(main()) == ([1, 2], "resumed")


def test_a_cancelled_await_gives_way_only_to_a_new_receive_on_its_route(cpu):
    @cpu.ranks(1)
    def _(me):
        (stage,) = stagewire.Pipeline(ring=True).stages

        async def main():
            kept = [
                stagewire.irecv(0),
                stagewire.irecv(0, tag=1),
                stage.recv_forward(async_op=True),
            ]
            for handle in kept:
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(handle, SHORT)
            stagewire.send("first", 0)
            stagewire.send("other", 0, tag=1)
            stage.send_forward("forward")
            assert [stagewire.recv(0), stage.recv_forward()] == ["first", "forward"]
            assert await kept[1] == "other"
            for handle in kept[::2]:
                with pytest.raises(dist.DistBackendError, match=r"given up|withdrew"):
                    await handle

        asyncio.run(main())


def test_cancelled_awaits_leave_nothing_behind(cpu):
    @cpu.ranks(1)
    def _(me):
        handle, loops = stagewire.irecv(0), []

        async def poll():
            loops.append(weakref.ref(asyncio.get_running_loop()))
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(handle, 1e-3)

        for _ in range(3):
            asyncio.run(poll())
        gc.collect()
        assert [loop() for loop in loops] == [None] * 3
        stagewire.send(5, 0)
        assert handle.wait() == 5


def test_a_queue_that_is_dropped_after_a_timeout_gives_back_what_it_had_got(cpu):
    @cpu.ranks(1)
    def _(me):
        def gather(timeout):
            queue = stagewire.WaitQueue()
            for tag in range(2):
                queue.add(stagewire.irecv(0, tag=tag))
            return queue.wait_all(timeout)

        stagewire.send("early", 0, tag=0)
        with pytest.raises(stagewire.TimeoutError):
            gather(SHORT)
        stagewire.send("late", 0, tag=1)
        assert gather(20) == ["early", "late"]


def test_a_ctrl_c_just_before_the_message_loses_nothing(cpu):
    receiving = multiprocessing.RawValue("i", -1)

    @cpu.ranks()
    def _(me):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for turn, (_, send, receive) in enumerate(receivers(me)):
            me.meet()
            if me.rank == 0:
                eventually(lambda turn=turn: receiving.value == turn)
                eventually(lambda: process_state(me.pid_of(1)) == "S")
                time.sleep(0.03)
                os.kill(me.pid_of(1), signal.SIGINT)
                send(me.values(4, 1))
            else:
                with pytest.raises(KeyboardInterrupt):  # noqa: PT012
                    receiving.value = turn
                    receive()
                me.check(receive(), 1)


def test_a_retried_send_does_not_arrive_twice(device):
    @device.ranks(environment=device.budget(2))
    def _(me):
        for _, send, receive in receivers(me, MIB)[::3]:
            if me.rank == 1:
                me.meet()
                me.check(receive(), 1)
                me.meet()
                assert stagewire.counters(0).unreceived_messages == 0
                me.meet()
                continue
            first = me.values(MIB, 1)
            set_timeout(seconds(SHORT))
            with pytest.raises(stagewire.TimeoutError):
                send(first)
            set_timeout(seconds(40))
            me.meet()
            for _ in range(3):
                with pytest.raises(dist.DistBackendError, match="will still arrive"):
                    send(first)
            me.meet()
            me.meet()


@pytest.mark.parametrize("isend", [dist.isend, stagewire.isend], ids=["torch", "value"])
def test_no_send_follows_one_whose_wait_failed_until_that_is_waited_for(cpu, isend):
    @cpu.ranks(environment=cpu.budget(1))
    def _(me):
        if me.rank == 1:
            for seed in range(2):
                me.meet()
                me.expect(MIB, seed) if isend is dist.isend else me.check(stagewire.recv(), seed)
            me.meet()
            return
        for seed, kept in enumerate([True, False]):
            handle = isend(me.values(MIB, seed), 1)
            with contextlib.suppress(stagewire.TimeoutError):
                handle.wait(seconds(SHORT))
            with pytest.raises(dist.DistBackendError, match="First wait for that again"):
                isend(me.values(1), 1)
            me.meet()
            if kept:
                handle.wait()
        del handle
        me.meet()
        with pytest.raises(dist.DistBackendError, match="Use another tag"):
            isend(me.values(1), 1)


def test_a_verb_that_had_sent_is_finished_by_its_receive(cpu):
    @cpu.ranks()
    def _(me):
        (stage,) = stagewire.Pipeline().stages
        if me.rank == 1:
            me.meet()
            assert stage.send_backward_recv_forward("gradient") == "first"
            assert stage.recv_forward() == "second"
            return
        with pytest.raises(stagewire.TimeoutError):
            stage.send_forward_recv_backward("first", timeout=SHORT)
        me.meet()
        with pytest.raises(dist.DistBackendError, match="had already sent"):
            stage.send_forward_recv_backward("first")
        assert stage.recv_backward() == "gradient"
        stage.send_forward("second")


def test_a_future_has_the_groups_timeout_and_loses_nothing(device):
    @device.ranks()
    def _(me):
        if me.rank == 0:
            set_timeout(seconds(1))
            with pytest.raises(stagewire.TimeoutError, match="a future timed out after 1 s"):
                dist.irecv(me.blank(4), 1).get_future().wait()
            set_timeout(seconds(40))
        me.meet()
        if me.rank == 1:
            dist.send(me.values(4), 0)
        me.meet()
        if me.rank == 0:
            me.expect(4, src=1)


def test_a_timeout_that_is_no_time_posts_nothing(cpu):
    @cpu.ranks(1)
    def _(me):
        (stage,) = stagewire.Pipeline(ring=True).stages
        for timeout in "soon", float("nan"):
            with pytest.raises((TypeError, ValueError)):
                stagewire.send(1, 0, timeout=timeout)
            with pytest.raises((TypeError, ValueError)):
                stage.send_forward(1, timeout=timeout)
        assert stagewire.counters(0).messages_sent == 0


def test_the_longest_timedelta_waits(cpu):
    @cpu.ranks(1)
    def _(me):
        def later(call, *arguments):
            threading.Timer(0.05, call, arguments).start()

        later(stagewire.send, 1, 0)
        assert stagewire.recv(0, timeout=timedelta.max) == 1
        for wait in stagewire.WaitQueue.wait_any, stagewire.WaitQueue.wait_all:
            queue = stagewire.WaitQueue()
            queue.add(stagewire.irecv(0))
            later(stagewire.send, 2, 0)
            wait(queue, timedelta.max)
            assert len(queue) == 0
        later(dist.group.WORLD.send, [torch.ones(1)], 0, 0)
        assert dist.irecv(torch.zeros(1)).wait(timedelta.max)


# ---- Barriers ----


@pytest.mark.parametrize("name", ["barrier", "all_reduce"])
def test_a_retry_cannot_pass_a_barrier_or_collective_that_a_traceback_keeps(cpu, name):
    def attempt(timeout):
        arguments = [torch.ones(1)] * (name == "all_reduce")
        work = getattr(dist, name)(*arguments, async_op=True)
        work.wait(seconds(timeout))

    @cpu.ranks()
    def _(me):
        if me.rank == 0:
            try:
                attempt(SHORT)
            except stagewire.TimeoutError:
                with pytest.raises(dist.DistBackendError, match="a traceback keeps"):
                    attempt(SHORT)
        me.meet()


def test_a_retried_barrier_lets_nobody_through_early(cpu, tmp_path):
    @cpu.ranks(3)
    def _(me):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if me.rank == 2:
            press_ctrl_c()
            with pytest.raises(KeyboardInterrupt) as _kept:
                dist.barrier()
            with pytest.raises(stagewire.TimeoutError):
                dist.barrier(async_op=True).wait(seconds(SHORT))
        me.meet()
        for step in range(3):
            if me.rank == 2:
                time.sleep(0.05)
                (tmp_path / str(step)).touch()
            dist.barrier()
            assert (tmp_path / str(step)).exists()


@pytest.mark.parametrize("late", [0, 2])
def test_a_monitored_barrier_passes_on_all_ranks_or_on_none(cpu, late):
    @cpu.ranks(3)
    def _(me):
        # A rank counts as having come if it was in the barrier during any of the caller's wait.
        # So the first wait must outlast the ranks' skew, and the pause any stall in the second.
        for turn in False, True:
            if (me.rank == late) == turn:
                with pytest.raises(stagewire.TimeoutError, match="Not in the barrier") as error:
                    dist.group.WORLD.monitored_barrier(seconds(0 if turn else 2))
                missing = {0, 1, 2} - {late} if turn else {late}
                names = ", ".join(f"rank {rank}" for rank in sorted(missing))
                assert f"Not in the barrier: {names}\n" in str(error.value)
            me.meet()
            time.sleep(0 if turn else 2)
        dist.group.WORLD.monitored_barrier(seconds(30))
