"""A transfer's tensor: its shape, its overlaps, its storage, and what autograd sees of it."""

import itertools
import random

import pytest
import stagewire
import torch
import torch.distributed as dist
from harness import MIB, Link, eventually

FITTING = [
    ((4, 2, 8), (64,)),
    ((4, 2, 8), (8, 8)),
    ((4, 2, 8), (4, 16)),
    ((4, 1, 8), (1, 4, 8, 1)),
    ((), (1, 1)),
    ((3, 0, 5), (0,)),
    ((3, 0, 5), (3, 0)),
]
UNFITTING = [
    ((2, 256), (4, 128)),
    ((4, 2, 8), (2, 4, 8)),
    ((4, 2, 8), (16, 4)),
    ((6, 4), (2, 2, 6)),
    ((0, 3), (0, 5)),
]


def send_to_self(tensor):
    return dist.group.WORLD.send([tensor], 0, 0)


def irecv_from_self(tensor):
    return dist.group.WORLD.recv([tensor], 0, 0)


def irecv_out(tensor):
    return stagewire.irecv(0, out=tensor)


def send_value(tensor):
    return stagewire.isend(tensor, 0)


CALLS = pytest.mark.parametrize(
    ("isend", "irecv"),
    [(send_to_self, irecv_from_self), (send_value, irecv_out)],
    ids=["torch", "value"],
)


@CALLS
def test_only_merged_dimensions_may_differ(device, isend, irecv):
    @device.ranks(1)
    def _(me):
        for pair in FITTING + UNFITTING:
            for sent, wanted in pair, pair[::-1]:
                target = me.blank(*wanted)
                isend(me.values(target.numel()).view(sent))
                if pair in FITTING:
                    irecv(target).wait()
                    me.check(target)
                    continue
                with pytest.raises(stagewire.MismatchError, match=str(list(sent))[1:-1]):
                    irecv(target).wait()
                assert (target == -1).all()


# ---- Autograd ----


@CALLS
@pytest.mark.parametrize("step", [1, 2], ids=["dense", "strided"])
def test_backward_raises_if_a_receive_overwrote_what_it_needs(device, isend, irecv, step):
    @device.ranks(1)
    def _(me):
        weight, buffer = me.values(4).requires_grad_(), me.blank(4 * step)[::step]
        loss = (weight * buffer).sum()
        isend(me.values(4))
        irecv(buffer).wait()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@CALLS
def test_autograd_works_on_what_was_received(device, isend, irecv):
    @device.ranks(1)
    def _(me):
        leaf, rows = me.blank(4).requires_grad_(), me.blank(2, 4)
        handles = [irecv(leaf), irecv(rows[0]), irecv(rows[1])]
        early = (leaf * leaf).sum()
        for _ in handles:
            isend(me.values(4))
        handles[0].wait()
        handles[1].wait()
        loss = (leaf * leaf * rows[0]).sum()
        for handle in handles:
            handle.wait()
        loss.backward()
        assert leaf.grad.tolist() == [0, 2, 8, 18]
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            early.backward()
        with torch.inference_mode():
            served = me.blank(4)
        isend(me.values(4))
        irecv(served).wait()
        me.check(served)


# ---- Overlap ----


@CALLS
def test_a_target_that_overlaps_itself_must_hold_what_was_sent(device, isend, irecv):
    @device.ranks(1)
    def _(me):
        base = me.blank(6)
        isend(me.values(12).view(4, 3))
        with pytest.raises(stagewire.MismatchError, match="overlaps itself"):
            irecv(base.unfold(0, 3, 1)).wait()
        assert (base == -1).all()
        isend(me.values(6).unfold(0, 3, 1))
        irecv(base.unfold(0, 3, 1)).wait()
        me.check(base)


def test_slices_are_refused_exactly_when_they_share_elements(cpu):
    @cpu.ranks(1)
    def _(me):
        luck = random.Random(0)
        cuts = [slice(None), slice(0, 3), slice(3, 6), slice(0, 6, 2), slice(1, 6, 2), 1, 4]
        posts = irecv_from_self, irecv_out
        for pair in itertools.product(itertools.product(cuts, cuts), repeat=2):
            matrix, marks = torch.zeros(6, 6), torch.zeros(6, 6)
            for cut in pair:
                marks[cut] += 1
            handles = [luck.choice(posts)(matrix[pair[0]])]
            if (marks > 1).any():
                with pytest.raises(dist.DistBackendError, match="overlaps a pending"):
                    luck.choice(posts)(matrix[pair[1]])
            else:
                handles.append(luck.choice(posts)(matrix[pair[1]]))
            assert all(handle.cancel() for handle in handles)


def test_an_out_that_repeats_a_tensor_is_refused_and_loses_nothing(device):
    @device.ranks(1)
    def _(me):
        stagewire.send([me.values(2), me.values(2, 5)], 0)
        twice = me.blank(2)
        with pytest.raises(dist.DistBackendError, match="overlaps a pending"):
            stagewire.recv(0, out=[twice, twice])
        me.check(stagewire.recv(0, out=[me.blank(2), twice])[1], 5)


