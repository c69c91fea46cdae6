"""Starts tests/trainer/script.py as a user would, and watches all its processes."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

from tests.oracles import assert_same
from tests.programs import NO_SPARES, Program, living_processes
from tests.ranks import free_port
from tests.trainer.jobs import Regression, in_batches, train_alone

ROOT = Path(__file__).parent.parent.parent


class Launch(contextlib.AbstractContextManager):
    """`python` goes before the script's name, and `host` is a network namespace."""

    def __init__(
        self, folder, host=None, python=(), environment=None, simulated=False, script="tests.trainer.script", **settings
    ):
        self.folder, self.log = folder, folder / f"output {len(list(folder.glob('output *')))}"
        arguments = [*python, "-m", script, folder, json.dumps(settings)]
        variables = {"MASTER_PORT": str(free_port()), "OMP_NUM_THREADS": "1"}
        variables |= {"GLOO_SOCKET_IFNAME": "lo"} if host is None else {}
        variables |= environment or {}
        if simulated or NO_SPARES not in os.environ:
            self.process = Program(arguments, ROOT, self.log, variables, host, simulated)
            return
        before = [] if host is None else ["ip", "netns", "exec", host]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*before, sys.executable, *arguments],
                cwd=ROOT,
                env=os.environ | variables,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell ignores it
            )

    def __exit__(self, *_):
        for pid in self.living():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()

    @property
    def output(self):
        return self.log.read_text()

    def pid(self, rank):
        """Waits until that rank is in its second step."""
        path = self.folder / f"pid {rank}"
        self.wait_for(lambda: (path.exists() and path.read_text()) or not self.living(), 120)
        assert path.exists(), self.output
        return int(path.read_text())

    def ends_within(self, seconds):
        """The exit code, once no process is left."""
        self.wait_for(lambda: not self.living(), seconds)
        return self.process.wait()

    def wait_for(self, condition, seconds):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, self.output
            time.sleep(0.1)

    def living(self):
        return living_processes([self.process.pid], self.log, argument=self.folder)


def slurm_tasks(stack, folder, size, **settings):
    common = {
        "NTASKS": size,
        "NTASKS_PER_NODE": size,
        "JOB_NAME": "job",
        "JOB_ID": 1,
        "NODEID": 0,
        "NODELIST": "localhost",
    }
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    tasks = []
    for rank in range(size):
        variables = {
            f"SLURM_{name}": str(value) for name, value in (common | {"PROCID": rank, "LOCALID": rank}).items()
        }
        tasks.append(stack.enter_context(Launch(folder, environment=variables | address, devices=size, **settings)))
    return tasks


def assert_trained(folder, ranks):
    want = train_alone(Regression(0), in_batches(range(24), 12))
    assert_same([torch.load(folder / f"result {rank}")[0] for rank in ranks], [want] * len(ranks))
