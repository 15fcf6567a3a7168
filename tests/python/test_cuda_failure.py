"""Ranks that die, stall or leave while other ranks' streams wait for them."""

import os
import re
import time

import pytest
import simulated_gpu
import stagewire
import torch
import torch.distributed as dist
from harness import (
    LARGE,
    SMALL,
    Link,
    as_own_host,
    eventually,
    on_nccl_collectives,
    scaled_times,
    seconds,
)

pytestmark = pytest.mark.gpu

PATHS = {
    "ipc": {},
    "host": {"STAGEWIRE_CUDA_IPC": "0"},
    "tcp": {"STAGEWIRE_LINK": "tcp"},
    "lane": {"STAGEWIRE_LINK": "tcp", "STAGEWIRE_NCCL": "1"},
    "collective": {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"},  # as under torchrun
}
LONG = 30_000  # milliseconds for which a GPU is busy; no test waits them out


def relay(me, path, delay=0):
    """Passes rank 0's values down the line, and returns something computed from them."""
    tensor = me.values(LARGE) if me.rank == 0 else me.blank(LARGE)
    me.lag(delay if me.rank == 0 else 0)
    if path == "collective":
        dist.broadcast(tensor, 0)
        return tensor * 2
    if me.rank > 0 and path == "value":
        stagewire.recv(me.rank - 1, out=tensor)
    elif me.rank > 0:
        dist.recv(tensor, me.rank - 1)
    doubled = tensor * 2
    if me.rank < me.size - 1:
        (stagewire.isend if path == "value" else dist.isend)(tensor, me.rank + 1)
    return doubled


def run_relay(path, size=3, *, environment=None, **options):
    """The body starts once a relay has gone through, so that nothing more blocks a host."""

    def run(body):
        def warmed(me):
            me.check(me.values(LARGE) * 2 / 2)  # loads the kernels
            me.prove_paths()
            me.check(relay(me, path) / 2)
            me.meet()
            body(me)

        settings = PATHS.get(path, {}) | (environment or {})
        if path == "collective":
            on_nccl_collectives(size, environment=settings, **options)(warmed)
        else:
            Link("cuda", settings).ranks(size, environment=as_own_host, **options)(warmed)

    return run


def outlive(me, rank):
    eventually(lambda: not os.path.exists(f"/proc/{me.pid_of(rank)}"), limit=40)


@pytest.mark.telling
@pytest.mark.parametrize("path", [*PATHS, "value"])
def test_nothing_is_read_sent_on_or_saved_when_a_sender_dies_after_the_wait(path, tmp_path, capfd):
    @run_relay(path, killed=[0], ended=[1, 2])
    def _(me):
        result = relay(me, path, LONG)
        me.meet()
        if me.rank == 0:
            me.die()
        torch.save(result.cpu(), tmp_path / str(me.rank))

    assert not list(tmp_path.iterdir())
    errors = capfd.readouterr().err
    assert errors.count("stagewire: ending this process") == 2
    for rank in (1, 2):
        assert re.search(rf"stagewire: (?=.*rank 0.* died).*rank {rank}\b", errors), errors


@pytest.mark.telling
@pytest.mark.parametrize("path", PATHS)
def test_a_stalled_sender_gets_the_report_and_the_groups_timeout(path, tmp_path, capfd):
    @run_relay(path, environment={"STAGEWIRE_HANG_REPORT": "500ms"}, killed=[0], ended=[1, 2])
    def _(me):
        dist.group.WORLD.set_timeout(seconds(3 if me.rank == 1 else 60))
        result = relay(me, path, LONG)
        if me.rank == 0:
            outlive(me, 1)
            me.die()
        (tmp_path / str(me.rank)).write_text(str(result[0].item()))

    assert not list(tmp_path.iterdir())
    errors = capfd.readouterr().err
    assert re.search(r"stagewire: rank \d has waited", errors), errors
    assert re.search(r"stagewire: rank 1 could not .*: its GPU timed out after 3 s\nrank 1", errors)
    assert path == "collective" or "The waits end at rank 0, whose GPU has not reached" in errors


@pytest.mark.parametrize("path", ["ipc", "lane", "collective"])
def test_a_host_blocked_in_the_driver_is_ended_too(path):
    @run_relay(path, 2, killed=[0], ended=[1])
    def _(me):
        torch.empty(64 << 20, device=me.device)
        relay(me, path, LONG)
        me.meet()
        if me.rank == 0:
            time.sleep(0.2)
            me.die()
        torch.cuda.empty_cache()
        torch.cuda.synchronize()


@pytest.mark.simulated
@pytest.mark.parametrize("path", ["ipc", "lane"])
def test_a_fault_on_the_senders_gpu_does_not_wait_for_the_timeout(path, capfd):
    @run_relay(path, 2, killed=[0], ended=[1])
    def _(me):
        result = relay(me, path, LONG)
        me.meet()
        if me.rank == 0:
            simulated_gpu.fault(me.device)
            outlive(me, 1)
            me.die()
        result.cpu()

    assert "timed out" not in capfd.readouterr().err


@pytest.mark.parametrize("path", PATHS)
def test_a_death_that_holds_no_stream_can_be_caught(path):
    @run_relay(path, killed=[0], environment={"STAGEWIRE_RECOVERY_TIME": "0"} | scaled_times(40))
    def _(me):
        torch.cuda.synchronize()
        me.meet()
        if me.rank == 0:
            me.die()
        with pytest.raises(RuntimeError, match="rank 0 died"):
            dist.barrier()
        with pytest.raises(RuntimeError, match="rank 0 died"):
            dist.all_reduce(me.values(1))
        time.sleep(1)  # longer than a held stream is given
        dist.send(me.values(SMALL), 2) if me.rank == 1 else me.expect(SMALL, src=1)


def test_a_send_on_a_lane_with_no_receive_times_out_and_can_be_caught(capfd):
    @run_relay("lane", 2, environment={"STAGEWIRE_HANG_REPORT": "200ms"})
    def _(me):
        if me.rank == 0:
            dist.group.WORLD.set_timeout(seconds(1))
            tensor = me.values(16 * LARGE)
            dist.send(tensor, 1)
            assert tensor[1].item() == 1
            with pytest.raises(RuntimeError, match="its GPU timed out after 1 s"):
                dist.send(tensor, 1)
        me.meet()

    assert "sends over NCCL, where a send needs its receive" in capfd.readouterr().err


@pytest.mark.parametrize("how", ["closed", "aborted"])
def test_a_member_that_leaves_does_not_leave_the_others_in_a_collective(how, capfd):
    @run_relay("collective", 2, ended=[1])
    def _(me):
        dist.all_reduce(me.values(SMALL))
        torch.cuda.synchronize()
        if me.rank == 1:
            dist.all_reduce(me.values(SMALL))
        me.meet()
        if me.rank == 1:
            dist.barrier()
        elif how == "aborted":
            dist.group.WORLD.abort()

    assert f"(all_reduce): rank 0 {how} the group" in capfd.readouterr().err


def test_a_host_that_nccl_blocks_in_its_first_collective_keeps_the_timeout(capfd):
    @on_nccl_collectives(ended=[0], limit=60)
    def _(me):
        with pytest.raises((RuntimeError, ValueError), match="BAND"):  # after the set-up
            dist.all_reduce(me.values(SMALL), dist.ReduceOp.BAND)
        if me.rank == 1:
            outlive(me, 0)
            os._exit(0)
        dist.group.WORLD.set_timeout(seconds(0.5))
        dist.all_reduce(me.values(SMALL))
        torch.cuda.synchronize()

    assert re.search(r"\(all_reduce\): its GPU timed out after 0.5 s", capfd.readouterr().err)


def test_a_collective_after_a_member_has_closed_is_refused():
    @run_relay("collective", 2)
    def _(me):
        if me.rank == 1:
            with pytest.raises(RuntimeError, match="rank 0 closed the group"):
                dist.barrier()
            with pytest.raises(RuntimeError, match="rank 0 closed the group"):
                dist.all_reduce(me.values(SMALL))


def test_a_death_ends_a_rank_whose_graph_holds_a_collective(capfd):
    @run_relay("collective", 2, killed=[0], ended=[1])
    def _(me):
        tensor, graph = me.values(SMALL), torch.cuda.CUDAGraph()
        dist.all_reduce(tensor)
        with torch.cuda.graph(graph):
            dist.all_reduce(tensor)
        time.sleep(0.3)  # so that the eager ones are seen to have finished
        me.meet()
        if me.rank == 0:
            me.die()
        graph.replay()
        tensor.cpu()

    assert "a CUDA graph holds a collective" in capfd.readouterr().err


@pytest.mark.simulated
def test_an_error_of_nccls_own_in_a_collective_does_not_wait_for_the_timeout(capfd):
    @run_relay("collective", 2, ended=[1])
    def _(me):
        if me.rank == 0:
            outlive(me, 1)
            return
        tensor = me.values(SMALL)
        dist.all_reduce(tensor)
        simulated_gpu.break_nccl()
        tensor.cpu()

    assert "NCCL has failed in a collective" in capfd.readouterr().err
