"""The contract: matching, checks and layout."""

import pytest
import torch
import torch.distributed as dist
from harness import LARGE, MIB, SMALL, seconds

QUANTIZED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}
DTYPES = sorted(
    {v for v in vars(torch).values() if isinstance(v, torch.dtype)} - QUANTIZED, key=str
)


def test_messages_match_in_order_within_each_tag(link):
    tags = [0, 7, -5, 2**31 - 1]
    sizes = [SMALL, LARGE, 1, LARGE, SMALL]

    @link.ranks()
    def _(me):
        if me.rank == 0:
            works = [
                dist.isend(me.values(count, 10 * turn + place), 1, tag=tag)
                for turn, count in enumerate(sizes)
                for place, tag in enumerate(tags)
            ]
            assert all(work.wait() for work in works)
        else:
            for place, tag in reversed(list(enumerate(tags))):
                for turn, count in enumerate(sizes):
                    me.expect(count, 10 * turn + place, src=0, tag=tag)


def test_any_source_names_the_sender_and_keeps_its_order(link):
    @link.ranks(3)
    def _(me):
        if me.rank > 0:
            for turn in range(3):
                dist.send(me.values(LARGE, 10 * me.rank + turn), 0, tag=4)
            return
        turns = {1: 0, 2: 0}
        for _ in range(6):
            tensor = me.blank(LARGE)
            source = dist.recv(tensor, tag=4)
            me.check(tensor, 10 * source + turns[source])
            turns[source] += 1


def test_a_rank_sends_to_itself(link):
    @link.ranks(1)
    def _(me):
        group = dist.group.WORLD  # dist.send() itself refuses this
        for count in (SMALL, LARGE):
            group.send([me.values(count, 3)], 0, 0).wait()
            tensor = me.blank(count)
            group.recv([tensor], 0, 0).wait()
            me.check(tensor, 3)
            operations = [
                dist.P2POp(dist.irecv, tensor, 0),
                dist.P2POp(dist.isend, me.values(count), 0),
            ]
            for work in dist.batch_isend_irecv(operations):
                work.wait()
            me.check(tensor)


def test_batched_and_plain_calls_match_each_other(link):
    @link.ranks()
    def _(me):
        if me.rank == 1:
            dist.send(me.values(LARGE, 3), 0)
            me.expect(SMALL, 1, src=0)
            me.expect(LARGE, 2, src=0)
            return
        reply = me.blank(LARGE)
        operations = [
            dist.P2POp(dist.isend, me.values(SMALL, 1), 1),
            dist.P2POp(dist.irecv, reply, 1),
            dist.P2POp(dist.isend, me.values(LARGE, 2), 1),
        ]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        me.check(reply, 3)


def test_a_stuck_send_holds_up_no_other_tag_group_direction_or_peer(link):
    @link.ranks(3, environment=link.budget(2))
    def _(me):
        twin = dist.new_group([0, 1, 2])
        if me.rank == 0:
            stuck = dist.isend(me.values(LARGE, 9), 1)
            dist.send(me.values(LARGE, 1), 1, tag=1)
            dist.send(me.values(LARGE, 2), 1, group=twin)
            me.expect(LARGE, 3, src=1)
            dist.send(me.values(LARGE, 4), 2)
            assert not stuck.is_completed()
            me.meet()
            stuck.wait()
        elif me.rank == 1:
            me.expect(LARGE, 1, src=0, tag=1)
            me.expect(LARGE, 2, src=0, group=twin)
            dist.send(me.values(LARGE, 3), 0)
            me.meet()
            me.expect(LARGE, 9, src=0)
        else:
            me.expect(LARGE, 4, src=0)
            me.meet()


def test_object_lists(link):
    objects = [{"step": 3}, None, "x" * MIB]

    @link.ranks()
    def _(me):
        for use_batch in (False, True):
            if me.rank == 0:
                dist.send_object_list(objects, 1, device=me.device, use_batch=use_batch)
            else:
                received = [0, 0, 0]
                dist.recv_object_list(received, 0, device=me.device, use_batch=use_batch)
                assert received == objects


def test_a_mismatch_names_both_sides_and_keeps_later_messages_in_step(link):
    @link.ranks()
    def _(me):
        for count in (SMALL, LARGE):
            wrong = [(count, torch.int32), (count + 1, torch.float32), (count - 1, torch.float32)]
            for length, dtype in [*wrong, (2 * count, torch.bfloat16), (0, torch.float32)]:
                if me.rank == 0:
                    dist.send(me.values(count), 1)
                    dist.send(me.values(count, 5), 1)
                    continue
                tensor = me.blank(length, dtype=dtype)
                with pytest.raises(dist.DistBackendError) as error:
                    dist.recv(tensor, 0)
                assert f"{str(dtype).removeprefix('torch.')}[{length}]" in str(error.value)
                assert "rank 1 could not receive" in str(error.value)
                assert f"rank 0 sent float32[{count}]" in str(error.value)
                assert (tensor == -1).all()
                me.expect(count, 5, src=0)


