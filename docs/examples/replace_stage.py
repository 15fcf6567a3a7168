"""Kills a stage, starts a replacement, and trains on without restarting the other stages.

Run with: python replace_stage.py DIRECTORY [--kill RANK]
"""

import argparse
import importlib
import multiprocessing
import os
import signal
import sys
from datetime import timedelta
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path

import stagewire
import torch
import torch.distributed as dist
from torch import nn

STAGES, STEPS, WIDTH = 3, 8, 16
FATAL_STEP = 4


def say(text: str) -> None:
    os.write(sys.stdout.fileno(), f"{text}\n".encode())  # in one piece


class Trainer:
    """One stage's weights and optimizer, with checkpoints of its last two steps."""

    def __init__(self, directory: Path, rank: int, doomed: bool) -> None:
        self.directory, self.rank, self.doomed = directory, rank, doomed
        torch.manual_seed(rank)
        self.model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)
        if not self.saved_steps():
            self.save(0)

    def path(self, step: int) -> Path:
        return self.directory / f"stage-{self.rank}-step-{step}.pt"

    def saved_steps(self) -> list[int]:
        return [step for step in range(STEPS + 1) if self.path(step).exists()]

    def save(self, step: int) -> None:
        draft = self.path(step).with_suffix(".draft")
        state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        torch.save(state, draft)
        draft.replace(self.path(step))  # a kill leaves the file whole, or absent
        self.path(step - 2).unlink(missing_ok=True)  # no stage is more than one step behind

    def restore(self, step: int) -> None:
        state = torch.load(self.path(step))
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.path(step + 1).unlink(missing_ok=True)

    def train_step(self, stage: stagewire.Stage, step: int) -> None:
        # The data depends only on the step, so a repeated step sees the same batch.
        batch = torch.randn(32, WIDTH, generator=torch.Generator().manual_seed(step))
        inputs = batch if stage.is_first else stage.recv_forward().requires_grad_()
        outputs = self.model(inputs)
        self.optimizer.zero_grad()
        if stage.is_last:
            nn.functional.mse_loss(outputs, batch.flip(1).tanh()).backward()
        else:
            outputs.backward(stage.send_forward_recv_backward(outputs))
        if self.doomed and step == FATAL_STEP:  # later stages finish this step; earlier ones cannot
            os.kill(os.getpid(), signal.SIGKILL)
        stage.send_backward(inputs.grad)
        self.optimizer.step()

    def train(self) -> None:
        (stage,) = stagewire.Pipeline().stages
        finished = torch.tensor(max(self.saved_steps()))
        dist.all_reduce(finished, dist.ReduceOp.MIN)
        self.restore(int(finished))
        say(f"rank {self.rank} (process {os.getpid()}) trains from step {int(finished)}")
        for step in range(int(finished), STEPS):
            self.train_step(stage, step)
            self.save(step + 1)
        dist.barrier()  # a stage that has finished may still be needed to repeat the last step


def run_stage(directory: Path, rank: int, generation: int, doomed: bool) -> None:
    trainer = Trainer(directory, rank, doomed)
    while True:
        # The store must outlive every stage, and each generation needs keys of its own.
        store = dist.PrefixStore(str(generation), dist.FileStore(str(directory / "store"), -1))
        dist.init_process_group(
            "stagewire", store=store, rank=rank, world_size=STAGES, timeout=timedelta(minutes=2)
        )
        try:
            trainer.train()
            return
        except stagewire.PeerError as error:
            say(f"rank {rank} lost rank {error.rank}")
            generation += 1
        finally:
            dist.destroy_process_group()  # which also fails whoever is waiting for this rank


def supervise(directory: Path, victim: int | None) -> None:
    """Stands in for a cluster's scheduler: starts the stages, and replaces one that is killed."""
    importlib.import_module("torch._dynamo")  # or each stage's optimizer takes seconds to do it
    context = multiprocessing.get_context("fork")

    def start(rank: int, generation: int) -> BaseProcess:
        doomed = rank == victim and generation == 0
        process = context.Process(
            target=run_stage, args=(directory, rank, generation, doomed), daemon=True
        )
        process.start()
        return process

    generation = 0
    stages = {rank: start(rank, generation) for rank in range(STAGES)}
    while stages:
        ended = wait([process.sentinel for process in stages.values()])[0]
        rank = next(rank for rank, process in stages.items() if process.sentinel == ended)
        process = stages.pop(rank)
        process.join()
        if process.exitcode == -signal.SIGKILL:
            say(f"replacing rank {rank}")
            generation += 1
            stages[rank] = start(rank, generation)
        elif process.exitcode != 0:
            sys.exit(f"rank {rank} failed")
    say(f"finished {STEPS} steps; the weights are in {directory}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="a new directory, for the checkpoints")
    parser.add_argument("--kill", choices=[*map(str, range(STAGES)), "none"], default="1")
    options = parser.parse_args()
    if options.directory.exists():
        parser.error(f"{options.directory} exists already")
    options.directory.mkdir(parents=True)
    supervise(options.directory, None if options.kill == "none" else int(options.kill))
