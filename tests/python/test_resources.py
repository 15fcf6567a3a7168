"""The contract: idle cost and access."""

import contextlib
import ctypes
import os
import re
import resource
import socket
import time
from pathlib import Path

import pytest
import stagewire
import torch
import torch.distributed as dist
from harness import LARGE, MIB, SMALL, eventually, run
from stagewire import _shim


def cpu_time(pid):
    clock = ctypes.c_int()
    assert ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)) == 0
    return time.clock_gettime(clock.value)


def own_sockets(table):
    """The rows of /proc/net/<table> that belong to this process."""
    targets = set()
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            targets.add(os.readlink(f"/proc/self/fd/{fd}"))
    path, inode = Path("/proc/net") / table, 6 if table == "unix" else 9
    rows = [line.split() for line in path.read_text().splitlines()[1:]] if path.exists() else []
    return [row for row in rows if f"socket:[{row[inode]}]" in targets]


def test_a_blocked_rank_uses_under_two_percent_of_a_core(device):
    @device.ranks(4, environment=device.budget(2))
    def _(me):
        tensor = me.values(LARGE)
        for peer in range(1, 4):  # so that the set-up is not counted
            if me.rank in (0, peer):
                dist.send(tensor[:1], peer - me.rank)
                me.expect(1, src=peer - me.rank)
        dist.barrier()
        if me.rank == 3:
            dist.send(tensor, 0)
        elif me.rank > 0:
            dist.recv(tensor[:1], 0 if me.rank == 1 else None)
        else:  # measured from here, so that the copies that end the waits are not counted
            start, before = time.monotonic(), [cpu_time(me.pid_of(peer)) for peer in range(1, 4)]
            time.sleep(5)
            used = [cpu_time(me.pid_of(peer)) - before[peer - 1] for peer in range(1, 4)]
            shares = [each / (time.monotonic() - start) for each in used]
            print("they used", *(f"{share:.2%}" for share in shares), "of a core", flush=True)
            assert max(shares) < 0.02
            dist.send(tensor[:1], 1)
            dist.send(tensor[:1], 2)
            dist.recv(tensor, 3)


def test_an_idle_link_holds_at_most_eight_mebibytes(cpu_link):
    def memory():
        """Shared memory at its full size, and what is resident of the rest."""
        smaps = Path("/proc/self/smaps").read_text()
        shared = sum(map(int, re.findall(r"memfd:stagewire.*\nSize: +(\d+)", smaps)))
        return shared << 10, sum(map(int, re.findall(r"\nAnonymous: +(\d+)", smaps))) << 10

    @cpu_link.ranks()
    def _(me):
        tensor = me.values(16 * MIB)
        _, private_before = memory()
        for count in (SMALL, 16 * MIB, 4 * MIB, 4 * MIB, 4 * MIB):
            dist.send(tensor[:count], me.peer)  # both send first, so these are buffered
            dist.recv(tensor[:count], me.peer)
        dist.barrier()
        eventually(lambda: sum(memory()) - private_before <= 8 * MIB, limit=5)  # buffers expire
        shared, private = memory()
        print(f"the link holds {(shared + private - private_before) / MIB:.2f} MiB", flush=True)
        assert shared > 0
        assert shared + private - private_before <= 8 * MIB


def test_eight_ranks_share_one_core(cpu_link):
    @cpu_link.ranks(8, init=False)
    def _(me):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        me.init()
        for turn in range(100):
            count = LARGE if turn % 25 == 0 else SMALL
            dist.send(me.values(count, turn), (me.rank + 1) % 8)
            me.expect(count, turn, src=(me.rank - 1) % 8)
            dist.barrier()


def test_nothing_listens_beyond_loopback(device):
    @device.ranks()
    def _(me):
        del os.environ["GLOO_SOCKET_IFNAME"]
        if not device.cuda:  # NCCL listens where its own setting says
            del os.environ["NCCL_SOCKET_IFNAME"]
        alone = [dist.new_group([rank]) for rank in range(2)][me.rank]  # NCCL serves this one
        for group in (None, alone):
            dist.all_reduce(me.values(4), group=group)
        listening = [
            row[1] for table in ("tcp", "tcp6") for row in own_sockets(table) if row[3] == "0A"
        ]
        loopback = {"0100007F", "00000000000000000000000001000000"}
        assert not listening or device.cuda  # only NCCL does
        assert {address.partition(":")[0] for address in listening} <= loopback


