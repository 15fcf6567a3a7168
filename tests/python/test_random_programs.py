"""Random c10d programs give the same results on Stagewire as on Gloo.

All ranks draw the same steps and run them in one order, so no program can deadlock. Each rank draws
its own data, its kinds of storage, and when to wait. STAGEWIRE_TEST_SEEDS is how many there are.
"""

import contextlib
import mmap
import os
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from harness import Link
from torch.distributed import ReduceOp

SEEDS = int(os.environ.get("STAGEWIRE_TEST_SEEDS", "12"))
STEPS = 60
CPU = torch.device("cpu")
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int8]
COUNTS = [1, 2, 7, 7, 300, 300, 9_000, 70_000]  # up to past the size that is sent inline
LINKS = [{}, {"STAGEWIRE_SINGLE_COPY": "0"}, {"STAGEWIRE_LINK": "tcp"}]

# ---- Storages. Each function gives a tensor of the same values. ----


def in_buffer(buffer, values):
    return torch.frombuffer(buffer, dtype=values.dtype).copy_(values)


def ordinary(values):
    return values.clone()


def shared(values):
    return values.clone().share_memory_()


def from_numpy(values):
    return torch.from_numpy(values.view(torch.uint8).numpy().copy()).view(values.dtype)


def from_bytearray(values):
    return in_buffer(bytearray(values.nbytes), values)


def from_mmap(values):
    return in_buffer(mmap.mmap(-1, values.nbytes), values)


def from_file(values):
    with tempfile.NamedTemporaryFile() as file:
        mapped = torch.from_file(file.name, shared=True, size=len(values), dtype=values.dtype)
    return mapped.copy_(values)


def at_an_offset(values):
    return torch.cat([values[:1], values, values[:1]])[1:-1]


def strided(values):
    return torch.stack([values, values], 1)[:, 1]


def copy_on_write(values):
    return values._lazy_clone()  # `values` itself must stay as it is


def for_inference(values):
    with torch.inference_mode():
        return values.clone()


def expanded(values):
    """Only for an input whose values are all equal."""
    return values[:1].clone().expand(len(values))


STORAGES = [
    *[ordinary] * 3,
    shared,
    from_numpy,
    from_bytearray,
    from_mmap,
    from_file,
    at_an_offset,
    strided,
    copy_on_write,
    for_inference,
]


# ---- Programs ----


