"""Shape-free values, their handles, and wait queues."""

import asyncio
import collections
import dataclasses
import enum
import random
import resource
import select
import struct
import time

import numpy as np
import pytest
import stagewire
import torch
import torch.distributed as dist
from harness import LARGE, MIB, SMALL, eventually
from torch.multiprocessing.reductions import StorageWeakRef

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    first: object
    second: object = None


class Colour(enum.Enum):
    RED = "red"
    NOTHING = object()


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


@stagewire.register_type
class Own:
    def __init__(self, items):
        self.items = items


def described(value):
    """Equal exactly when structure, types, order and bits are."""
    if isinstance(value, torch.Tensor):
        bits = value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
        return value.dtype, value.shape, value.device.type, bits
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, Frozen):
        return Frozen, described(value.first), described(value.second)
    if isinstance(value, Own):
        return Own, described(vars(value))
    if isinstance(value, dict):
        return type(value), [(described(key), described(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | collections.deque):
        return type(value), [described(item) for item in value]
    if isinstance(value, float | complex):
        return type(value), struct.pack("dd", value.real, value.imag)
    return type(value), value


def random_scalar(rng):
    return rng.choice(
        [
            None,
            rng.random() < 0.5,
            rng.choice([0, -1, 2**63 - 1, -(2**63), 2**63, -(2**63) - 1]),
            rng.getrandbits(rng.choice([5, 64, 20_000])),
            rng.choice([rng.uniform(-1e9, 1e9), -0.0, float("inf"), float("nan")]),
            complex(rng.random(), -rng.random()),
            "".join(rng.choices("a\0é字\U0001f600\udc80", k=rng.randrange(12))),
            rng.randbytes(rng.choice([0, 7, 8, 9, 200_000])),
            rng.choice([*Colour, Access(0), Access.READ, Access.READ | Access.WRITE, Access(8)]),
            rng.choice([torch.bfloat16, torch.device("cpu"), torch.device("cuda", 3)]),
            rng.choice([torch.Size([2, 0]), torch.Size(), Point(1, "y"), Frozen(2.5)]),
            rng.choice([np.float32(0.1), np.bool_(1), np.str_(""), np.datetime64("2020-02-29")]),
        ]
    )


def random_tensor(rng, device):
    dtype = rng.choice(
        [torch.uint8, torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.cfloat]
    )
    shape = [rng.choice([0, 1, 3, 5, 40]) for _ in range(rng.randrange(4))]
    noise = bytearray(rng.randbytes((torch.Size(shape).numel() + 1) * dtype.itemsize))
    tensor = torch.frombuffer(noise, dtype=torch.uint8).to(rng.choice(["cpu", device]))
    tensor = tensor.view(dtype)[:-1].view(shape)
    return tensor.transpose(0, -1) if shape and rng.random() < 0.3 else tensor


def random_array(rng):
    dtype = np.dtype(rng.choice(["u1", ">i4", "f2", "c16", "M8[ns]", "S3"]))
    shape = [rng.choice([0, 1, 3, 40]) for _ in range(rng.randrange(4))]
    noise = rng.choice([bytes, bytearray])(rng.randbytes(int(np.prod(shape)) * dtype.itemsize))
    array = np.frombuffer(noise, dtype).reshape(shape)
    return array.T[::-1] if shape and rng.random() < 0.3 else array


def random_object(rng, items):
    first, second = items[:1], items[1:]
    return rng.choice(
        [
            Point(first, second),
            Frozen(first, second),
            Own(items),
            collections.OrderedDict(enumerate(items)),
            collections.defaultdict(list, enumerate(items)),
            collections.deque(items),
            torch.return_types.max((first, second)),
        ]
    )


def random_value(rng, device, depth=4):
    kind = rng.choice(
        ["scalar", "tensor", "array", *["list", "tuple", "dict", "object"] * (depth > 0)]
    )
    if kind == "scalar":
        return random_scalar(rng)
    if kind == "array":
        return random_array(rng)
    if kind == "tensor":
        return random_tensor(rng, device)
    items = [random_value(rng, device, depth - 1) for _ in range(rng.randrange(5))]
    if kind == "object":
        return random_object(rng, items)
    if kind == "dict":
        return {rng.choice([random_scalar(rng), (1, random_scalar(rng))]): item for item in items}
    return items if kind == "list" else tuple(items)


def test_random_values_arrive_as_they_were_sent(link):
    @link.ranks()
    def _(me):
        values = [random_value(random.Random(seed), me.device) for seed in range(150)]
        early = [stagewire.irecv(me.peer) for _ in values[:50]]
        sends = [stagewire.isend(value, me.peer) for value in values]
        received = [handle.wait() for handle in early] + [stagewire.recv() for _ in values[50:]]
        for seed, value in enumerate(values):
            assert described(received[seed]) == described(value), seed
        assert [send.wait() for send in sends] == [None] * len(sends)


def test_values_from_any_source_keep_their_own_tensors_and_leave_plain_messages_alone(link):
    @link.ranks(3)
    def _(me):
        if me.rank > 0:
            dist.send(me.values(SMALL, me.rank), 0, tag=2)
            for turn in range(5):
                stagewire.send(
                    [me.rank, turn, me.values(LARGE, turn), me.values(3, me.rank)], 0, tag=2
                )
            return
        handles = [stagewire.irecv(tag=2) for _ in range(10)]
        turns = collections.defaultdict(list)
        for handle in reversed(handles):
            source, turn, large, small = handle.wait()
            assert handle.source == source
            me.check(large, turn)
            me.check(small, source)
            turns[source].append(turn)
        assert turns == {1: [4, 3, 2, 1, 0], 2: [4, 3, 2, 1, 0]}
        for source in (1, 2):
            me.expect(SMALL, source, src=source, tag=2)


def test_a_posted_receive_takes_a_value_past_the_budget_with_no_call(link):
    @link.ranks(environment=link.budget(2))
    def _(me):
        if me.rank == 0:
            tensor = me.values(LARGE)
            storage = StorageWeakRef(tensor.untyped_storage())
            stagewire.isend({"x": tensor}, 1)
            del tensor
            eventually(storage.expired)
            me.meet()
            return
        with torch.inference_mode():
            handle = stagewire.irecv(0)
        me.meet()
        eventually(handle.is_completed)
        assert handle.wait() is handle.wait()
        me.check(handle.wait()["x"].requires_grad_().detach())


def test_what_cannot_travel_is_refused_at_the_sender_with_its_place(cpu):
    @cpu.ranks(1)
    def _(me):
        loop, wide = [], [0] * 1024
        loop.append(loop)
        deepest = None
        for _ in range(64):
            deepest = [deepest]
        for value, error, message in [
            ({"a": [1, {2, 3}]}, TypeError, r"value\['a'\]\[1\] is of type set"),
            (
                Point(0, Frozen([len])),
                TypeError,
                r"value\['y'\]\['first'\]\[0\] is of type builtin",
            ),
            ([collections.Counter()], TypeError, r"value\[0\] is of type Counter.*register_type"),
            (np.array([None]), TypeError, "Its dtype is object"),
            (np.zeros(1, "i4,O"), TypeError, r"Its dtype is \["),
            (np.ma.zeros(1), TypeError, "of type MaskedArray"),
            (collections.defaultdict(print), TypeError, "default_factory"),
            ({"a": {object(): 1}}, TypeError, r"a key of value\['a'\] is of type object"),
            ({torch.ones(1): 1}, TypeError, "a tensor cannot be a key"),
            ([torch.ones(2).to_sparse()], TypeError, r"value\[0\]: a sparse"),
            (torch.empty(1, device="meta"), TypeError, "only CPU and CUDA"),
            (loop, ValueError, "contains itself"),
            ([deepest], ValueError, "more than 64 deep"),
            ([[wide] * 1024] * 1024, ValueError, "more than 1048576 items"),
            ([bytes(1 << 29), bytes((1 << 29) + 1)], RuntimeError, "1 GiB"),
        ]:
            with pytest.raises(error, match=message):
                stagewire.send(value, 0)
        stagewire.send(deepest, 0)
        assert stagewire.recv(0) == deepest


def test_text_past_the_limit_is_refused_before_it_is_all_encoded(cpu):
    @cpu.ranks(1)
    def _(me):
        with open("/proc/self/statm") as sizes:
            room = int(sizes.read().split()[0]) * resource.getpagesize() + 2048 * MIB
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
        with pytest.raises(RuntimeError, match="1 GiB"):
            stagewire.isend(["é" * (MIB // 2)] * 50_000, 0)


def test_out_fills_existing_tensors_in_any_key_order(link):
    @link.ranks()
    def _(me):
        stagewire.send({"a": me.values(LARGE), "n": 3, "b": [me.values(6, 1).view(2, 3)]}, me.peer)
        dense, strided = me.blank(LARGE).requires_grad_(), me.blank(3, 2).t()
        value = stagewire.recv(me.peer, out={"b": [strided], "a": dense})
        assert value["a"] is dense
        assert value["b"][0] is strided
        assert value["n"] == 3
        me.check(dense.detach())
        me.check(strided, 1)


def test_out_reaches_into_objects_and_lets_none_through(device):
    @device.ranks()
    def _(me):
        sent = Frozen({Colour.RED: me.values(LARGE), Colour.NOTHING: me.values(3, 1)}, np.arange(3))
        for value in (sent, None, None, [None]):
            stagewire.isend(value, me.peer)
        large, small = me.blank(LARGE), me.blank(3)
        out = Frozen({Colour.NOTHING: small, Colour.RED: large})
        with pytest.raises(TypeError, match="out holds a numpy array"):
            stagewire.recv(me.peer, out=[large, np.zeros(3)])
        value = stagewire.recv(me.peer, out=out)
        assert described(value) == described(sent)
        assert value.first[Colour.RED] is large
        assert stagewire.recv(me.peer, out=out) is stagewire.recv(me.peer, out=small) is None
        with pytest.raises(stagewire.MismatchError, match=r"out\[0\] is a tensor, but value"):
            stagewire.recv(me.peer, out=[small])
        me.check(large)
        me.check(small, 1)


def test_an_out_that_does_not_fit_is_named_and_left_untouched(link):
    @link.ranks(environment=link.budget(2))
    def _(me):
        good = me.blank(LARGE)
        for out, message in [
            (
                [good, {"k": me.blank(5)}],
                r"value\[1\]\['k'\] is .*float32\[4\], but out.* is .*\[5\]",
            ),
            ([good, {"k": me.blank(4, dtype=torch.int32)}], r"but out\[1\]\['k'\] is .*int32\[4\]"),
            ([good, {"j": me.blank(4)}], r"value\[1\]\['k'\] is a tensor, but out"),
            (
                [good, {"k": me.blank(4)}, me.blank(1)],
                r"out\[2\] is a tensor, but value\[2\] is not",
            ),
        ]:
            handle = stagewire.irecv(me.peer, out=out)
            stagewire.send([me.values(LARGE), {"k": me.values(4)}], me.peer)
            with pytest.raises(dist.DistBackendError, match=message):
                handle.wait()
            assert (good == -1).all()
        stagewire.send("still in step", me.peer)
        assert stagewire.recv(me.peer) == "still in step"


def test_ranks_are_global_and_groups_are_checked(cpu):
    @cpu.ranks(3, init=False)
    def _(me):
        with pytest.raises(ValueError, match="init_process_group first"):
            stagewire.send(1, 0)
        me.init("gloo")
        with pytest.raises(ValueError, match="backend is 'gloo'"):
            stagewire.recv()
        group = dist.new_group([1, 2], backend="stagewire")
        with pytest.raises(ValueError, match="dst is 0" if me.rank else "not in that group"):
            stagewire.send(1, 0, group)
        if me.rank > 0:
            stagewire.send(me.rank, 3 - me.rank, group)
            handle = stagewire.irecv(group=group)
            assert handle.wait() == handle.source == 3 - me.rank


def test_a_timeout_leaves_the_receive_posted_and_a_death_fails_it(link):
    @link.ranks(killed=[0], environment=link.budget(2))
    def _(me):
        if me.rank == 0:
            me.meet()
            stagewire.send("first", 1)
            stagewire.isend([me.values(LARGE)], 1)
            me.die()
        handle = stagewire.irecv(0)
        with pytest.raises(RuntimeError, match="waiting to receive a value from rank 0 with tag 0"):
            handle.wait(0.05)
        me.meet()
        assert handle.wait() == "first"
        for tag in (1, 0):
            with pytest.raises(RuntimeError, match="rank 0 died"):
                stagewire.recv(0, tag=tag)


def test_handles_are_awaitable_and_survive_a_cancelled_await(link):
    async def receive(me):
        late = stagewire.irecv(0, tag=1)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(late, 0.05)
        await stagewire.isend("go", 0)
        text, tensor = await asyncio.gather(late, stagewire.irecv(0, tag=2))
        assert text == "late" == await late
        me.check(tensor)
        with pytest.raises(RuntimeError, match="rank 0 closed"):
            await stagewire.irecv(0)

    @link.ranks()
    def _(me):
        if me.rank == 1:
            asyncio.run(receive(me))
            return
        assert stagewire.recv(1) == "go"
        stagewire.send(me.values(LARGE), 1, tag=2)
        stagewire.send("late", 1, tag=1)


def test_a_wait_queue_takes_our_handles_and_torchs(link):
    @link.ranks()
    def _(me):
        if me.rank == 0:
            for send in (
                lambda: dist.send(me.values(LARGE), 1),
                lambda: stagewire.send({"n": 1}, 1),
            ):
                me.meet()
                send()
            me.expect(SMALL, src=1)
            stagewire.send("b", 1, tag=2)
            stagewire.send("a", 1, tag=1)
            return
        queue, strided = stagewire.WaitQueue(), me.blank(2 * LARGE)[::2]
        ours, torchs = stagewire.irecv(0), dist.irecv(strided, 0)
        queue.add(ours)
        queue.add(torchs)
        with pytest.raises(RuntimeError, match="timed out"):
            queue.wait_any(0.01)
        for handle in (torchs, ours):
            assert not select.select([queue], [], [], 0)[0]
            me.meet()
            assert select.select([queue], [], [], 30)[0]
            assert queue.wait_any() is handle
        me.check(strided)
        assert ours.wait() == {"n": 1}
        for handle in (
            stagewire.irecv(0, tag=1),
            dist.isend(me.values(SMALL), 0),
            stagewire.irecv(0, tag=2),
        ):
            queue.add(handle)
        assert queue.wait_all() == ["a", None, "b"]
        assert len(queue) == 0


def test_a_wait_queue_names_misuse_and_loses_nothing_to_a_failure(cpu):
    @cpu.ranks(1)
    def _(me):
        queue = stagewire.WaitQueue()
        with pytest.raises(RuntimeError, match="queue is empty"):
            queue.wait_any()
        for wrong in (None, dist.all_reduce(torch.ones(1), async_op=True)):
            with pytest.raises(TypeError, match="a wait queue takes"):
                queue.add(wrong)
        good, bad = stagewire.irecv(0), stagewire.irecv(0, out=torch.ones(1))
        queue.add(good)
        queue.add(bad)
        with pytest.raises(RuntimeError, match="already in a wait queue"):
            queue.add(good)
        stagewire.send("kept", 0)
        time.sleep(0.05)
        stagewire.send("no tensor", 0)
        with pytest.raises(RuntimeError, match="out is a tensor") as error:
            queue.wait_all()
        assert error.value.handle is bad
        assert queue.wait_all() == ["kept"]
