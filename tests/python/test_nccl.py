"""The lanes through PyTorch. tests/c/nccl_test.cc has more, on the simulated NCCL alone.

NCCL refuses two ranks on one GPU of one host, so each rank claims a host of its own.
"""

import contextlib
import ctypes
import os
import re
import sys

import pytest
import stagewire
import torch
import torch.distributed as dist
from harness import LARGE, SCRIPTS, SMALL, Link, as_own_host, eventually, run, torchrun
from stagewire import _groups
from stagewire._commands._schedules import ALL

SETTINGS = {
    "STAGEWIRE_LINK": "tcp",
    "STAGEWIRE_NCCL": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
}


def on_nccl(environment=None, **options):
    def run_there(body):
        @Link("cuda", SETTINGS).ranks(init=False, environment=environment, **options)
        def _(me):
            os.environ.update(as_own_host(me.rank))
            load_kernels(me)
            me.init()
            body(me)

    return run_there


def load_kernels(me):
    """Loading one can wait for the GPU, where an NCCL kernel may be waiting for the other rank."""
    me.blank(SMALL).copy_(me.values(SMALL))
    torch.cuda.synchronize()


def pass_on(me, count, seed=0, sender=0):
    if me.rank == sender:
        dist.send(me.values(count, seed), me.peer)
    else:
        me.expect(count, seed, src=me.peer)


def open_lane(me):
    pass_on(me, SMALL)
    torch.cuda.synchronize()
    me.meet()


def bytes_by_path(me):
    return stagewire.counters(me.peer).bytes_received_by_path


def wait_on_the_host(work):
    """wait() alone returns once the stream is ordered, which may be before the failure."""
    eventually(work.is_completed)
    work.wait()


def run_batch(*operations):
    works = dist.batch_isend_irecv([dist.P2POp(*operation) for operation in operations])
    for work in works:
        work.wait()
    return works


@pytest.mark.gpu
@pytest.mark.telling
def test_nccl_carries_tag_zero_and_host_memory_the_rest():
    @on_nccl()
    def _(me):
        counts = [1, 0, SMALL, LARGE, 4 * LARGE]
        for seed, count in enumerate(counts):
            for sender in (0, 1):
                pass_on(me, count, seed, sender)
        dist.send(me.values(LARGE, 9), me.peer, tag=5)
        me.expect(LARGE, 9, src=me.peer, tag=5)
        expected = {"NCCL": 4 * sum(counts), "CUDA through host memory and TCP": 4 * LARGE}
        eventually(lambda: bytes_by_path(me) == expected)
        assert _groups.find(None).backend.describe_path(me.peer, True).startswith("NCCL")
        me.meet()


@pytest.mark.gpu
@pytest.mark.telling
@pytest.mark.parametrize("queues", ["1", "8"])
def test_a_batch_may_send_first_on_both_ranks(queues):
    @on_nccl({"CUDA_DEVICE_MAX_CONNECTIONS": queues})
    def _(me):
        for turn in range(4):
            received, tagged = me.blank(LARGE), me.blank(SMALL)
            operations = [
                (dist.isend, me.values(LARGE, 10 * turn + me.rank), me.peer),
                (dist.isend, me.values(SMALL, me.rank), me.peer, None, 3),
                (dist.irecv, received, me.peer),
                (dist.irecv, tagged, me.peer, None, 3),
            ]
            run_batch(*(operations[::-1] if turn % 2 and me.rank else operations))
            me.check(received, 10 * turn + me.peer)
            me.check(tagged, me.peer)
        eventually(lambda: bytes_by_path(me).get("NCCL") == 4 * 4 * LARGE)
        me.meet()


