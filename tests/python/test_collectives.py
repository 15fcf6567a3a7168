"""The collectives that Stagewire runs itself: on the CPU, and on a GPU that the ranks share."""

import math
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import pytest
import stagewire
import torch
import torch.distributed as dist
from harness import LARGE, SMALL, eventually, on_a_shared_gpu, press_ctrl_c, seconds
from torch.distributed import ReduceOp

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
ARITHMETIC = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
}
BITWISE = {
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}


def reduced(tensor, operation=ReduceOp.SUM, group=None):
    tensor = tensor.clone()
    dist.all_reduce(tensor, operation, group)
    return tensor


def assert_same(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


def timed(options, limit):
    options.timeout = seconds(limit)
    return options


# ---- Results ----


@pytest.mark.telling
def test_every_operation_on_every_dtype_gives_torchs_own_result(cpu):
    @cpu.ranks()
    def _(me):
        bits = torch.randint(256, (2, 8 * 1031), generator=torch.manual_seed(0), dtype=torch.uint8)
        for dtype in [torch.bool, *INTEGERS, *FLOATS]:
            both = bits > 127 if dtype == torch.bool else bits.view(dtype)
            for operation, apply in (ARITHMETIC | ({} if dtype in FLOATS else BITWISE)).items():
                assert_same(reduced(both[me.rank], operation), apply(*both))
        for dtype in torch.complex64, torch.complex128:
            both, part = torch.randn(2, 6, dtype=dtype), torch.empty(3, dtype=dtype)
            dist.reduce_scatter_tensor(part, both[me.rank], ReduceOp.AVG)
            assert_same(part, both.mean(0).chunk(2)[me.rank])
        with pytest.raises(RuntimeError, match="cannot take the bitwise and of float32"):
            reduced(torch.ones(1), ReduceOp.BAND)
        assert reduced(torch.tensor(-3 * me.rank), ReduceOp.AVG) == -1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_rounded_once(cpu, dtype):
    @cpu.ranks(3)
    def _(me):
        every = torch.arange(-(1 << 15), 1 << 15).short().view(dtype)
        torch.manual_seed(0)
        others = [every[torch.randperm(len(every))], torch.randn(len(every)).to(dtype)]
        a, b, c = (each.float() for each in [every, *others])
        mine = [every, *others][me.rank]
        assert_same(reduced(mine), (a + b + c).to(dtype))
        assert_same(reduced(mine, ReduceOp.AVG), ((a / 4 + b / 4 + c / 4) / 0.75).to(dtype))
        assert_same(reduced(mine[:4096]), (a + c + b)[:4096].to(dtype))


@pytest.mark.parametrize("size", [2, 3, 9])  # one fold; doubling and direct; doubling and the ring
def test_an_average_does_not_overflow(cpu, size):
    @cpu.ranks(size)
    def _(me):
        for dtype in *INTEGERS, *FLOATS:
            limits = (torch.finfo if dtype in FLOATS else torch.iinfo)(dtype)
            if dtype in FLOATS:  # powers of two, so that no sum is rounded
                large = 2.0 ** (math.frexp(limits.max)[1] - 1)
                mine = expected = [large, -large, limits.tiny, 1]
            else:
                every = [
                    [limits.max, limits.min, limits.max - r, limits.min + r] for r in range(size)
                ]
                mine = every[me.rank]
                expected = [
                    math.trunc(Fraction(sum(column), size)) for column in zip(*every, strict=True)
                ]
            for repeats in 1, 36_000 // dtype.itemsize:
                tensor, average = (
                    torch.tensor(each, dtype=dtype).repeat(repeats) for each in (mine, expected)
                )
                assert_same(reduced(tensor, ReduceOp.AVG), average)
                dist.reduce_scatter_tensor(
                    part := torch.empty_like(tensor), tensor.repeat(size), ReduceOp.AVG
                )
                assert_same(part, average)
                dist.reduce(part.copy_(tensor), 1, ReduceOp.AVG)
                assert_same(part, average if me.rank == 1 else tensor)
                assert reduced(tensor.fill_(limits.max), ReduceOp.AVG).isfinite().all()


def test_half_precision_sums_are_closer_than_gloos(cpu):
    @cpu.ranks(4)
    def _(me):
        gloo = dist.new_group(backend="gloo")
        for count in 1000, 100_000:
            every = torch.randn(4, count, generator=torch.manual_seed(0)).bfloat16()
            ours, theirs = (
                (reduced(every[me.rank], group=group) - every.double().sum(0)).abs()
                for group in (None, gloo)
            )
            assert ours.mean() < theirs.mean()
            assert ours.max() <= theirs.max()
        me.meet()


def test_a_thread_that_flushes_denormals_gets_the_same_bits(cpu):
    @cpu.ranks()
    def _(me):
        smallest = torch.ones(4, dtype=torch.int32).view(torch.float32)
        torch.set_flush_denormal(me.rank == 0)
        assert reduced(smallest).view(torch.int32).tolist() == [2] * 4


def test_a_premultiplied_sum(ranks_without_nccl):
    @ranks_without_nccl(3)
    def _(me):
        for factor in 0.5, torch.tensor([0.5], device=me.device):
            operation = dist._make_nccl_premul_sum(factor)
            me.check(reduced(me.values(SMALL), operation) / 1.5)
            whole, part = me.values(3 * 50_000), me.blank(50_000)
            dist.reduce_scatter_tensor(part, whole, operation)
            me.check(part / 1.5, 50_000 * me.rank)
            me.check(whole)


def test_uneven_blocks(ranks_without_nccl):
    @ranks_without_nccl(3)
    def _(me):
        counts = [2, 0, 5]
        start, own = sum(counts[: me.rank]), counts[me.rank]
        whole = me.blank(7)
        dist.all_gather(list(whole.split(counts)), me.values(own, start))
        me.check(whole)
        part = me.blank(own)
        dist.reduce_scatter(part, list(whole.split(counts)))
        me.check(part / 3, start)
        rows = me.blank(3 * own, 2)
        dist.all_to_all_single(rows, me.values(14, 14 * me.rank).view(7, 2), [own] * 3, counts)
        blocks = list(me.blank(3, 2 * own))
        dist.all_to_all(blocks, list(me.values(14, 14 * me.rank).split([4, 0, 10])))
        for rank in range(3):
            me.check(rows[rank * own : (rank + 1) * own], 14 * rank + 2 * start)
            me.check(blocks[rank], 14 * rank + 2 * start)


def test_in_a_large_group_ranks_with_even_splits_may_leave_them_out(cpu):
    @cpu.ranks(9)
    def _(me):
        for extra in 0, 1:  # from rank 1 to rank 2

            def count(source, target, extra=extra):
                return 2 + extra * ((source, target) == (1, 2))

            coming = torch.tensor([count(rank, me.rank) for rank in range(9)])
            going = torch.tensor([count(me.rank, rank) for rank in range(9)])
            splits = [coming.tolist(), going.tolist()] if me.rank in (1, 2) else []
            sent = (me.values(9) + 10 * me.rank).repeat_interleave(going)
            dist.all_to_all_single(received := me.blank(coming.sum()), sent, *splits)
            assert_same(received, (10 * me.values(9) + me.rank).repeat_interleave(coming))


@pytest.mark.telling
def test_strided_tensors_go_in_logical_order(ranks_without_nccl):
    @ranks_without_nccl()
    def _(me):
        values = me.values(12).view(3, 4)
        mine = values.t().contiguous().t() if me.rank else values.clone()
        dist.all_reduce(mine)
        me.check(mine / 2)
        columns = me.blank(3, 4)
        dist.all_gather([columns[:, 0], columns[:, 2]], values[:, me.rank])
        dist.broadcast(columns[:, 1].copy_(values[:, 3] * me.rank), 1, async_op=True).wait()
        assert columns.tolist() == [[0, 3, 1, -1], [4, 7, 5, -1], [8, 11, 9, -1]]
        part = me.blank(6, 2)[:, 0]
        dist.reduce_scatter_tensor(part, values.t().contiguous().t())
        me.check(part / 2, 6 * me.rank)
        expanded = me.values(1, 1).expand(5)
        dist.all_reduce(expanded)
        assert expanded.tolist() == [2] * 5


def test_inputs_and_outputs_may_share_memory(cpu):
    @cpu.ranks()
    def _(me):
        half = 300_000
        for mine in me.rank, me.peer:  # in place as on NCCL, and then in the other rank's place
            whole = me.blank(2, half)
            dist.all_gather_into_tensor(whole, whole[mine].copy_(me.values(half, half * me.rank)))
            me.check(whole)
            dist.reduce_scatter_tensor(whole[mine], whole)
            me.check(whole[mine] / 2, half * me.rank)
        whole = me.values(2 * half, 2 * half * me.rank)
        dist.all_to_all_single(whole, whole)
        me.check(whole[:half], half * me.rank)
        me.check(whole[half:], half * (2 + me.rank))
        last = me.blank(half)
        dist.all_gather([last] * 2, me.values(half, me.rank))
        me.check(last, 1)


def test_coalesced_and_multi_tensor_forms(ranks_without_nccl):
    @ranks_without_nccl()
    def _(me):
        world = dist.group.WORLD
        for counts in [2, 3], [2, 50_000]:
            tensors = [me.values(count) for count in counts]
            for result in world.allreduce_coalesced(tensors).get_future().wait():
                me.check(result / 2)
        gathered = [[me.blank(2), me.blank(3)] for _ in range(2)]
        world.allgather_coalesced(gathered, [me.values(n, me.rank) for n in (2, 3)]).wait()
        for rank, tensors in enumerate(gathered):
            me.check(tensors[0], rank)
            me.check(tensors[1], rank)
        pair = [me.values(2), me.values(2)]
        world.allreduce(pair).wait()
        me.check(pair[1] / 4)
        pair[0].fill_(me.rank + 5)
        world.broadcast(pair).wait()
        assert torch.cat(pair).tolist() == [5] * 4
        lists = [list(me.blank(4, 1)) for _ in range(2)]
        world.allgather(lists, list(me.values(2, 2 * me.rank).view(2, 1))).wait()
        me.check(torch.cat(lists[1]))


@pytest.mark.parametrize("count", [10, 50_000])
def test_a_coalesced_call_takes_aliased_inputs_as_they_were(ranks_without_nccl, count):
    @ranks_without_nccl()
    def _(me):
        world = dist.group.WORLD
        for views in (
            lambda whole: [whole, whole],
            lambda whole: [whole[: 2 * count], whole[count:]],
            lambda whole: [whole[::2], whole, whole.view(3, -1).t()],
            lambda whole: [whole, torch.from_dlpack(whole)],  # another storage
            lambda whole: [whole, whole if me.rank else whole.clone()],
        ):
            world.allreduce_coalesced(views(whole := me.values(3 * count))).wait()
            me.check(whole / 2)
        part = (whole := me.values(2 * count)).chunk(2)[me.rank]
        with dist._coalescing_manager():
            for _ in range(2):
                dist.reduce_scatter_tensor(part, whole)
        me.check(part / 2, me.rank * count)


def test_a_sparse_all_reduce_returns_at_once_and_keeps_its_place(ranks_without_nccl):
    @ranks_without_nccl()
    def _(me):
        if me.rank == 1:
            me.meet()
        sparse = torch.eye(4)[[me.rank] * 2].to_sparse().to(me.device)
        dist.all_reduce(sparse, async_op=True)
        if me.rank == 0:
            me.meet()
        dist.all_reduce(sparse, async_op=True)
        dist.barrier()
        assert sparse.cpu().to_dense().tolist() == [[2, 2, 0, 0]] * 2


def test_sparse_tensors_are_summed(cpu):
    @cpu.ranks(3)
    def _(me):
        def of(rank):
            rows = [[1, 4, 1], [], [4, 0]][rank]
            return torch.sparse_coo_tensor([rows], torch.ones(len(rows), 2) + rank, (5, 2))

        (total,) = dist.all_reduce(mine := of(me.rank), async_op=True).get_future().wait()
        assert total is mine
        assert_same(total.to_dense(), sum(of(rank).to_dense() for rank in range(3)))
        with pytest.raises(stagewire.MismatchError, match=r"shape \[2\].*shape \[3\]"):
            dist.all_reduce(torch.ones(2 + me.rank).to_sparse())

        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(4, 1, sparse=True))
        model(torch.tensor([me.rank, 3])).sum().mul(3).backward()
        assert model.module.weight.grad.to_dense().flatten().tolist() == [1, 1, 1, 3]