class Program:
    """One thread's steps on one rank. Gloo gets ordinary tensors, since it cannot take them all."""

    def __init__(self, name, backend):
        self.rank, size = dist.get_rank(), dist.get_world_size()
        self.on_gloo = backend == "gloo"
        self.shared, self.own = random.Random(name), random.Random(f"{name} on {self.rank}")
        self.data = torch.Generator().manual_seed(self.own.getrandbits(32))
        subset = sorted(self.shared.sample(range(size), self.shared.randint(2, size)))
        self.groups = [(ranks, dist.new_group(ranks)) for ranks in (list(range(size)), subset)]
        self.pending, self.results = [], []

    def run(self, straggler):
        waits = random.Random(self.own.random())  # apart, since the backends' handles differ
        for index in range(STEPS):
            # The others can finish the last step, and exit, before the straggler has entered it.
            is_last = index == STEPS - 1
            time.sleep(0.6 * (is_last and self.rank == straggler))
            step = self.shared.choice(ONE_WAY if is_last else ALL_STEPS)
            ranks, group = self.groups[0 if is_last else self.shared.randrange(2)]
            self.draw = random.Random(self.shared.random())  # the members' choices in this step
            self.dtype, self.count = self.draw.choice(DTYPES), self.draw.choice(COUNTS)
            self.step = f"step {index}, {step.__name__} of {self.dtype}[{self.count}] on {ranks}"
            try:
                if self.rank in ranks:
                    step(self, ranks, group)
                while self.pending and (is_last or waits.random() < 0.4):
                    self.pending.pop(waits.randrange(len(self.pending))).wait()
            except RuntimeError as error:
                raise AssertionError(self.step) from error
        return self.results

    def tensor(self, count=None, *, is_input=False, is_checked=True):
        """Its values are so small that every dtype holds every result exactly."""
        storage = self.own.choice(STORAGES + [expanded] * is_input)
        values = torch.randint(-2, 3, [count or self.count], generator=self.data).to(self.dtype)
        if storage is expanded:
            values.fill_(values[0])
        tensor = ordinary(values) if self.on_gloo else storage(values)
        if is_checked:
            self.results += [(f"{self.step}, {storage.__name__}", t) for t in (tensor, values)]
        return tensor

    def input(self, count=None):
        return self.tensor(count, is_input=True)

    def operation(self):
        choices = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
        choices += [ReduceOp.AVG] * (self.dtype in DTYPES[:2])
        return self.draw.choice(choices + [ReduceOp.BXOR] * (not self.dtype.is_floating_point))

    def call(self, collective, *arguments, **options):
        if work := collective(*arguments, async_op=self.own.random() < 0.5, **options):
            self.pending.append(work)

    def exchanges(self, ranks):
        """This rank's part of some messages, as (function, tensor, peer). Sends share memory."""
        pairs = [self.draw.sample(ranks, 2) for _ in range(self.draw.randint(1, 4))]
        sent = self.input()
        return [
            (dist.isend, sent, to) if self.rank == source else (dist.irecv, self.tensor(), source)
            for source, to in pairs
            if self.rank in (source, to)
        ]

    # ---- Transfers ----

    def send(self, ranks, group):
        (source, to), tag = self.draw.sample(ranks, 2), self.draw.randrange(3)
        blocks = self.own.random() < 0.5
        if self.rank == source:
            work = (dist.send if blocks else dist.isend)(self.input(), to, group, tag)
        elif self.rank == to:
            work = (dist.recv if blocks else dist.irecv)(self.tensor(), source, group, tag)
        if self.rank in (source, to) and not blocks:
            self.pending.append(work)

    def send_to_any_source(self, ranks, group):
        source, to = self.draw.sample(ranks, 2)
        if self.rank == source:
            dist.send(self.input(), to, group, 9)
        elif self.rank == to:
            assert dist.recv(self.tensor(), None, group, 9) == source
        dist.barrier(group)  # any member's exit would fail that receive

    def batch(self, ranks, group):
        if operations := [dist.P2POp(*each, group) for each in self.exchanges(ranks)]:
            self.pending += dist.batch_isend_irecv(operations)

    @contextlib.contextmanager
    def batching(self, group):
        """Gloo has no batches, so there each transfer is waited for by itself."""
        works = []
        with dist._coalescing_manager(group, None if self.on_gloo else CPU, True) as manager:
            yield works
        self.pending += works if self.on_gloo else [manager]

    def nested_batches(self, ranks, group):
        """Opens a batch, or a coalesced collective, on the other group inside this one."""
        other_ranks, other = self.groups[group is self.groups[0][1]]
        inner_ranks = [rank for rank in ranks if rank in other_ranks]
        steps = [self.batch, self.managed_batch] + [self.managed] * (inner_ranks == other_ranks)
        exchanges = self.exchanges(ranks)
        with self.batching(group) as works:
            works += [post(tensor, peer, group) for post, tensor, peer in exchanges[:1]]
            if self.rank in inner_ranks:
                self.draw.choice(steps)(inner_ranks, other)
            works += [post(tensor, peer, group) for post, tensor, peer in exchanges[1:]]

    def managed_batch(self, ranks, group):
        with self.batching(group) as works:
            works += [post(tensor, peer, group) for post, tensor, peer in self.exchanges(ranks)]

    # ---- Collectives ----

    def barrier(self, ranks, group):
        self.call(dist.barrier, group)

    def broadcast(self, ranks, group):
        self.call(dist.broadcast, self.tensor(), self.draw.choice(ranks), group)

    def gather(self, ranks, group):
        root = self.draw.choice(ranks)
        outputs = [self.tensor() for _ in ranks] if self.rank == root else None
        self.call(dist.gather, self.input(), outputs, root, group)

    def scatter(self, ranks, group):
        root = self.draw.choice(ranks)
        inputs = [self.input() for _ in ranks] if self.rank == root else None
        self.call(dist.scatter, self.tensor(), inputs, root, group)

    def reduce(self, ranks, group):
        root = self.draw.choice(ranks)  # Gloo leaves partial results on the other ranks
        tensor = self.tensor(is_checked=self.rank == root)
        self.call(dist.reduce, tensor, root, self.operation(), group)

    def all_reduce(self, ranks, group):
        self.call(dist.all_reduce, self.tensor(), self.operation(), group)

    def sparse_all_reduce(self, ranks, group):
        values = torch.randint(-1, 2, [min(self.count, 300), 2], generator=self.data)
        tensor = values.float().to_sparse(self.draw.randint(1, 2))
        self.results.append((self.step, tensor))
        self.call(dist.all_reduce, tensor, group=group)

    def all_gather(self, ranks, group):
        self.call(dist.all_gather, [self.tensor() for _ in ranks], self.input(), group)

    def all_gather_into_tensor(self, ranks, group):
        whole = self.tensor(len(ranks) * self.count)
        own = whole.chunk(len(ranks))[ranks.index(self.rank)]
        given = own if self.own.random() < 0.5 else self.input()
        self.call(dist.all_gather_into_tensor, whole, given, group)

    def reduce_scatter(self, ranks, group):
        whole = self.input(len(ranks) * self.count)
        self.call(dist.reduce_scatter_tensor, self.tensor(), whole, self.operation(), group)

    def all_to_all(self, ranks, group):
        counts = [[self.count + self.draw.randrange(2) for _ in ranks] for _ in ranks]
        going = counts[ranks.index(self.rank)]
        coming = [row[ranks.index(self.rank)] for row in counts]
        splits = [each if len(set(each)) > 1 else None for each in (coming, going)]
        output, given = self.tensor(sum(coming)), self.input(sum(going))
        self.call(dist.all_to_all_single, output, given, *splits, group)

    def managed(self, ranks, group):
        """A coalesced all-reduce of tensors that may be the same, or overlap."""
        whole, operation = self.tensor(3 * self.count), self.operation()
        views = [whole, whole[: 2 * self.count], whole[self.count :], self.tensor()]
        with dist._coalescing_manager(group, async_ops=True) as manager:
            for view in self.draw.choices(views, k=3):
                dist.all_reduce(view, operation, group)
        self.pending.append(manager)

    def collectives_on_one_tensor(self, ranks, group):
        tensor = self.tensor(2 * self.count)
        for view in self.draw.choices([tensor, tensor[self.count :], tensor[1:]], k=2):
            self.pending.append(dist.all_reduce(view, group=group, async_op=True))
            if self.on_gloo:  # which would run them side by side
                self.pending[-1].wait()


