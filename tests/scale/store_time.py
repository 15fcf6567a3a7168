"""Times the calls that making a group puts to a TCPStore, served by another local process."""

import multiprocessing
import socket
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

from torch.distributed import TCPStore

HOST = "127.0.0.1"
KEYS, ROUNDS = 4096, 7
REPLY = bytes(512)  # about the largest value that is set for each rank


def serve(parent: Connection) -> None:
    listener = socket.create_server((HOST, 0))  # left to itself, it listens on every interface
    port = listener.getsockname()[1]
    store = TCPStore(
        HOST, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    parent.send(store.port)
    while parent.recv():
        parent.send(time.process_time())


def processor_time(server: Connection) -> float:
    server.send(True)
    return server.recv()


def report(name: str, call: Callable[[str], object], store: TCPStore, server: Connection) -> None:
    times = []
    served = processor_time(server)
    for _ in range(ROUNDS):
        start = time.perf_counter()
        for key in range(KEYS):
            call(str(key))
        store.num_keys()  # a set does not wait for the server
        times.append((time.perf_counter() - start) / KEYS * 1e6)
    served = (processor_time(server) - served) / (ROUNDS * KEYS) * 1e6
    spread = f"{min(times):.0f} to {max(times):.0f}"
    print(f"{name}: {statistics.median(times):.0f} us ({spread}); the server uses {served:.0f} us")


def main() -> None:
    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.Process(target=serve, args=(theirs,), daemon=True)
    server.start()
    store = TCPStore(HOST, ours.recv())
    calls = {
        "set": lambda key: store.set(key, REPLY),
        "read a key that is there": lambda key: store.check([key]) and store.get(key),
        "look for one that is not": lambda key: store.check([f"no-{key}"]),
    }
    for name, call in calls.items():
        report(name, call, store, ours)
    ours.send(False)
    server.join()


if __name__ == "__main__":
    main()
