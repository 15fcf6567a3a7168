"""CUDA tensors between hosts. tests/c/proxy_test.cc has the failures of the proxy's sockets."""

import pytest
import stagewire
import torch
import torch.distributed as dist
from harness import LARGE, SMALL, Link
from stagewire._commands._schedules import ALL
from test_nccl import on_nccl
from test_pipeline_stage import Job

pytestmark = pytest.mark.gpu
ONE_QUEUE = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
PINNED = "CUDA through host memory and TCP"
between_hosts = Link("cuda", {"STAGEWIRE_LINK": "tcp"})


def cuda_bytes(source):
    paths = stagewire.counters(source).bytes_received_by_path
    return {name: size for name, size in paths.items() if name != "TCP"}


@pytest.mark.telling
def test_a_first_receive_from_any_source_does_not_wait_for_its_sender():
    @between_hosts.ranks(environment=ONE_QUEUE)
    def _(me):
        tensor = me.blank(LARGE)
        receive = dist.irecv(tensor)
        dist.barrier()
        dist.send(me.values(LARGE, me.rank), me.peer)
        receive.wait()
        me.check(tensor, me.peer)
        assert cuda_bytes(me.peer) == {PINNED: 4 * LARGE}
        me.meet()


def test_neither_end_of_a_value_waits_for_a_gpu():
    @between_hosts.ranks()
    def _(me):
        for lag in (0, 0, 1500):  # the first two grow the staging memory
            tensor = me.values(LARGE, lag)
            torch.cuda.synchronize()
            me.meet()
            if me.rank == 0:
                me.lag(lag)
                stagewire.send(tensor, 1)
            else:
                tensor = stagewire.recv(0)
            assert not (lag and torch.cuda.current_stream().query())
            me.check(tensor, lag)


def test_values_keep_to_the_proxy_where_nccl_carries_tag_0():
    @on_nccl(ONE_QUEUE)
    def _(me):
        stagewire.send({"a": me.values(SMALL, me.rank)}, me.peer)
        me.check(stagewire.recv()["a"], me.peer)
        assert cuda_bytes(me.peer) == {PINNED: 4 * SMALL}
        me.meet()


@pytest.mark.parametrize(
    ("size", "environment"), [(2, {}), (3, ONE_QUEUE)], ids=["2", "3-one-queue"]
)
def test_pipeline_stage_trains_under_any_schedule(size, environment):
    @between_hosts.ranks(size, environment=environment, limit=300)
    def _(me):
        for number, name in enumerate(ALL if size == 2 else ["1F1B"]):
            Job(me, name).check_step(number)
            dist.barrier()
        for neighbour in {max(me.rank - 1, 0), min(me.rank + 1, size - 1)} - {me.rank}:
            assert list(cuda_bytes(neighbour)) == [PINNED]