@pytest.mark.gpu
@pytest.mark.parametrize("batched", [False, True])
def test_strided_tensors_travel_in_logical_order(batched):
    @on_nccl()
    def _(me):
        rows, columns = 300, 500
        wide = me.blank(columns, 2 * rows)
        view = wide[:, ::2].t()
        if me.rank == 0:
            view.copy_(me.values(rows * columns).view(rows, columns))
        call = dist.isend if me.rank == 0 else dist.irecv
        if batched:
            run_batch((call, view, me.peer))
        else:
            call(view, me.peer).wait()
        me.check(view)
        assert (wide[:, 1::2] == -1).all()
        me.meet()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("count", "dtype"),
    [(LARGE, torch.int32), (LARGE // 2, torch.float32), (2 * LARGE, torch.float32)],
    ids=["dtype", "shorter", "longer"],
)
def test_a_mismatch_fails_the_lane_and_nothing_else(count, dtype):
    @on_nccl()
    def _(me):
        open_lane(me)
        sent = re.escape(f"rank 0 sent float32[{LARGE}]")
        if me.rank == 1:
            with pytest.raises(RuntimeError, match=sent):
                dist.recv(me.blank(count, dtype=dtype), 0)
            with pytest.raises(RuntimeError, match="its NCCL lane has failed"):
                dist.recv(me.blank(SMALL), 0)
        else:
            tensor = me.values(LARGE)
            with contextlib.suppress(RuntimeError):  # NCCL may have delivered it
                wait_on_the_host(dist.isend(tensor, 1))
            with pytest.raises(RuntimeError, match=sent):
                wait_on_the_host(dist.isend(tensor, 1))
        torch.cuda.synchronize()  # no kernel is left waiting
        me.meet()
        dist.send(me.values(SMALL, 2), me.peer, tag=1)
        me.expect(SMALL, 2, src=me.peer, tag=1)


@pytest.mark.gpu
@pytest.mark.parametrize("victim", [0, 1], ids=["sender", "receiver"])
def test_a_death_aborts_the_lane_and_frees_the_gpu(victim):
    @on_nccl(killed=[victim])
    def _(me):
        open_lane(me)
        if me.rank == victim:
            me.meet()
            me.die()
        tensor = me.values(16 * LARGE)
        work = dist.isend(tensor, 1) if me.rank == 0 else dist.irecv(tensor, 0)
        me.meet()
        with pytest.raises(RuntimeError, match=f"rank {victim} died"):
            wait_on_the_host(work)
        torch.cuda.synchronize()


@pytest.mark.gpu
def test_a_receive_from_any_rank_is_refused_with_the_way_out():
    @on_nccl()
    def _(me):
        with pytest.raises(RuntimeError, match="Use another tag, or set STAGEWIRE_NCCL=0"):
            dist.recv(me.blank(SMALL))
        dist.send(me.values(SMALL, me.rank), me.peer, tag=1)
        assert me.expect(SMALL, me.peer, tag=1) == me.peer


@pytest.mark.gpu
def test_every_schedule_runs_on_nccl():
    as_own_host = "sh", "-c", 'NCCL_HOSTID=stagewire-test-$RANK exec "$@"', "sh"
    command = *as_own_host, sys.executable, SCRIPTS / "schedules.py", "cuda"
    result = torchrun(2, "--no-python", *command, environment=SETTINGS)
    assert re.findall(r"passed (\w+)", result.stdout) == list(ALL)


@pytest.fixture
def driver(tmp_path):
    """An empty library: enough for a group to expect NCCL lanes. CPU tensors never call it."""
    if not dist.is_nccl_available():
        pytest.skip("this torch has no NCCL")
    path = tmp_path / "libcuda.so.1"
    run("cc", "-shared", "-Wl,-soname,libcuda.so.1", "-xc", os.devnull, "-o", path)
    return path


def test_where_nccl_may_be_used_a_batch_is_posted_whole_when_it_ends(driver):
    @Link(environment={"STAGEWIRE_LINK": "tcp", "STAGEWIRE_NCCL": "1"}).ranks(init=False)
    def _(me):
        ctypes.CDLL(driver)
        me.init()
        assert _groups.find(None).backend.supports_coalescing

        with dist._coalescing_manager(device=me.device, async_ops=True) as batch:
            dist.isend(me.values(SMALL, me.rank), me.peer)
            assert stagewire.counters(me.peer).messages_sent == 0
        assert stagewire.counters(me.peer).messages_sent == 1
        batch.wait()
        me.expect(SMALL, me.peer, src=me.peer)

        large, strided = me.blank(LARGE), me.blank(2 * SMALL)[::2]
        works = run_batch(
            (dist.irecv, large, me.peer),
            (dist.isend, me.values(LARGE, me.rank), me.peer),
            (dist.isend, me.values(SMALL, 7), me.peer),
            (dist.irecv, strided, me.peer),
        )
        assert len(works) == 1
        me.check(large, me.peer)
        me.check(strided, 7)

        with pytest.raises(RuntimeError, match=rf"rank {me.peer} sent float32\[{SMALL}\]"):
            run_batch((dist.isend, me.values(SMALL), me.peer), (dist.irecv, me.blank(3), me.peer))
        with pytest.raises(RuntimeError, match="the source is -1"):
            run_batch(
                (dist.isend, me.values(SMALL, 1), me.peer),
                (dist.irecv, me.blank(SMALL), None, None, 0, -1),
            )
        dist.send(me.values(SMALL, 2), me.peer)  # the refused batch has sent nothing
        me.expect(SMALL, 2, src=me.peer)
