"""Placement and the stage verbs, from Python."""

import pytest
import stagewire
import torch
import torch.distributed as dist
from harness import LARGE, SMALL
from torch.distributed.device_mesh import init_device_mesh


def test_placement():
    loop, v = stagewire.Placement(3, 2), stagewire.Placement(3, 2, "v")
    assert [loop.stages_of(rank) for rank in range(3)] == [[0, 3], [1, 4], [2, 5]]
    assert [v.rank_of(stage) for stage in range(v.num_stages)] == [0, 1, 2, 2, 1, 0]
    assert (loop.final_rank, loop.finish_order) == (2, [2, 1, 0])
    assert (v.final_rank, v.finish_order) == (0, [0, 1, 2])
    assert [v.link_owner(*pair) for pair in [(1, 2), (2, 1), (5, 0), (0, 5)]] == [1, 1, 5, 5]
    assert loop.grid_rank(4, replica=1, replicas=4) == 5
    for make, message in [
        (lambda: v.link_owner(1, 3), "stage 1 and stage 3 are not neighbours"),
        (lambda: v.rank_of(6), "the stage is 6, but must be 0 to 5"),
        (
            lambda: stagewire.Placement(2, placement="v"),
            "stages_per_rank is 1, but the v placement needs 2",
        ),
        (lambda: stagewire.Placement(2, placement="zigzag"), "'zigzag'"),
        (lambda: stagewire.Placement(2, 0), "stages_per_rank is 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()


@pytest.mark.parametrize(
    ("size", "stages_per_rank", "placement", "ring"),
    [
        (3, 1, "loop", False),
        (2, 1, "loop", True),
        (2, 3, "loop", False),
        (2, 2, "v", True),
        (1, 1, "loop", True),
    ],
)
def test_no_two_stages_or_directions_share_a_queue(link, size, stages_per_rank, placement, ring):
    @link.ranks(size)
    def _(me):
        pipe = stagewire.Pipeline(None, stages_per_rank, placement, ring)
        for stage in pipe.stages:
            stage.send_forward({"from": stage.index, "x": me.values(SMALL, stage.index)})
            stage.send_backward({"from": stage.index, "x": me.values(SMALL, 100 + stage.index)})
        for stage in reversed(pipe.stages):  # the opposite order, which would swap shared queues
            for receive, step, at_end in [
                (stage.recv_backward, 1, stage.is_last),
                (stage.recv_forward, -1, stage.is_first),
            ]:
                value = receive()
                if at_end and not ring:
                    assert value is None
                else:
                    assert value["from"] == (stage.index + step) % pipe.num_stages
                    me.check(value["x"], value["from"] + 100 * (step == 1))


def test_the_combined_verbs_do_not_deadlock_past_the_budget(link):
    @link.ranks(3, environment=link.budget(2))
    def _(me):
        (stage,) = stagewire.Pipeline(ring=True).stages
        previous, following = (me.rank - 1) % 3, (me.rank + 1) % 3
        mine = me.values(LARGE, me.rank)
        me.check(stage.send_forward_recv_forward(mine), previous)
        me.check(stage.send_backward_recv_backward(mine, out=me.blank(LARGE)), following)
        queue = stagewire.WaitQueue()
        queue.add(stage.send_forward_backward_recv_forward_backward(mine, mine + 10, async_op=True))
        from_previous, from_next = queue.wait_any().wait()
        me.check(from_previous, previous)
        me.check(from_next, following + 10)
        if me.rank == 0:
            me.check(stage.send_forward_recv_backward(mine), 1)
        elif me.rank == 1:
            me.check(stage.send_backward_recv_forward(mine), 0)


def test_verbs_past_the_ends_of_a_line_complete_at_once(cpu):
    @cpu.ranks(1)
    def _(me):
        (stage,) = stagewire.Pipeline().stages
        assert stage.is_first
        assert stage.is_last
        queue = stagewire.WaitQueue()
        queue.add(stage.send_forward(1, async_op=True))
        queue.add(stage.recv_forward(out=me.blank(1), async_op=True))
        assert queue.wait_all(0) == [None, None]
        assert stage.send_forward_backward_recv_forward_backward(1, 2) == (None, None)


def test_a_pipeline_over_one_dimension_of_a_grid(cpu):
    @cpu.ranks(4)
    def _(me):
        group = [dist.new_group([replica, 2 + replica]) for replica in range(2)][me.rank % 2]
        pipe = stagewire.Pipeline(group, ring=True)
        (stage,) = pipe.stages
        assert (
            pipe.global_rank(stage.index) == pipe.grid_rank(stage.index, me.rank % 2, 2) == me.rank
        )
        assert stage.send_forward_recv_forward(me.rank) == (me.rank + 2) % 4


def test_a_death_ends_a_verb_that_also_waits_for_a_live_rank(link):
    @link.ranks(3, killed=[2])
    def _(me):
        (stage,) = stagewire.Pipeline().stages
        me.meet()
        if me.rank == 2:
            me.die()
        if me.rank == 1:
            with pytest.raises(RuntimeError, match="rank 2 died"):
                stage.send_forward_backward_recv_forward_backward(1, 2)
        else:
            with pytest.raises(RuntimeError, match="rank 1 aborted"):
                stagewire.recv(1)
        assert me.seconds_since_death() < 2


def test_ring_exchange_keeps_the_directions_apart_on_two_ranks(link):
    @link.ranks()
    def _(me):
        assert not hasattr(dist, "ring_exchange")
        stagewire.enable_ring_exchange()
        from_previous, from_next = me.blank(LARGE).requires_grad_(), me.blank(LARGE)
        dist.ring_exchange(
            tensor_send_prev=me.values(LARGE, 1),
            tensor_recv_prev=from_previous,
            tensor_send_next=me.values(LARGE, 2),
            tensor_recv_next=from_next,
            group=dist.group.WORLD,
            prev_pipeline_rank=me.peer,
            next_pipeline_rank=me.peer,
        )
        with pytest.raises(ValueError, match=f"is rank {me.peer}, not rank {me.rank}"):
            dist.ring_exchange(tensor_send_next=from_next, next_pipeline_rank=me.rank)
        me.check(from_previous.detach(), 2)
        me.check(from_next, 1)
        dist.ring_exchange(tensor_send_next=torch.ones(2))
        with pytest.raises(RuntimeError, match=r"is float32\[2\], but out is float32\[3\]"):
            dist.ring_exchange(tensor_recv_prev=torch.ones(3))


def test_each_pipeline_has_queues_of_its_own(device):
    @device.ranks()
    def _(me):
        names = ["draft", "target"][:: 1 - 2 * me.rank]
        pipes = {name: stagewire.Pipeline(name=name) for name in names}
        pipes["first"] = stagewire.Pipeline()
        pipes["second"] = stagewire.Pipeline(init_device_mesh(me.device.type, (2,)))
        for name in sorted(pipes, reverse=me.rank == 1):
            (stage,) = pipes[name].stages
            assert stage.send_forward_recv_forward(name) == (name if me.rank else None)


def test_ranks_that_disagree_on_a_pipeline_are_all_told(cpu):
    @cpu.ranks(3)
    def _(me):
        (stage,) = stagewire.Pipeline(ring=me.rank != 1).stages
        with pytest.raises(stagewire.MismatchError, match=r"pipeline 1: .*ring=False"):
            stage.recv_forward()
        (stage,) = stagewire.Pipeline(ring=True).stages
        assert stage.send_forward_recv_forward(me.rank) == (me.rank - 1) % 3


def test_a_pipeline_refuses_what_cannot_name_or_hold_it(cpu):
    @cpu.ranks(1)
    def _(me):
        with pytest.raises(ValueError, match="the mesh has 2 dimensions"):
            stagewire.Pipeline(init_device_mesh("cpu", (1, 1)))
        for name in "x" * 65, "a\0b", 3:
            with pytest.raises(ValueError, match="name"):
                stagewire.Pipeline(name=name)
        with pytest.raises(ValueError, match="give the timeout to the handle"):
            stagewire.Pipeline().stages[0].recv_forward(async_op=True, timeout=1)
