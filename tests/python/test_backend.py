"""The ways to select the backend, and what runs beside a pipeline."""

import os
import sys
import time
from datetime import timedelta
from unittest import mock

import pytest
import stagewire
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from harness import LARGE, SCRIPTS, SMALL, Link, as_own_host, run, seconds
from hosts import two_hosts
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor


def exchange(me, group=None):
    """Passes a tensor round the group's ring, and checks that Stagewire carried it."""
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    dist.send(me.values(LARGE, rank), group=group, group_dst=(rank + 1) % size)
    me.expect(LARGE, (rank - 1) % size, group=group, group_src=(rank - 1) % size)
    assert (group or dist.group.WORLD)._get_backend(me.device).name() == "stagewire"


def test_beside_gloo_in_one_group(device):
    @device.ranks(init=False)
    def _(me):
        me.init("cpu:gloo,cuda:stagewire")
        assert dist.group.WORLD._get_backend(torch.device("cuda")).name() == "stagewire"
        total = torch.ones(1)
        dist.all_reduce(total)
        assert total == 2
        if device.cuda:
            exchange(me)
        dist.barrier()


def test_as_a_subgroup_and_a_mesh_dimension_under_gloo(device):
    @device.ranks(4, init=False, environment={"LOCAL_RANK": "0"})
    def _(me):
        me.init("gloo")
        group = dist.new_group([1, 2, 3], backend="stagewire")
        if me.rank > 0:
            exchange(me, group)
        mesh = init_device_mesh(
            device.device, (2, 2), mesh_dim_names=("pp", "dp"), backend_override={"pp": "stagewire"}
        )
        exchange(me, mesh.get_group("pp"))
        dist.barrier()


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["stagewire", "cpu:gloo,cuda:stagewire"])
def test_with_device_id(backend):
    @Link("cuda").ranks(4, init=False)
    def _(me):
        me.init(backend, device_id=me.device)
        mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("pp", "dp"))
        exchange(me, mesh.get_group("pp"))
        total = me.values(1, me.rank)
        dist.all_reduce(total, group=mesh.get_group("dp"))
        assert total.item() == (1 if me.rank < 2 else 5)
        group = dist.new_group([0, 3])
        if me.rank in (0, 3):
            exchange(me, group)
        dist.barrier(device_ids=[me.device.index])


@pytest.mark.gpu
@pytest.mark.telling
@pytest.mark.parametrize(("world", "other"), [("nccl", "stagewire"), ("stagewire", "nccl")])
def test_with_device_id_beside_nccl(world, other):
    @Link("cuda").ranks(4, init=False, environment=as_own_host)
    def _(me):
        def use(group):
            if dist.get_backend(group) == "stagewire":
                exchange(me, group)
            total = me.values(1, me.rank)
            dist.all_reduce(total, group=group)
            assert total.item() == sum(dist.get_process_group_ranks(group))

        me.init(world, device_id=me.device)
        mesh = init_device_mesh(
            "cuda", (2, 2), mesh_dim_names=("pp", "dp"), backend_override={"pp": other}
        )
        for group in mesh.get_all_groups():
            use(group)
        group = dist.new_group([0, 3], backend=other)
        if me.rank in (0, 3):
            use(group)
        assert dist.group.WORLD.bound_device_id == me.device
        use(dist.group.WORLD)


def test_with_a_bound_device_groups_split_and_take_foreign_options(cpu):
    @cpu.ranks(4, init=False)
    def _(me):
        # Nothing touches the GPU until a CUDA tensor travels, so torch may as well believe in one.
        with mock.patch("torch.accelerator.device_count", return_value=1):
            me.init(device_id=torch.device("cuda:0"))
        foreign = None, dist.ProcessGroupGloo._Options(), dist.ProcessGroupNCCL.Options()
        for options in foreign:
            exchange(me, dist.split_group(split_ranks=[[0, 2], [1, 3]], pg_options=options))
        for options in foreign:
            group = dist.new_group([0, 3], pg_options=options)
            if me.rank in (0, 3):
                exchange(me, group)


def test_splitting_leaves_out_the_other_ranks(cpu):
    @cpu.ranks(3)
    def _(me):
        group = dist.group.WORLD.split_group([0, 2], timeout=seconds(20), group_name="ends")
        assert (group is None) == (me.rank == 1)
        if group is not None:
            tensor = me.blank(SMALL)
            group.send([me.values(SMALL, me.rank)], 1 - group.rank(), 0).wait()
            group.recv([tensor], 1 - group.rank(), 0).wait()
            me.check(tensor, 2 - me.rank)
            group.shutdown()


def test_a_store_can_be_used_again(device):
    @device.ranks(3, init=False)
    def _(me):
        if me.rank == 1:  # leaves the keys of an attempt that failed
            with pytest.raises(RuntimeError, match="waiting for rank 0"):
                me.init(timeout=0.05)
            dist.distributed_c10d._world.group_count = 0
        me.meet()
        for _ in range(3):
            me.init()
            exchange(me)
            total = me.values(1, 1)
            dist.all_reduce(total)
            assert total.item() == 3
            dist.destroy_process_group()