def test_a_collective_is_no_write_to_autograd(ranks_without_nccl):
    @ranks_without_nccl()
    def _(me):
        weight = me.values(4).requires_grad_()
        loss = weight.exp()
        dist.broadcast(loss.detach(), 0)
        dist.all_reduce(loss.detach()[::2], ReduceOp.MAX)
        loss.sum().backward()
        assert_same(weight.grad, loss.detach())


# ---- Order ----


@pytest.mark.telling
def test_collectives_on_one_tensor_take_effect_in_order(ranks_without_nccl):
    @ranks_without_nccl()
    def _(me):
        tensor = me.values(2 * SMALL)
        for view in tensor, tensor, tensor.view(2, -1).t(), tensor:
            work = dist.all_reduce(view, async_op=True)
        work.wait()
        me.check(tensor / 16)


def test_the_first_asynchronous_one_does_not_block_and_needs_no_waiter(cpu):
    @cpu.ranks(3)
    def _(me):
        if me.rank == 1:
            me.expect(1, src=0)
        tensor = torch.ones(LARGE)
        dist.all_reduce(tensor, async_op=True)
        if me.rank == 0:
            dist.send(me.values(1), 1)
        eventually(lambda: (tensor == 3).all())


@pytest.mark.gpu
def test_on_a_gpu_the_post_does_not_wait_for_the_stream():
    @on_a_shared_gpu()
    def _(me):
        dist.all_reduce(me.values(SMALL))
        side = torch.cuda.Stream()
        with torch.cuda.stream(side):
            tensor = me.blank(SMALL)
            source = me.values(SMALL)
            me.lag(300)
            work = dist.all_reduce(tensor.copy_(source), async_op=True)
        assert not side.query()
        work.wait()
        me.check(tensor / 2)
        with pytest.raises(RuntimeError, match="cannot be captured"):  # noqa: SIM117
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                dist.all_reduce(tensor.add_(1))


