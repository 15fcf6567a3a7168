"""What Flight Recorder, the profiler and a Work's lesser methods show."""

import copy
import gc
import json
import pickle
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from harness import LARGE, eventually, on_nccl_collectives, seconds
from torch._C import _distributed_c10d as c10d

SUCCESS, COMM_ERROR = 0, 2

needs_the_recorder = pytest.mark.skipif(
    torch.__version__ < "2.16", reason="this torch's Flight Recorder does not follow plugins"
)


def recorded():
    return json.loads(c10d._dump_fr_trace_json(backend="stagewire"))["entries"]


def states(entries):
    return [(entry["profiling_name"], entry["state"]) for entry in entries]


def dumps_to(directory, stacks=False):
    """For stack traces torch imports its compiler, which takes seconds."""
    return {
        "TORCH_FR_DUMP_ON_TIMEOUT": "1",
        "TORCH_FR_DUMP_TEMP_FILE": str(directory / "dump_"),
        "TORCH_INCLUDE_STACK_TRACE": str(int(stacks)),
    }


def dumped(directory, rank):
    return states(pickle.loads((directory / f"dump_{rank}").read_bytes())["entries"])


@needs_the_recorder
def test_the_recorder_tells_pending_from_finished(device):
    @device.ranks()
    def _(me):
        dist.barrier()
        if me.rank == 0:
            works = [dist.irecv(me.blank(2, 3), 1), dist.irecv(me.blank(LARGE), 1)]
            works.append(dist.barrier(async_op=True))
            names = ["stagewire:recv 0<-1"] * 2 + ["stagewire:barrier"]
            assert states(recorded()[1:]) == [(name, "scheduled") for name in names]
            assert not any(entry["retired"] for entry in recorded()[1:])
            me.meet()
            for work in works:
                work.wait()
        else:
            me.meet()
            dist.send(me.blank(2, 3), 0)
            dist.send(me.blank(LARGE), 0)
            dist.barrier()
        dist.all_reduce(torch.ones(4))
        eventually(lambda: [entry["state"] for entry in recorded()] == ["completed"] * 5)
        sizes = "input_sizes" if me.rank else "output_sizes"
        assert [entry[sizes] for entry in recorded()[1:]] == [[[2, 3]], [[LARGE]], [], [[4]]]


@needs_the_recorder
def test_a_barrier_is_recorded_as_pending_while_an_earlier_collective_is(cpu):
    @cpu.ranks()
    def _(me):
        dist.all_reduce(torch.ones(1))
        if me.rank == 0:
            dist.all_reduce(torch.ones(1), async_op=True)
            barrier = dist.barrier(async_op=True)
            assert [state for _, state in states(recorded())[1:]] == ["scheduled"] * 2
            me.meet()
            assert barrier.get_future_result().wait() == SUCCESS
            assert barrier._get_sequence_number() == 3
        else:
            me.meet()
            dist.all_reduce(torch.ones(1))
            dist.barrier()
        eventually(lambda: {state for _, state in states(recorded())} == {"completed"})


@needs_the_recorder
@pytest.mark.parametrize("name", ["recv 0<-1", "barrier", "all_reduce"])
def test_a_death_writes_the_dump(cpu, tmp_path, name):
    calls = {
        "recv 0<-1": lambda: dist.recv(torch.ones(1), 1),
        "barrier": dist.barrier,
        "all_reduce": lambda: dist.all_reduce(torch.ones(1)),
    }

    @cpu.ranks(killed=[1], environment=dumps_to(tmp_path))
    def _(me):
        dist.all_reduce(torch.ones(1))
        me.meet()
        if me.rank == 1:
            eventually((tmp_path / "calling").exists)
            me.die()
        (tmp_path / "calling").touch()
        with pytest.raises(dist.DistBackendError, match="rank 1 died"):
            calls[name]()
        eventually((tmp_path / "dump_0").exists)

    assert dumped(tmp_path, 0) == [
        ("stagewire:all_reduce", "completed"),
        (f"stagewire:{name}", "scheduled"),
    ]


@needs_the_recorder
def test_an_abort_writes_the_dump_at_both_ends(cpu, tmp_path):
    @cpu.ranks(environment=lambda rank: dumps_to(tmp_path, stacks=rank == 1))
    def _(me):
        work = dist.irecv(torch.ones(1), me.peer)
        me.meet()
        if me.rank == 0:
            dist.distributed_c10d._abort_process_group()
        else:
            eventually(work.is_completed)  # closing the group then waits for the dump

    assert dumped(tmp_path, 0) == [("stagewire:recv 0<-1", "scheduled")]
    assert pickle.loads((tmp_path / "dump_1").read_bytes())["entries"][0]["frames"]


