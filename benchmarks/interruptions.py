"""Interrupts jobs at random moments, starts them again, and compares their weights with an unbroken run's. Linux only.

python -m benchmarks.interruptions [--seeds 100] [--first 0]

Ranks are forked from a process that has imported torch, so the times leave out the start of Python.
"""

import argparse
import contextlib
import functools
import json
import os
import random
import resource
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.harness import print_header, print_row
from tests.programs import Program, living_processes
from tests.ranks import free_port

ROOT = Path(__file__).parent.parent
FAULTS = ("SIGKILL", "SIGTERM", "SIGUSR1", "full disk")
# What the job has just begun when the fault comes, and how often rank 0 does that at the least.
MOMENTS = {"start": 1, "step": 20, "validation": 12, "save": 3}
HANG_SECONDS = 60


class Outcome(NamedTuple):
    fault: str
    problem: str | None
    seconds_to_exit: float | None = None  # from the fault
    seconds_to_step: float | None = None


class Job(contextlib.AbstractContextManager):
    """Under Lightning's launcher, or with each rank started as by srun."""

    def __init__(self, folder: Path, settings: str, under_slurm: bool) -> None:
        self.folder, self.ranks = folder, json.loads(settings)["ranks"]
        self.log = folder / f"output {len(list(folder.glob('output *')))}"
        (folder / "events").write_text("")
        (folder / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> "{folder}/requeued"\n')
        (folder / "scontrol").chmod(0o755)
        common = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
        common |= {"OMP_NUM_THREADS": "1", "PATH": f"{folder}:{os.environ['PATH']}"}
        tasks = [self.slurm_variables(rank) for rank in range(self.ranks)] if under_slurm else [{}]
        command = ["-m", "benchmarks.interrupted_job", folder, settings]
        self.programs = [Program(command, ROOT, self.log, common | task) for task in tasks]

    def __exit__(self, *_: object) -> None:
        send(signal.SIGKILL, self.living())

    def slurm_variables(self, rank: int) -> dict[str, str]:
        values = {"NTASKS": self.ranks, "NTASKS_PER_NODE": self.ranks, "PROCID": rank, "LOCALID": rank, "NODEID": 0}
        values |= {"JOB_ID": 7, "JOB_NAME": "soak", "NODELIST": "localhost"}
        return {f"SLURM_{name}": str(value) for name, value in values.items()} | {"LOCAL_RANK": str(rank)}

    def living(self) -> list[int]:
        return living_processes([program.pid for program in self.programs], self.log)

    def events(self, name: str) -> list[tuple[int, int, float]]:
        """Each one's rank, process and time."""
        lines = [line.split() for line in (self.folder / "events").read_text().splitlines(True) if line.endswith("\n")]
        return [(int(rank), int(pid), float(at)) for event, rank, pid, at in lines if event == name]

    def statuses(self) -> list[int]:
        """Once no process is left, loader workers included."""
        wait_until(lambda: not self.living(), 0.05)
        return [program.wait() for program in self.programs]


def wait_until(condition: Callable[[], object], pause: float = 0.001) -> None:
    deadline = time.monotonic() + HANG_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(pause)


def send(number: int, pids: list[int]) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def weights_in(folder: Path, ranks: int) -> list[dict[str, list]]:
    states = [torch.load(folder / f"weights {rank}") for rank in range(ranks)]
    return [{name: value.tolist() for name, value in state.items()} for state in states]


@functools.cache
def unbroken(settings: str) -> list[dict[str, list]]:
    with tempfile.TemporaryDirectory() as folder, Job(Path(folder), settings, under_slurm=False) as job:
        assert job.statuses() == [0], job.log.read_text()
        return weights_in(job.folder, job.ranks)


def interrupt(job: Job, fault: str, chance: random.Random) -> float:
    """Returns when."""
    moment = chance.choice(list(MOMENTS))
    count = chance.randint(1, MOMENTS[moment])
    wait_until(lambda: len(job.events("start")) == job.ranks)
    ranks, everyone = [pid for _, pid, _ in sorted(job.events("start"))], job.living
    wait_until(lambda: sum(rank == 0 for rank, _, _ in job.events(moment)) >= count)
    time.sleep(chance.uniform(0, 0.02))
    target = chance.choice([lambda: [chance.choice(ranks)], lambda: ranks, everyone])

    at = time.time()
    if fault == "full disk":  # to rank 0, no file can grow beyond a tenth of a checkpoint
        with contextlib.suppress(ProcessLookupError):
            resource.prlimit(ranks[0], resource.RLIMIT_FSIZE, (300_000, 300_000))
    elif fault == "SIGUSR1":  # SLURM ends a job that has been requeued
        send(signal.SIGUSR1, target())
        wait_until((job.folder / "requeued").exists)
        send(signal.SIGKILL, everyone())
    else:
        send(getattr(signal, fault), target())
        for _ in range(chance.choice([0, 0, 3]) if fault == "SIGTERM" else 0):
            time.sleep(chance.uniform(0, 0.05))
            send(signal.SIGTERM, target())
    return at


def try_seed(seed: int) -> Outcome:
    chance, fault = random.Random(seed), FAULTS[seed % len(FAULTS)]
    choices = {"ranks": [2, 2, 3], "backend": ["shm", "gloo"], "sharded": [False, True], "workers": [0, 2]}
    choices |= {"persistent": [False, True], "accumulate": [1, 2]}
    settings = json.dumps({name: chance.choice(values) for name, values in choices.items()})
    under_slurm = fault == "SIGUSR1" or chance.random() < 0.5
    want = unbroken(settings)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def failed(problem: str) -> Outcome:
            outputs = "\n".join(path.read_text() for path in sorted(folder.glob("output *")))
            return Outcome(fault, f"seed {seed}, {fault}, {settings}, under_slurm={under_slurm}: {problem}\n{outputs}")

        try:
            with Job(folder, settings, under_slurm) as first:
                at = interrupt(first, fault, chance)
                statuses, exited_at, first_steps = first.statuses(), time.time(), first.events("step")
            with Job(folder, settings, under_slurm) as second:
                if any(second.statuses()):
                    return failed("the restart failed")
                steps = second.events("step")
        except TimeoutError:
            return failed("a process hangs, or was left")
        if weights_in(folder, second.ranks) != want:
            return failed("the weights differ")
        if fault == "SIGTERM" and not set(statuses) <= {143, -signal.SIGTERM}:
            return failed(f"the statuses were {statuses}")
        if fault == "SIGTERM" and len(first_steps) + len(steps) != count_steps(second.ranks):
            return failed("a batch was trained on twice")
        return Outcome(fault, None, exited_at - at, steps[0][2] - at if steps else None)


def count_steps(ranks: int) -> int:
    """Of all ranks together, in three epochs of 83 rows."""
    return 3 * ranks * -(-83 // (4 * ranks))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--first", type=int, default=0)
    options = parser.parse_args()
    by_fault = defaultdict(list)
    for seed in range(options.first, options.first + options.seeds):
        by_fault[(outcome := try_seed(seed)).fault].append(outcome)
        if outcome.problem:
            print(outcome.problem, flush=True)

    print_header("fault", "jobs", "exact", "until all have exited, s", "until the next step, s")
    for fault, outcomes in by_fault.items():
        good = [outcome for outcome in outcomes if not outcome.problem]
        columns = [[seconds for one in good if (seconds := one[field]) is not None] for field in (2, 3)]
        cells = [f"{statistics.median(one):.1f} (at most {max(one):.1f})" if one else "" for one in columns]
        print_row(fault, len(outcomes), len(good), *cells)
    sys.exit(any(outcome.problem for outcomes in by_fault.values() for outcome in outcomes))


if __name__ == "__main__":
    main()