@pytest.mark.gpu
def test_cpu_and_cuda_collectives_each_keep_their_own_order():
    @on_a_shared_gpu()
    def _(me):
        def run(device):
            torch.cuda.set_device(me.device)
            return [reduced(torch.ones(count, device=device)).sum().item() for count in (1, 2, 3)]

        first, second = ("cpu", me.device) if me.rank else (me.device, "cpu")
        with ThreadPoolExecutor() as pool:
            background = pool.submit(run, first)
            time.sleep(0.1)
            assert run(second) == background.result() == [2, 4, 6]
        # The second post on one GPU tensor waits for the first, but not for a CPU collective.
        on_cpu, on_gpu = torch.ones(1), me.values(SMALL)
        for tensor in [on_cpu, on_gpu, on_gpu] if me.rank else [on_gpu, on_gpu, on_cpu]:
            dist.all_reduce(tensor, async_op=me.rank == 1)
        dist.barrier()
        me.check(on_gpu / 4)


def test_no_gloo_is_made_and_no_store_is_needed(cpu):
    @cpu.ranks(init=False)
    def _(me):
        me.init()
        me.meet()
        if me.rank == 0:
            os.remove(me.store_path)
            os.mkdir(me.store_path)  # so that any use of it fails
        me.meet()
        me.check(reduced(me.values(LARGE)) / 2)
        tasks = [f"/proc/self/task/{task}/comm" for task in os.listdir("/proc/self/task")]
        assert not [task for task in tasks if "gloo" in Path(task).read_text()]
        me.meet()
        os._exit(0)