@needs_the_recorder
def test_polling_and_closing_write_no_dump(cpu, tmp_path):
    @cpu.ranks(1, environment=dumps_to(tmp_path))
    def _(me):
        work = dist.group.WORLD.recv([torch.ones(1)], 0, 0)
        with pytest.raises(dist.DistBackendError, match="timed out"):
            work.wait(seconds(0.01))
        result = work.get_future_result()
        dist.group.WORLD.shutdown()
        assert result.wait() == COMM_ERROR

    assert not list(tmp_path.iterdir())


@needs_the_recorder
def test_the_groups_timeout_writes_the_dump_and_a_withdrawal_does_not(cpu, tmp_path):
    @cpu.ranks(environment=dumps_to(tmp_path))
    def _(me):
        dist.group.WORLD.set_timeout(seconds(0.05))
        with pytest.raises(dist.DistBackendError, match="timed out"):
            dist.irecv(torch.ones(1), me.peer).wait(seconds(0.01 if me.rank else 0))
        gc.collect()
        dist.group.WORLD.set_timeout(seconds(40))
        me.meet()
        dist.send(torch.ones(1), me.peer)
        dist.recv(torch.ones(1), me.peer)  # gets the message only if the first was withdrawn

    assert dumped(tmp_path, 0)[0] == ("stagewire:recv 0<-1", "scheduled")
    assert not (tmp_path / "dump_1").exists()


def test_the_profiler_shows_shapes(cpu):
    @cpu.ranks()
    def _(me):
        activities = [torch.profiler.ProfilerActivity.CPU]
        with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
            dist.send(torch.ones(2, 3), me.peer)
            dist.recv(torch.ones(3, 2).T, me.peer)
            dist.barrier()
        ours = [event for event in profile.events() if event.name.startswith("stagewire:")]
        assert [(event.name, event.input_shapes) for event in ours] == [
            ("stagewire:send", [[2, 3]]),
            ("stagewire:recv", [[2, 3]]),
            ("stagewire:barrier", []),
        ]


def test_a_result_future_completes_with_no_wait(device):
    @device.ranks()
    def _(me):
        tensor = me.blank(4)
        good, bad = (dist.irecv(t, me.peer).get_future_result() for t in (tensor, me.blank(5)))
        assert not good.done()
        me.meet()
        sends = [dist.isend(me.values(4), me.peer).get_future_result() for _ in range(2)]
        assert [future.wait() for future in (good, bad)] == [SUCCESS, COMM_ERROR]
        me.check(tensor)
        assert [future.wait() for future in sends] == [SUCCESS] * 2
        assert dist.barrier(async_op=True).get_future_result().wait() == SUCCESS
        assert dist.all_reduce(torch.ones(1), async_op=True).get_future_result().wait() == SUCCESS


def check_numbers_and_timeouts(me):
    world = dist.group.WORLD
    world._enable_collectives_timing()
    sends = [world.send([torch.ones(1)], 0, 0) for _ in range(me.rank * 2)]
    collectives = [dist.barrier(async_op=True), dist.all_reduce(me.values(1), async_op=True)]
    for work in sends + collectives:
        work.wait()
        assert torch.__version__ < "2.14" or work.timeout == seconds(40)
    if torch.__version__ >= "2.16":  # 2.11 does not pass these questions on to a plugin
        assert world._get_sequence_number_for_group() == 2  # whatever each rank has sent
        assert [work._get_sequence_number() for work in collectives] == [1, 2]
        assert [work._get_sequence_number() for work in sends] == [1, 2] * me.rank
    return collectives[1]


def test_sequence_numbers_and_timeouts(cpu):
    cpu.ranks()(check_numbers_and_timeouts)


@pytest.mark.gpu
def test_collectives_on_nccl_are_numbered_and_timed():
    @on_nccl_collectives()
    def _(me):
        work = check_numbers_and_timeouts(me)
        work.wait(timedelta.max)
        assert work._get_duration() >= 0


def test_options_describe_the_group_and_can_be_copied(cpu):
    @cpu.ranks(3)
    def _(me):
        group = dist.new_group([0, 2], timeout=seconds(17))
        if me.rank == 1:
            return
        backend = group._get_backend(me.device)
        for options in backend.options, copy.copy(backend.options), copy.deepcopy(backend.options):
            assert options.group_name == group.group_name
            assert (options.global_ranks_in_group, options._timeout) == ([0, 2], seconds(17))
        backend._set_default_timeout(seconds(0.05))
        with pytest.raises(dist.DistBackendError, match=r"timed out after 0\.05 s"):
            dist.recv(torch.ones(1), me.rank ^ 2, group)
        backend._set_default_timeout(seconds(40))
        dist.barrier(group)
