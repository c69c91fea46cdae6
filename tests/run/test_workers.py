"""A loader's workers, under each start method, in a program that stands for their rank."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest

from tests.programs import Program, run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs sigtimedwait")
METHODS = ["fork", pytest.param("spawn", marks=pytest.mark.full), pytest.param("forkserver", marks=pytest.mark.full)]
PROGRAM = """
import multiprocessing, os, signal, sys, time
from torch.utils.data import DataLoader

def main(method, case):
    from lightning_ddpx.run.workers import shielding_workers

    for number in signals:
        signal.signal(number, lambda *_: None)
    notes = [str(row) * 100_000 for row in range(9)]  # each is more than a pipe holds
    with shielding_workers(signal.SIGHUP):
        batches = iter(DataLoader(notes, num_workers=1, multiprocessing_context=method))
        (worker,) = multiprocessing.active_children()
        if case == "other process":
            (other := multiprocessing.get_context(method).Process(target=time.sleep, args=[60])).start()
            print(next(line for line in open(f"/proc/{other.pid}/status") if "SigBlk" in line))
            other.kill()
    if method == "forkserver":  # whose workers are safe only once they run
        next(batches)
    if case == "signals":
        os.system(" ; ".join(f"kill -{number} {worker.pid}" for number in signals))
        assert list(batches)[-1] == notes[-1:]
    elif case == "terminate":
        worker.terminate()
        worker.join(60)
        assert worker.exitcode == 0
    elif case == "orphan":
        next(batches)
        time.sleep(0.5)
        print(worker.pid, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)

signals = [int(signal.SIGTERM), int(signal.SIGUSR1), int(signal.SIGHUP)]
if __name__ == "__main__":
    main(*sys.argv[1:])
"""


@pytest.fixture
def program(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    return tmp_path / "program.py"


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("case", ["signals", "terminate"])
@pytest.mark.parametrize("method", METHODS)
def test_a_worker_heeds_only_its_ranks_signal(program, method, case):
    status, output = run_python([program, method, case], program.parent)
    assert status == 0, output


def test_other_processes_are_left_alone(program):
    status, output = run_python([program, "fork", "other process"], program.parent)
    assert status == 0 and "0" * 16 in output, output


@pytest.mark.parametrize("method", METHODS)
def test_a_worker_that_is_blocked_on_its_pipe_ends_with_its_rank(program, method):
    log = program.with_name("log")
    rank = Program([program, method, "orphan"], program.parent, log)
    assert rank.wait() == -signal.SIGKILL, log.read_text()
    worker, deadline = int(log.read_text().split()[0]), time.monotonic() + 10
    while is_alive(worker) and time.monotonic() < deadline:
        time.sleep(0.05)
    if is_alive(worker):
        os.kill(worker, signal.SIGKILL)
        pytest.fail("the worker has outlived its rank")
