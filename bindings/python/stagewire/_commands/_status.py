"""`stagewire status`: shows running ranks from outside. It does not need torch.

The snapshot that a rank sends is described in backend/hang/status.h.
"""

import contextlib
import dataclasses
import json
import os
import re
import socket
import struct
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from stagewire._commands._graphs import connected
from stagewire._commands._words import count_text, duration_text, size_text, table_lines
from stagewire._errors import CommandError
from stagewire._header import COUNTER_NAMES, Counts

REPLY_TIMEOUT = 2.0  # seconds, for all ranks together
REFRESH = 1.0
_LISTENER = re.compile(rb"(?m) 00010000 0005 01 +(\d+) @stagewire-([0-9a-f]{16})$")
_CREDENTIALS = struct.Struct("iII")
_LARGEST_SNAPSHOT = 1 << 28
_CLEAR_SCREEN = "\x1b[H\x1b[2J"
_NOBODY = "no Stagewire rank of this user is running in this network namespace"
_UNANSWERED = {
    "stopped": "stopped by a signal or a debugger",
    "silent": f"silent for {REPLY_TIMEOUT:g} s",
    "unreadable": "gave an answer that this release cannot read",
}


@dataclass(frozen=True)
class Wait:
    what: str
    seconds: float


@dataclass(frozen=True)
class Link(Counts):
    group: str
    peer: int
    peer_process: str
    path: str
    departure: str | None
    bytes_received_by_path: dict[str, int]


@dataclass(frozen=True)
class Group:
    id: str | None  # None while it is being made
    name: str
    size: int


@dataclass
class Rank:
    process: str
    pid: int
    state: str  # waiting, joining, busy, or one of _UNANSWERED
    rank: int | None = None
    version: str | None = None
    busy_seconds: float | None = None
    waits: list[Wait] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)


# ---- Reading a snapshot ----


def _records(snapshot: bytes) -> Iterator[dict[str, str]]:
    record: dict[str, str] = {}
    for entry in snapshot.decode(errors="replace").split("\0")[:-1]:
        key, _, value = entry.partition("=")
        if record and key in ("wait", "group", "link"):
            yield record
            record = {}
        record[key] = value
    yield record


def _link(record: dict[str, str], group: Group) -> Link:
    return Link(
        group=group.name,
        peer=int(record["link"]),
        peer_process=record["peer_process"],
        path=record["path"],
        departure=record["departure"] or None,
        bytes_received_by_path={
            key.removeprefix("by "): int(value)
            for key, value in record.items()
            if key.startswith("by ")
        },
        **{name: int(record[name]) for name in COUNTER_NAMES},
    )


def _parse(process: str, pid: int, snapshot: bytes) -> Rank:
    head, *records = _records(snapshot)
    rank = Rank(process, pid, "busy", version=head["version"])
    for record in records:
        if "wait" in record:
            rank.waits.append(Wait(record["wait"], int(record["waited_ns"]) / 1e9))
        elif "group" in record:
            shared_id = None if int(record["joining"]) else record["group"]
            rank.groups.append(Group(shared_id, record["name"], int(record["size"])))
            if rank.rank is None:
                rank.rank = int(record["rank"])
        else:
            rank.links.append(_link(record, rank.groups[-1]))
    if rank.waits:
        rank.state = "waiting"
    elif any(group.id is None for group in rank.groups):
        rank.state = "joining"
    else:
        rank.busy_seconds = max(int(head["absent_ns"]), 0) / 1e9
    return rank


# ---- Asking ----


def _open_files(pid: int) -> set[str]:
    targets = set()
    with contextlib.suppress(OSError):  # it has exited, or is another user's
        for entry in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                targets.add(os.readlink(entry))
    return targets


def _listening_processes(pids: list[int]) -> set[str]:
    try:
        listeners = _LISTENER.findall(Path("/proc/net/unix").read_bytes())
    except OSError as error:
        raise CommandError(f"cannot read /proc/net/unix: {error.strerror}") from None
    held = set().union(*map(_open_files, pids))  # so that no other rank is disturbed
    return {
        process.decode()
        for inode, process in listeners
        if not pids or f"socket:[{int(inode)}]" in held
    }


def _is_stopped(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] in b"Tt"
    except OSError:
        return False


def _request_snapshot(process: str, pids: list[int]) -> tuple[socket.socket, int] | None:
    """The connection and the rank's PID; None if it is gone, another user's, or not in `pids`."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
    with contextlib.suppress(OSError):
        connection.connect(f"\0stagewire-{process}")
        credentials = connection.getsockopt(
            socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
        )
        pid, user, _ = _CREDENTIALS.unpack(credentials)
        if user == os.geteuid() and (not pids or pid in pids):
            connection.send(b"status")
            return connection, pid
    connection.close()
    return None


def _read_snapshot(
    process: str, pid: int, connection: socket.socket, deadline: float
) -> Rank | None:
    """None if the rank has just closed its last group, or exited."""
    stopped = _is_stopped(pid)
    connection.settimeout(0 if stopped else max(deadline - time.monotonic(), 0))
    try:
        _, descriptors, _, _ = socket.recv_fds(connection, 1, 1)
    except (TimeoutError, BlockingIOError):
        return Rank(process, pid, "stopped" if stopped or _is_stopped(pid) else "silent")
    except ConnectionError:
        return None
    if not descriptors:
        return Rank(process, pid, "unreadable") if process in _listening_processes([pid]) else None
    try:
        size = min(os.fstat(descriptors[0]).st_size, _LARGEST_SNAPSHOT)
        return _parse(process, pid, os.pread(descriptors[0], size, 0))
    except (LookupError, OSError, ValueError):
        return Rank(process, pid, "unreadable")
    finally:
        os.close(descriptors[0])


class Survey(contextlib.AbstractContextManager["Survey"]):
    """Keeps an unanswered request open, since new ones would fill a stopped rank's backlog."""

    def __init__(self, pids: list[int]) -> None:
        self._pids = pids
        self._requests: dict[str, tuple[socket.socket, int]] = {}

    def __exit__(self, *_: object) -> None:
        for connection, _pid in self._requests.values():
            connection.close()

    def take(self) -> list[Rank]:
        for process in _listening_processes(self._pids) - self._requests.keys():
            if request := _request_snapshot(process, self._pids):
                self._requests[process] = request
        deadline, ranks = time.monotonic() + REPLY_TIMEOUT, []
        for process, (connection, pid) in list(self._requests.items()):
            if rank := _read_snapshot(process, pid, connection, deadline):
                ranks.append(rank)
            if not rank or rank.state not in ("stopped", "silent"):
                self._requests.pop(process)[0].close()
        return ranks