# ---- Disagreements and failures ----


@pytest.mark.telling
def test_ranks_that_disagree_are_both_named(ranks_without_nccl):
    @ranks_without_nccl(3)
    def _(me):
        both = r"rank 1 called all_reduce\(float32\[5\], sum\)"
        with pytest.raises(stagewire.MismatchError, match=both) as caught:
            dist.all_reduce(tensor := me.values(4 + me.rank % 2))
        assert "called all_reduce(float32[4], sum)" in str(caught.value)
        me.check(tensor)
        with pytest.raises(stagewire.MismatchError, match=both):
            dist.barrier()
        me.meet()


def test_a_bad_call_is_refused_and_the_group_goes_on(cpu):
    @cpu.ranks()
    def _(me):
        if me.rank == 0:
            with pytest.raises(RuntimeError, match="must have 2 times 2 elements, not 3"):
                dist.all_gather_into_tensor(me.blank(3), me.values(2))
            with pytest.raises(RuntimeError, match="one dtype and device"):
                dist.all_gather_into_tensor(me.blank(4).double(), me.values(2))
            with pytest.raises(RuntimeError, match="the root is 2"):
                dist.broadcast(me.values(2), 2)
            freed = me.values(2)
            freed.untyped_storage().resize_(0)
            with pytest.raises(RuntimeError, match="Was it freed"):
                dist.all_reduce(freed)
        me.check(reduced(me.values(2)) / 2)