def test_a_shape_with_merged_dimensions_is_accepted(link):
    @link.ranks()
    def _(me):
        for sent, received in [
            ((2, 3, 2), (2, 6)),
            ((), (1,)),
            ((1,), ()),
            ((5, 0, 3), (5, 0)),
            ((0,), (0,)),
        ]:
            if me.rank == 0:
                dist.send(me.values(torch.Size(sent).numel(), 7).view(sent), 1)
            else:
                tensor = me.blank(*received)
                dist.recv(tensor, 0)
                me.check(tensor, 7)


def test_bad_arguments_are_named_and_leave_the_group_usable(device):
    @device.ranks()
    def _(me):
        group, tensor = dist.group.WORLD, me.values(4)
        for rank in (2, -1, -7):
            for call in (group.send, group.recv):
                with pytest.raises(
                    RuntimeError, match=f"is {rank}, but the group's ranks are 0 to 1"
                ):
                    call([tensor], rank, 0)
        with pytest.raises(RuntimeError, match="one tensor, not 2"):
            group.send([tensor, tensor], me.peer, 0)
        with pytest.raises(RuntimeError, match=r"(?i)sparse"):
            dist.send(tensor.to_sparse(), me.peer)
        dist.send(tensor, me.peer)
        me.expect(4, src=me.peer)


def test_every_dtype_arrives_bit_for_bit_dense_or_strided(link):
    @link.ranks()
    def _(me):
        noise = torch.randint(0, 256, (512,), generator=torch.Generator().manual_seed(1))
        noise = noise.to(me.device, torch.uint8)
        for dtype in DTYPES:
            for step in (1, 2):
                if me.rank == 0:
                    dist.group.WORLD.send([noise.view(dtype)[::step]], 1, 0).wait()
                    continue
                got = torch.zeros_like(noise)
                dist.group.WORLD.recv([got.view(dtype)[::step]], 0, 0).wait()
                rows = (-1, dtype.itemsize)
                assert torch.equal(got.view(rows)[::step], noise.view(rows)[::step]), dtype


@pytest.mark.parametrize("rows", [3, 3000])
def test_strided_tensors_travel_in_logical_order(link, rows):
    layouts = [
        lambda tensor: tensor[: rows * 100].view(rows, 100),
        lambda tensor: tensor[: rows * 100].view(100, rows).t(),
        lambda tensor: tensor.view(rows, 200)[:, 1::2],
    ]

    @link.ranks()
    def _(me):
        for sent in layouts:
            for received in layouts:
                source = sent(me.values(rows * 200))
                if me.rank == 0:
                    dist.send(source, 1)
                    continue
                whole, expected = me.blank(rows * 200), me.blank(rows * 200)
                dist.recv(received(whole), 0)
                received(expected).copy_(source)
                assert torch.equal(whole, expected)


def test_expanded_tensors_travel_both_ways(link):
    @link.ranks()
    def _(me):
        expanded = me.values(4).expand(3, 4)
        if me.rank == 0:
            for tensor in (expanded, expanded, me.values(12)):
                dist.send(tensor, 1)
            return
        for tensor in (me.blank(3, 4), me.blank(4).expand(3, 4)):
            dist.recv(tensor, 0)
            assert torch.equal(tensor, expanded)
        with pytest.raises(RuntimeError, match=r"expanded.*cannot hold the different values"):
            dist.recv(me.blank(4).expand(3, 4), 0)


def test_lazily_conjugated_and_negated_tensors_arrive_as_their_values(device):
    @device.ranks()
    def _(me):
        tensor = torch.complex(me.values(4), me.values(4, 1)).conj()
        for sent in (tensor, tensor.imag):
            if me.rank == 0:
                dist.group.WORLD.send([sent], 1, 0).wait()
            else:
                got = torch.zeros(4, dtype=sent.dtype, device=me.device)
                dist.group.WORLD.recv([got], 0, 0).wait()
                assert torch.equal(got, sent.resolve_conj().resolve_neg())


def test_tensors_that_require_grad_or_come_from_inference_mode(device):
    @device.ranks()
    def _(me):
        with torch.inference_mode():
            frozen = me.blank(3, 2).t()
        for tensor in (me.blank(6).requires_grad_(), me.blank(3, 2).t().requires_grad_(), frozen):
            if me.rank == 0:
                dist.send(me.values(6).requires_grad_() * 1, 1)
            else:
                dist.recv(tensor, 0)
                me.check(tensor.detach())


@pytest.mark.also_on("ring", "tcp")  # each copies in a way of its own
@pytest.mark.xdist_group("huge")  # in turn, each reuses the pages of the last
def test_a_tensor_over_two_gibibytes(link):
    count = (1 << 28) + 3

    @link.ranks(limit=540)
    def _(me):
        dist.group.WORLD.set_timeout(seconds(500))  # minutes on a busy simulated GPU
        if me.rank == 0:
            rows = torch.empty(count // MIB + 1, MIB, dtype=torch.int64, device=me.device)
            rows.copy_(torch.arange(MIB, device=me.device))  # in place, which simulates faster
            rows += torch.arange(0, rows.numel(), MIB, device=me.device)[:, None]
            dist.send(rows.view(-1)[:count], 1)
            return
        tensor = torch.empty(count, dtype=torch.int64, device=me.device)
        dist.recv(tensor, 0)
        for start in range(0, count, MIB):
            part = tensor[start : start + MIB]
            assert torch.equal(part, torch.arange(start, start + len(part), device=me.device))