def _sort_into_jobs(ranks: list[Rank]) -> list[list[Rank]]:
    """Ranks are one job if groups or links join them. Links also name those that do not answer."""
    known = {link.peer_process: link.peer for rank in ranks for link in rank.links}
    for rank in ranks:
        if rank.rank is None:
            rank.rank = known.get(rank.process)

    def ties(rank: Rank) -> list[str]:
        groups = [group.id for group in rank.groups if group.id]
        return [rank.process, *groups, *(link.peer_process for link in rank.links)]

    ranks = sorted(ranks, key=lambda rank: (rank.rank is None, rank.rank, rank.pid))
    jobs = connected((rank, ties(rank)) for rank in ranks)
    return sorted(jobs, key=lambda job: min(rank.pid for rank in job))


# ---- Printing ----


def _states(rank: Rank) -> list[str]:
    if rank.state in _UNANSWERED:
        return [_UNANSWERED[rank.state]]
    if rank.busy_seconds is not None:
        return [f"busy outside Stagewire for {duration_text(rank.busy_seconds * 1e9)}"]
    return [
        *(f"waiting {duration_text(wait.seconds * 1e9)}: {wait.what}" for wait in rank.waits),
        *(
            f'making group "{group.name}", of {count_text(group.size, "rank")}'
            for group in rank.groups
            if group.id is None
        ),
    ]


def _link_row(rank: Rank, link: Link) -> list[object]:
    def traffic(messages: int, size: int) -> str:
        return f"{messages:,} ({size_text(size)})" if messages else "0"

    cuda_paths = [path for path in link.bytes_received_by_path if path.startswith(("CUDA", "NCCL"))]
    return [
        rank.rank,
        link.peer,
        link.group or "-",
        traffic(link.messages_sent, link.bytes_sent),
        traffic(link.messages_received, link.bytes_received),
        link.pending_sends,
        link.pending_receives,
        traffic(link.unreceived_messages, link.unreceived_bytes),
        link.departure or "; ".join([link.path, *cuda_paths]),
    ]


def _job_lines(job: list[Rank], number: int) -> Iterator[str]:
    size = max((group.size for rank in job for group in rank.groups), default=0)
    rest = f", of at least {size:,}" if size > len(job) else ""
    yield f"Job {number}: {count_text(len(job), 'rank')}{rest}"
    states = [
        ["?" if rank.rank is None else rank.rank, rank.pid, state]
        for rank in job
        for state in _states(rank)
    ]
    yield from table_lines([["rank", "pid", "state"], *states], ">><")
    if links := [_link_row(rank, link) for rank in job for link in rank.links]:
        yield ""
        queues = "open sends", "open recvs", "unreceived"
        heading = "rank", "peer", "group", "sent", "received", *queues, "path"
        yield from table_lines([heading, *links], ">><>>>>><")


def _render(ranks: list[Rank], as_json: bool) -> str:
    jobs = _sort_into_jobs(ranks)
    if as_json:
        return json.dumps({"jobs": [{"ranks": list(map(dataclasses.asdict, job))} for job in jobs]})
    texts = ("\n".join(_job_lines(job, number)) for number, job in enumerate(jobs, 1))
    return "\n\n".join(texts) or f"stagewire: {_NOBODY}"


def _show_once(survey: Survey, pids: list[int], as_json: bool) -> None:
    ranks = survey.take()
    if ranks:
        print(_render(ranks, as_json), flush=True)
    if absent := sorted(set(pids) - {rank.pid for rank in ranks}):
        raise CommandError(f"{_NOBODY} with PID {', '.join(map(str, absent))}")
    if not ranks:
        raise CommandError(_NOBODY)


def _watch(survey: Survey, as_json: bool) -> None:
    redraw = sys.stdout.isatty() and not as_json
    while True:
        text = _render(survey.take(), as_json)
        print(_CLEAR_SCREEN + text if redraw else text, end="\n" if as_json else "\n\n", flush=True)
        time.sleep(REFRESH)


def run(pids: list[int], watch: bool, as_json: bool) -> None:
    try:
        with Survey(pids) as survey:
            if watch:
                _watch(survey, as_json)
            else:
                _show_once(survey, pids, as_json)
    except BrokenPipeError:  # as under `head`; the flush at exit must not fail too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        raise CommandError(f"cannot ask the ranks: {error.strerror}") from None