def test_a_wait_that_timed_out_can_be_repeated(ranks_without_nccl):
    @ranks_without_nccl()
    def _(me):
        dist.all_reduce(me.values(1))
        if me.rank == 1:
            me.meet()
        work = dist.all_reduce(tensor := me.values(SMALL), async_op=True)
        if me.rank == 0:
            with pytest.raises(stagewire.TimeoutError, match="Not in the collective: rank 1"):
                work.wait(seconds(0.1))
        later = dist.all_reduce(me.values(1), async_op=True)
        if me.rank == 0:
            me.meet()
        work.wait()
        later.wait()
        me.check(tensor / 2)


@pytest.mark.parametrize("how", ["timeout", "ctrl-c", "dropped"])
def test_the_retry_of_a_reduction_fails_instead_of_meeting_the_wrong_call(cpu, how):
    @cpu.ranks()
    def _(me):
        tensor = me.values(SMALL)
        if me.rank == 0:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            if how == "ctrl-c":
                press_ctrl_c()
            dist.group.WORLD.set_timeout(seconds(20 if how == "ctrl-c" else 0.05))
            with pytest.raises(KeyboardInterrupt if how == "ctrl-c" else stagewire.TimeoutError):
                dist.all_reduce(tensor, async_op=how == "dropped").wait()
            with pytest.raises(RuntimeError, match="rank 0 timed out or was interrupted"):
                dist.all_reduce(tensor)
        me.meet()
        if me.rank == 1:
            with pytest.raises(RuntimeError, match="rank 0 timed out or was interrupted"):
                reduced(reduced(tensor))  # rank 0's first message may complete the first
        dist.send(tensor, me.peer)
        me.expect(SMALL, src=me.peer)


def test_the_receiver_of_a_broadcast_can_retry(cpu):
    @cpu.ranks()
    def _(me):
        if me.rank == 1:
            options = timed(dist.BroadcastOptions(), 0.02)
            for options.asyncOp in False, True:
                with pytest.raises(stagewire.TimeoutError):
                    dist.group.WORLD.broadcast([me.blank(SMALL)], options).wait()
            work = dist.broadcast(tensor := me.blank(SMALL), 0, async_op=True)
        me.meet()
        if me.rank == 0:
            work = dist.broadcast(tensor := me.values(SMALL), 0, async_op=True)
        work.wait()
        me.check(tensor)


def test_a_future_has_the_calls_own_timeout(cpu):
    @cpu.ranks()
    def _(me):
        if me.rank == 0:
            work = dist.group.WORLD.allreduce([me.values(1)], timed(dist.AllreduceOptions(), 0.2))
            with pytest.raises(RuntimeError, match="Not in the collective: rank 1"):
                work.get_future().wait()
            dist.distributed_c10d._abort_process_group()
        me.meet()


def test_a_retried_barrier_keeps_the_sequence_numbers_alike(cpu):
    @cpu.ranks()
    def _(me):
        if me.rank == 0:
            with pytest.raises(stagewire.TimeoutError):
                dist.group.WORLD.monitored_barrier(seconds(0.01))
        me.meet()
        dist.barrier()
        assert dist.group.WORLD._get_backend(me.device)._get_sequence_number_for_group() == 1
