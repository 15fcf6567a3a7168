"""Rank 1 fails while a thread that Python must join is waiting. Rank 0 prints what it hears."""

import code
import multiprocessing
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist


def join(rank, case):
    store = dist.FileStore(f"{sys.argv[1]}/{case}", -1)
    dist.init_process_group(
        "stagewire", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=30)
    )
    dist.barrier()


def fail(case):
    join(1, case)
    if case == "pool":
        ThreadPoolExecutor().submit(dist.recv, torch.ones(1), 0)
    else:
        threading.Thread(target=dist.recv, args=(torch.ones(1), 0)).start()
    if case == "own-hook":
        sys.excepthook = lambda *_: None
    raise ValueError("a bug in the model")


def finish_in_a_thread(case):
    def send_after_main():
        threading.main_thread().join()
        time.sleep(0.1)
        dist.send(torch.ones(1), 0)

    join(1, case)
    if case == "printed":  # an error that is printed and survived is no crash
        code.InteractiveInterpreter().runsource("import an_optional_module")
    threading.Thread(target=send_after_main).start()


def listen(case):
    join(0, case)
    try:
        dist.recv(torch.ones(1), 1)
        print(f"{case}: received", flush=True)
    except dist.DistBackendError as error:
        print(f"{case}: {str(error).splitlines()[0]}", flush=True)


fork = multiprocessing.get_context("fork")
for case in "thread", "pool", "own-hook", "multiprocessing", "healthy", "printed":
    if (pid := os.fork()) == 0:
        if case in ("healthy", "printed"):
            finish_in_a_thread(case)
        elif case == "multiprocessing":
            fork.Process(target=fail, args=[case]).start()
        else:
            fail(case)
        break
    listener = fork.Process(target=listen, args=[case])
    listener.start()
    listener.join()
    os.waitpid(pid, 0)