def test_a_send_and_a_receive_on_one_tensor_keep_program_order(link):
    @link.ranks(3)
    def _(me):
        after, before = (me.rank + 1) % 3, (me.rank - 1) % 3
        (stage,) = stagewire.Pipeline(ring=True).stages
        for count in 1, MIB:
            shifted = me.values(count, me.rank)
            batch = [
                dist.P2POp(dist.isend, shifted, after),
                dist.P2POp(dist.irecv, shifted, before),
            ]
            for work in dist.batch_isend_irecv(batch):
                work.wait()
            me.check(shifted, before)
            me.check(stage.send_forward_recv_forward(shifted, out=shifted), after)

            # As OLMo-core relays its loss.
            loss = me.values(count, 7) if me.rank == 0 else me.blank(count)
            batch = [dist.P2POp(dist.irecv, loss, before), dist.P2POp(dist.isend, loss, after)]
            for work in dist.batch_isend_irecv(batch[me.rank == 0 : 1 + (me.rank < 2)]):
                work.wait()
            me.check(loss, 7)


def test_a_send_that_cannot_follow_a_pending_receive_names_both(device):
    @device.ranks(1)
    def _(me):
        tensor = me.blank(2, 3)
        for irecv, target, source in [
            (irecv_out, tensor, tensor[0]),
            (irecv_from_self, tensor.t(), tensor[0]),
            (irecv_from_self, tensor, tensor[:, 0]),
        ]:
            handle = irecv(target)
            for isend in send_to_self, send_value:
                with pytest.raises(
                    dist.DistBackendError, match=r"send (CUDA )?float32\[.\].*recv into"
                ):
                    isend(source)
            assert handle.cancel()


@pytest.mark.also_on("cuda-expandable", "cuda-empty-cache")
def test_a_strided_out_is_filled_though_its_handle_is_dropped(link):
    @link.ranks()
    def _(me):
        target = me.blank(4, 4).t()
        stagewire.irecv(me.peer, out=target)
        me.meet()
        stagewire.send(me.values(16).view(4, 4), me.peer)
        eventually(lambda: target[3, 3] == 15)
        me.check(target)


# ---- Storage ----


@CALLS
def test_a_freed_storage_is_refused(device, isend, irecv):
    @device.ranks(1)
    def _(me):
        whole = me.blank(1000)
        views = whole, whole[8:12], whole[::2]
        whole.untyped_storage().resize_(16)
        for post, view in itertools.product((isend, irecv), views):
            with pytest.raises(dist.DistBackendError, match=r"which has 16\. Was it freed"):
                post(view)


CHANGES = pytest.mark.parametrize(
    "change",
    [
        lambda tensor: tensor.untyped_storage().resize_(0),
        lambda tensor: tensor.untyped_storage().resize_(64 * MIB),
        lambda tensor: tensor.share_memory_(),
    ],
    ids=["free", "grow", "share"],
)


@CALLS
@CHANGES
def test_a_cpu_storage_may_change_in_flight(cpu, isend, irecv, change):
    @cpu.ranks(1, environment=cpu.budget(1))
    def _(me):
        sent, target = me.values(9 * MIB), me.blank(9 * MIB)
        handle = isend(sent)
        change(sent)
        irecv(target).wait()
        handle.wait()
        me.check(target)
        torch._lazy_clone(target)  # which needs plain memory
        for target in me.blank(9 * MIB), me.blank(3 * MIB, 3).t():
            handle = irecv(target)
            change(target)
            isend(me.values(9 * MIB))
            with pytest.raises(dist.DistBackendError, match="was freed, resized or"):
                handle.wait()


@CALLS
def test_a_tensor_in_shared_memory_travels(cpu, isend, irecv):
    @cpu.ranks(1, environment=cpu.budget(1))
    def _(me):
        sent, target = me.values(MIB).share_memory_(), me.blank(MIB).share_memory_()
        handle = isend(sent)
        irecv(target).wait()
        handle.wait()
        dist.all_reduce(target)
        me.check(target)
        assert sent.is_shared()
        assert target.is_shared()


@pytest.mark.gpu
@CALLS
def test_a_cuda_storage_cannot_be_resized_until_its_wait(isend, irecv):
    @Link("cuda").ranks(1)
    def _(me):
        sent, target = me.values(MIB), me.blank(MIB)
        receive = irecv(target)
        with pytest.raises(RuntimeError, match="not resizable"):
            target.untyped_storage().resize_(0)
        isend(sent).wait()
        sent.untyped_storage().resize_(0)
        me.blank(MIB)
        receive.wait()
        kept = target.clone()
        target.untyped_storage().resize_(0)
        me.check(kept)


# ---- The budget ----


@pytest.mark.parametrize("count", [0, 1])
def test_tiny_messages_pay_for_their_bookkeeping(cpu_link, count):
    @cpu_link.ranks(environment=cpu_link.budget(1))
    def _(me):
        tensor = torch.ones(count)
        if me.rank == 0:
            works = [dist.isend(tensor, 1) for _ in range(4000)]
            dist.send(tensor, 1, tag=1)  # a matched message needs no budget
            assert 1000 < sum(work.is_completed() for work in works) <= MIB // 512
            me.meet()
            assert all(work.wait() for work in works)
        else:
            dist.recv(tensor, 0, tag=1)
            me.meet()
            for _ in range(4000):
                dist.recv(tensor, 0)