def test_groups_cost_no_threads_or_descriptors(cpu):
    def held():
        return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))

    @cpu.ranks()
    def _(me):
        dist.barrier()
        dist.barrier()
        before = held()
        for _ in range(30):
            dist.barrier(dist.new_group([0, 1]))
        assert held()[0] <= before[0] + 1  # the shim starts its thread when first needed
        assert held()[1] == before[1]
        me.meet()  # a peer that left would close its link


def test_under_the_debug_wrapper(cpu):
    @cpu.ranks(init=False)
    def _(me):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        me.init()
        dist.send(me.values(SMALL), me.peer)
        me.expect(SMALL, src=me.peer)
        total = torch.ones(1)
        dist.all_reduce(total)
        dist.barrier()
        assert total == 2


def test_collectives(device):
    @device.ranks()
    def _(me):
        def mine(count=2):
            return me.values(count, 10 * me.rank)

        def result(collective, output, *arguments, **options):
            collective(output, *arguments, **options)
            return torch.cat(output).tolist() if isinstance(output, list) else output.tolist()

        assert result(dist.all_reduce, mine()) == [10, 12]
        assert result(dist.all_reduce, mine(), dist.ReduceOp.AVG) == [5, 6]
        assert result(dist.all_reduce, mine().bfloat16(), dist.ReduceOp.MAX) == [10, 11]
        assert result(dist.broadcast, mine(), 1) == [10, 11]
        assert result(dist.reduce, mine(), 0) == [10, 12] or me.rank == 1
        assert result(dist.all_gather, list(me.blank(2, 2)), mine()) == [0, 1, 10, 11]
        assert result(dist.all_gather_into_tensor, me.blank(4), mine()) == [0, 1, 10, 11]
        assert result(dist.reduce_scatter_tensor, me.blank(1), mine()) == [10 + 2 * me.rank]
        assert result(dist.reduce_scatter, me.blank(1), list(mine().view(2, 1))) == [
            10 + 2 * me.rank
        ]
        assert result(dist.all_to_all_single, me.blank(2), mine()) == [me.rank, 10 + me.rank]
        parts = list(mine().view(2, 1)) if me.rank == 1 else None
        assert result(dist.scatter, me.blank(1), parts, 1) == [10 + me.rank]
        gathered = list(me.blank(2, 2)) if me.rank == 0 else None
        dist.gather(mine(), gathered, 0)
        assert me.rank == 1 or torch.cat(gathered).tolist() == [0, 1, 10, 11]
        names = [None, None]
        dist.all_gather_object(names, f"rank {me.rank}")
        assert names == ["rank 0", "rank 1"]

        outputs = [me.blank(4), me.blank(2)]
        with dist._coalescing_manager(device=me.device, async_ops=True) as batch:
            for output in outputs:
                dist.all_gather_into_tensor(output, mine(len(output) // 2))
        batch.wait()
        assert torch.cat(outputs).tolist() == [0, 1, 10, 11, 0, 10]


@pytest.mark.parametrize(
    "link",
    [
        Link(),
        pytest.param(
            Link("cuda", {"STAGEWIRE_LINK": "tcp", "STAGEWIRE_NCCL": "1"}), marks=pytest.mark.gpu
        ),
    ],
    ids=["cpu", "nccl"],
)
def test_each_group_has_its_own_batch(link):
    @link.ranks(environment=as_own_host)
    def _(me):
        groups, tensors = [dist.new_group(), dist.new_group()], me.blank(2, 4)
        if me.rank == 1:
            dist.send(me.values(4, 4), 0, group=groups[1])
            time.sleep(0.1)
            dist.send(me.values(4), 0, group=groups[0])
            return
        with dist._coalescing_manager(groups[0], me.device, async_ops=True) as outer:
            dist.irecv(tensors[0], 1, group=groups[0])
            with dist._coalescing_manager(groups[1], me.device, async_ops=True) as inner:
                dist.irecv(tensors[1], 1, group=groups[1])
        inner.wait()
        outer.wait()
        me.check(tensors)


def test_gathering_into_one_tensor_goes_by_counts_as_on_nccl(device):
    @device.ranks()
    def _(me):
        whole, part = me.blank(12), me.blank(3, 2)
        dist.all_gather_into_tensor(whole, me.values(6, 6 * me.rank).view(2, 3))
        me.check(whole)
        dist.reduce_scatter_tensor(part, whole * me.rank)
        me.check(part, 6 * me.rank)
        stacked = me.blank(2, 3, 2)
        with dist._coalescing_manager(device=me.device):
            dist.all_gather_into_tensor(stacked, part)
        me.check(stacked)


def test_a_barrier_covers_earlier_collectives(cpu):
    @cpu.ranks()
    def _(me):
        tensors = [torch.ones(LARGE) for _ in range(8)]
        for tensor in tensors:
            dist.all_reduce(tensor, async_op=True)
        dist.barrier()
        assert all((tensor == 2).all() for tensor in reversed(tensors))


def test_dtensor_and_distributed_checkpoints(device, tmp_path):
    @device.ranks(environment={"LOCAL_RANK": "0"})
    def _(me):
        me.uses_other_gpus = True  # async_save's thread synchronises GPU 0
        mesh = init_device_mesh(device.device, (2,))
        whole = me.values(16).view(4, 4)
        rows = distribute_tensor(whole, mesh, [Shard(0)])
        columns = rows.redistribute(mesh, [Shard(1)])
        product = (columns @ rows).redistribute(mesh, [Shard(0)]).redistribute(mesh, [Replicate()])
        assert torch.equal(product.to_local(), whole @ whole)
        checkpoint.save({"weight": rows}, checkpoint_id=tmp_path / "now")
        checkpoint.async_save({"weight": rows}, checkpoint_id=tmp_path / "later").result()
        for name in ("now", "later"):
            loaded = {"weight": distribute_tensor(me.blank(4, 4), mesh, [Shard(1)])}
            checkpoint.load(loaded, checkpoint_id=tmp_path / name)
            assert torch.equal(loaded["weight"].full_tensor(), whole)


def test_a_malformed_setting_is_named(cpu):
    @cpu.ranks(1, init=False, environment={"STAGEWIRE_SEND_BUDGET": "lots"})
    def _(me):
        with pytest.raises(RuntimeError, match='STAGEWIRE_SEND_BUDGET is "lots"'):
            me.init()


def test_a_peer_in_another_network_namespace_is_reached_over_tcp(tmp_path):
    with two_hosts(tmp_path) as hosts:

        @hosts.ranks("aab")
        def _(me):
            exchange(me)
            for peer in {0, 1, 2} - {me.rank}:
                path = stagewire.counters(peer).path
                if 2 in (me.rank, peer):
                    assert path.endswith("because it is in another network namespace")
                else:
                    assert path.startswith("shared memory")
            me.meet()


def test_a_group_goes_by_the_backends_name(cpu):
    @cpu.ranks(1)
    def _(me):
        assert dist.group.WORLD.name() == "stagewire"
        assert dist.new_group(backend="gloo").name() == "gloo"


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_sharded_tensor_on_the_cpu_stays_there(device, when):
    @device.ranks(3, init=False)
    def _(me):
        if when == "after":  # torch's module is adapted whether it is imported first or last
            me.init()
        from torch.distributed._shard import sharded_tensor, sharding_spec

        if when == "before":
            me.init()
        places = sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])
        tensor = sharded_tensor.empty(places, 4, 3)
        for shard in tensor.local_shards():
            shard.tensor.copy_(torch.arange(6).view(2, 3) + 6 * me.rank)
        whole = torch.zeros(4, 3) if me.rank == 0 else None
        tensor.gather(0, whole)
        if me.rank == 0:
            me.check(whole)
        if torch.cuda.device_count() == 0:  # rank 2 has no shard to go by
            assert tensor.device.type == "cpu"
            assert tensor.to(torch.float32) is tensor