ONE_WAY = [Program.broadcast, Program.gather, Program.scatter]
ALL_STEPS = [
    *ONE_WAY,
    *[Program.send] * 3,
    Program.send_to_any_source,
    Program.batch,
    Program.managed_batch,
    Program.nested_batches,
    Program.barrier,
    Program.reduce,
    Program.all_reduce,
    Program.sparse_all_reduce,
    Program.all_gather,
    Program.all_gather_into_tensor,
    Program.reduce_scatter,
    Program.all_to_all,
    Program.managed,
    Program.collectives_on_one_tensor,
]


def results_on(backend, me, seed, straggler=None):
    me.store_path += "-again"
    me.init(backend)
    programs = [Program(f"{seed}, thread {thread}", backend) for thread in range(1 + seed % 2)]
    me.meet()
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(program.run, straggler) for program in programs]
        return [result for run in runs for result in run.result()]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_program_gives_gloos_results(seed):
    size = random.Random(seed).choice([2, 3, 4, 4])

    @Link(environment=LINKS[seed % len(LINKS)]).ranks(size, init=False)
    def _(me):
        expected = results_on("gloo", me, seed)
        me.meet()
        dist.destroy_process_group()
        actual = results_on("stagewire", me, seed, straggler=seed % (size + 1))
        for (what, ours), (_, gloos) in zip(actual, expected, strict=True):
            assert torch.equal(ours.to_dense(), gloos.to_dense()), what
        os._exit(0)  # with the groups open, and while other ranks may still be in their last steps