def test_connections_that_lack_the_key_are_turned_away(cpu):
    @cpu.ranks()
    def _(me):
        (name,) = {row[-1] for row in own_sockets("unix") if row[-1].startswith("@stagewire-")}
        me.meet()
        visitors = [socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) for _ in range(200)]
        for visitor in visitors:
            visitor.settimeout(10)
            visitor.connect("\0" + name[1:])
        for visitor, greeting in zip(
            visitors[-3:], [b"?", bytes(40), os.urandom(4000)], strict=True
        ):
            socket.send_fds(visitor, [greeting], [0, 1, 2])
            assert visitor.recv(1) == b""
        assert visitors[0].recv(1) == b""  # silent ones do not pile up
        dist.send(me.values(LARGE), me.peer)
        me.expect(LARGE, src=me.peer)


def test_the_library_exports_only_its_own_names_and_needs_only_libc():
    exported = run("nm", "-D", "--defined-only", "-j", _shim._LIBRARY).stdout.split()
    assert "sw_isend" in exported
    assert all(name.startswith("sw_") for name in exported)
    needed = re.findall(r"NEEDED.*\[(.*)\]", run("readelf", "-d", _shim._LIBRARY).stdout)
    assert all(re.match(r"(libc|libdl|libpthread)\.so|ld-linux", name) for name in needed)
    # Without these it cannot change the process's ptrace policy, or end the process.
    imported = {name.partition("@")[0] for name in run("nm", "-Duj", _shim._LIBRARY).stdout.split()}
    assert not imported & {"prctl", "ptrace", "abort", "exit", "_exit", "__assert_fail"}


@pytest.mark.parametrize(("setting", "path"), [("1", "single copy"), ("0", "ring")])
def test_the_copy_path_can_be_forced(cpu, setting, path):
    if path == "single copy" and os.geteuid() != 0 and yama_forbids_siblings():
        pytest.skip("Yama forbids the single copy here")

    @cpu.ranks(environment={"STAGEWIRE_SINGLE_COPY": setting})
    def _(me):
        for count in (SMALL, LARGE):
            dist.send(me.values(count), me.peer)
            me.expect(count, src=me.peer)
        backend = dist.group.WORLD._get_backend(torch.device("cpu"))
        assert backend.bytes_received(me.peer) == {"inline": 4 * SMALL, path: 4 * LARGE}


def yama_forbids_siblings():
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    return scope.exists() and int(scope.read_text()) > 0


def test_nobody_can_shrink_the_memory_that_ranks_share(device):
    @device.ranks()
    def _(me):
        dist.send(me.values(LARGE), me.peer)
        me.expect(LARGE, src=me.peer)
        refused = set()
        for folder in ("fd", "map_files"):  # the second takes privileges
            for path in Path(f"/proc/{me.pid_of(me.peer)}/{folder}").iterdir():
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    if kind := re.match(r"/memfd:stagewire-(\w+)", os.readlink(path)):
                        with path.open("r+b") as memory, pytest.raises(PermissionError):
                            memory.truncate(0)
                        refused.add(kind[1])
        assert refused >= ({"doorbell", "arena"} if device.cuda else {"doorbell"})
        dist.send(me.values(LARGE), me.peer)
        me.expect(LARGE, src=me.peer)
        me.meet()


@pytest.mark.parametrize("how", ["wait", "poll", "future", "value"])
def test_a_receive_says_when_descriptors_have_run_out_and_can_be_repeated(cpu_link, how):
    @cpu_link.ranks()
    def _(me):
        if me.rank == 0:
            me.meet()
            stagewire.send(me.values(SMALL), 1) if how == "value" else dist.send(
                me.values(SMALL), 1
            )
            me.meet()
            return

        def post():  # from any source, so that no link is opened yet
            return stagewire.irecv(out=tensor) if how == "value" else dist.irecv(tensor)

        tensor, normal = me.blank(SMALL), resource.getrlimit(resource.RLIMIT_NOFILE)
        handle = post()
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, normal[1]))
        me.meet()
        if how == "poll":
            eventually(handle.is_completed)
        waited = handle.get_future() if how == "future" else handle
        with pytest.raises(RuntimeError, match="Too many open files"):
            waited.wait()
        resource.setrlimit(resource.RLIMIT_NOFILE, normal)
        post().wait()
        me.check(tensor)
        me.meet()
