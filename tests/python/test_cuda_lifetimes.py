"""The shim's own copies, and memory that the caching allocator hands on while a stream lags.

Each stream wait and each record_stream() in the shim has a case here or in test_cuda.py that fails
without it.
"""

import pytest
import stagewire
import torch
import torch.distributed as dist
from harness import LARGE, SMALL, Link, eventually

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
