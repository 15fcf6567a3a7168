"""Drives the C programs. Each contender is a pair of processes, which sleep between their turns."""

import contextlib
import os
import select
import socket
import struct
import subprocess
import sys
import tempfile

import builds
import numpy as np
from stagewire._errors import CommandError

ECHO, COPY, STREAM, LINE, ALL_REDUCE = range(5)  # as in c/turns.h
SECONDS_PER_TURN = 0.02
TIMEOUT_SECONDS = 60

# With only shared memory on their lists, the peers fail instead of falling back on a network.
UCX_SETTINGS = {"UCX_TLS": "sm"}
MPI_SETTINGS = {
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",  # version 5 calls it sm, and knows both names
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}


def two_cores():
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise CommandError("the benchmarks need two cores")
    return cores[:2]


@contextlib.contextmanager
def running(command, settings):
    """A rank leaves when its socket closes, unless it is spinning on a peer that has failed."""
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=sys.stderr, env=os.environ | settings
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
            process.terminate()  # mpirun passes this on


def under_mpirun(mpirun, commands):
    """mpirun listens on every interface, whatever it is told. So it gets a network of its own."""
    isolated = ["unshare", "--user", "--map-root-user", "--net", "sh", "-c"]
    isolated += ['ip link set lo up && exec "$@"', "sh"]
    try:
        builds.run(*isolated, "true")
    except CommandError:
        print("No network namespace can be made, so mpirun runs without one.", file=sys.stderr)
        isolated = []
    # The ranks pin themselves, like every contender's.
    launcher = [*isolated, mpirun, "--bind-to", "none", "--host", "localhost:2"]
    return [*launcher, "-n", "1", *commands[0], ":", "-n", "1", *commands[1]]


class Pair(contextlib.ExitStack):
    def __init__(self, program, settings=None, mpirun=None):
        super().__init__()
        self.name = program.name
        with contextlib.ExitStack() as stack:
            directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="stagewire-"))
            listener = socket.create_server(f"{directory}/driver", family=socket.AF_UNIX)
            stack.enter_context(listener)
            commands = [
                [program, directory, str(rank), str(core)] for rank, core in enumerate(two_cores())
            ]
            processes = [
                stack.enter_context(running(command, settings or {}))
                for command in ([under_mpirun(mpirun, commands)] if mpirun else commands)
            ]
            self.ranks = [stack.enter_context(self.accept(listener, processes)) for _ in commands]
            for rank in self.ranks:
                self.version = rank.readline().decode().strip()
            self.push(stack.pop_all())

    def accept(self, listener, processes):
        while not select.select([listener], [], [], 0.1)[0]:
            if any(process.poll() is not None for process in processes):
                raise CommandError(f"{self.name} did not start")
        with listener.accept()[0] as connection:
            connection.settimeout(TIMEOUT_SECONDS)
            return connection.makefile("rwb")

    def read(self, rank, count):
        data = rank.read(8 * count)
        if len(data) < 8 * count:
            raise CommandError(f"a rank of {self.name} ended early")
        return np.frombuffer(data, np.int64)

    def laps(self, kind, size, seconds=SECONDS_PER_TURN, burst=0, outstanding=0, scattered=False):
        """Takes a turn. Returns when it began, and when each round trip or burst ended."""
        turn = struct.pack("6q", kind, size, int(seconds * 1e9), burst, outstanding, scattered)
        for rank in self.ranks:
            rank.write(turn)
            rank.flush()
        times = np.concatenate([self.read(rank, self.read(rank, 1)[0]) for rank in self.ranks])
        return (times - times[0]) / 1e9

    def seconds_per_message(self, size, burst, outstanding, scattered=False):
        laps = self.laps(STREAM, size, burst=burst, outstanding=outstanding, scattered=scattered)
        return np.diff(laps).mean() / burst
