"""What only a real GPU can show. The C tests cover the same logic against a simulated driver."""

import time

import pytest
import torch
import torch.distributed as dist
from harness import LARGE, MIB, SMALL, Link, eventually

pytestmark = pytest.mark.gpu


def warm_up(me):
    """Maps the staging memory and loads the kernels, either of which may wait for the GPU."""
    dist.send(me.values(SMALL), me.peer)
    me.expect(SMALL, src=me.peer)
    torch.cuda.synchronize()
    me.meet()


def test_cpu_and_cuda_messages_do_not_match_each_other(cuda_link):
    @cuda_link.ranks()
    def _(me):
        dist.send(me.values(SMALL, 1).cpu(), me.peer)
        dist.send(me.values(SMALL, 2), me.peer)
        me.expect(SMALL, 2, src=me.peer)
        tensor = torch.empty(SMALL)
        dist.recv(tensor, me.peer)
        me.check(tensor, 1)
        paths = dist.group.WORLD._get_backend(me.device).bytes_received(me.peer)
        in_host = "STAGEWIRE_CUDA_IPC" in cuda_link.environment
        assert set(paths) == {"inline", "CUDA through host memory" if in_host else "CUDA IPC"}


def test_transfers_follow_the_posting_stream_and_precede_the_waiting_one(cuda_link):
    @cuda_link.ranks(environment=cuda_link.budget(8))
    def _(me):
        posting, waiting = torch.cuda.Stream(), torch.cuda.Stream()
        for turn, count in enumerate([SMALL, LARGE, 3 * LARGE] * 4):
            with torch.cuda.stream(posting):
                tensor = torch.empty(2 * count, device=me.device)
                tensor = tensor[::2] if turn >= 6 else tensor[:count]
                me.lag(20 if turn % 2 == me.rank else 0)
                if me.rank == 0:
                    work = dist.isend(tensor.copy_(me.values(count, turn)), 1)
                else:
                    work = dist.irecv(tensor.fill_(-1), 0)
            with torch.cuda.stream(waiting):
                work.wait()
                if me.rank == 0:
                    tensor.zero_()
                else:
                    me.check(tensor, turn)
            waiting.synchronize()


def test_wait_does_not_block_the_host_for_the_gpu():
    @Link("cuda").ranks()
    def _(me):
        tensor = me.values(LARGE) if me.rank == 0 else me.blank(LARGE)
        warm_up(me)
        if me.rank == 0:
            me.lag(1000)
            dist.send(tensor, 1)
        else:
            dist.recv(tensor, 0)
        assert not torch.cuda.current_stream().query()
        me.check(tensor)


def test_no_kernel_runs_for_a_transfer():
    @Link("cuda").ranks()
    def _(me):
        tensor = me.values(LARGE)
        warm_up(me)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            dist.send(tensor, me.peer)
            dist.recv(tensor, me.peer)
            torch.cuda.synchronize()
        on_gpu = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
        assert on_gpu
        assert all(name.startswith("Memcpy") for name in on_gpu), on_gpu


def test_staging_memory_comes_with_the_first_cuda_send_and_is_bounded():
    def staged_mebibytes():
        with open("/proc/self/maps") as maps:
            ranges = [line.split()[0].split("-") for line in maps if "stagewire-arena" in line]
        return max((int(end, 16) - int(start, 16) for start, end in ranges), default=0) // MIB

    # Host memory, since other tests share the GPU's.
    @Link("cuda", {"STAGEWIRE_CUDA_IPC": "0", "STAGEWIRE_CUDA_STAGING": "16MiB"}).ranks()
    def _(me):
        dist.send(torch.ones(1), me.peer)
        dist.recv(torch.ones(1), me.peer)
        assert staged_mebibytes() == 0
        me.meet()
        if me.rank == 0:
            dist.send(me.values(15 * MIB), 1)
        else:
            me.expect(15 * MIB, src=0)
        assert staged_mebibytes() == 16
        me.meet()


@pytest.mark.parametrize("blocked_in", ["synchronize", "empty_cache"])
def test_a_sender_that_dies_with_its_copy_queued_frees_the_receivers_stream(cuda_link, blocked_in):
    @cuda_link.ranks(killed=[0])
    def _(me):
        tensor = me.values(LARGE)
        warm_up(me)
        if me.rank == 0:
            me.lag(5000)
            dist.send(tensor, 1)
            me.meet()
            time.sleep(0.2)
            me.die()
        torch.empty(64 * MIB, device=me.device)
        dist.recv(tensor, 0)
        me.meet()
        getattr(torch.cuda, blocked_in)()
        torch.cuda.synchronize()
        with pytest.raises(RuntimeError, match="rank 0 died before its GPU had produced"):
            dist.group.WORLD.send([torch.ones(1)], 1, 0)
        assert me.seconds_since_death() < 2


def test_a_call_during_graph_capture_raises_and_other_transfers_do_not_break_it():
    @Link("cuda").ranks()
    def _(me):
        tensor, strided, counter = me.blank(LARGE), me.blank(2 * SMALL)[::2], me.values(1)
        warm_up(me)
        if me.rank == 0:
            me.meet()
            dist.send(me.values(LARGE), 1)
            dist.send(me.values(SMALL), 1)
            me.meet()
            dist.send(counter, 1, tag=1)
            return
        works = [dist.irecv(tensor, 0), dist.irecv(strided, 0)]
        late = dist.irecv(me.blank(1), 0, tag=1)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            counter += 1
            for call in (lambda: dist.isend(counter, 0), lambda: dist.irecv(counter, 0), late.wait):
                with pytest.raises(RuntimeError, match="CUDA graph capture"):
                    call()
            me.meet()
            time.sleep(1)  # the two receives are copied meanwhile
        me.meet()
        graph.replay()
        me.check(counter, 1)
        for work, received in zip(works, (tensor, strided), strict=True):
            eventually(work.is_completed)
            me.check(received)
        late.wait()


def test_nccl_serves_a_group_whose_ranks_have_a_gpu_each():
    size = min(2, torch.cuda.device_count())

    @Link("cuda").ranks(size)
    def _(me):
        tensor = torch.ones(4, device=f"cuda:{me.rank}")
        torch.cuda.set_device(tensor.device)
        # Only NCCL has this operation.
        dist.all_reduce(tensor, dist._make_nccl_premul_sum(3.0))
        dist.all_reduce(tensor, async_op=True).get_future().wait()
        assert tensor.tolist() == [3 * size * size] * 4