@pytest.mark.parametrize("through", ["init", "new_group", "set_timeout", "_set_default_timeout"])
def test_the_longest_timeout_waits(device, through):
    @device.ranks(init=False)
    def _(me):
        first = timedelta.max if through == "init" else seconds(40)
        store = dist.FileStore(me.store_path, -1)
        dist.init_process_group("stagewire", store=store, rank=me.rank, world_size=2, timeout=first)
        group = (
            dist.new_group(timeout=timedelta.max) if through == "new_group" else dist.group.WORLD
        )
        backend = group._get_backend(me.device)
        if through.endswith("timeout"):
            dist.all_reduce(me.values(1))  # may build NCCL's backend, which must take it too
            getattr(group if through == "set_timeout" else backend, through)(timedelta.max)
        assert backend.options._timeout > timedelta(days=10_000)
        total = me.values(1, 1)
        time.sleep(0.05 * me.rank)
        dist.all_reduce(total, group=group)
        time.sleep(0.05 * me.rank)
        exchange(me, group)
        dist.barrier(group)
        assert total.item() == 2


def test_an_uncaught_exception_aborts_before_threads_are_joined(tmp_path):
    script = SCRIPTS / "uncaught_beside_thread.py"
    result = run(sys.executable, script, tmp_path, environment={"TORCH_FR_DUMP_ON_TIMEOUT": "0"})
    heard = dict(line.split(": ", 1) for line in result.stdout.splitlines())
    assert heard.pop("healthy") == "received"
    assert heard.pop("printed") == "received"
    assert list(heard) == ["thread", "pool", "own-hook", "multiprocessing"]
    for error in heard.values():
        assert error.endswith("rank 1 aborted the group")
