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
import multiprocessing, os, signal, subprocess, sys, time
from torch.utils.data import DataLoader

def end_a_program(_):
    program = subprocess.Popen(["sleep", "60"])
    program.terminate()
    return program.wait()

def signal_programs(_):
    signal_both = f"import os; os.kill({os.getpid()}, 15); os.kill(os.getpid(), 15)"
    return subprocess.run([sys.executable, "-c", signal_both]).returncode

def main(method, case):
    from lightning_ddpx.run.workers import shielding_workers

    for number in signals:
        signal.signal(number, lambda *_: None)
    notes = [str(row) * 100_000 for row in range(9)]  # each is more than a pipe holds
    with shielding_workers(signal.SIGHUP):
        batches = iter(DataLoader(notes, num_workers=1, multiprocessing_context=method))
        (worker,) = multiprocessing.active_children()
        if case == "program":
            assert list(DataLoader([0], num_workers=1, collate_fn=end_a_program)) == [-signal.SIGKILL]
            assert list(DataLoader([0], num_workers=1, collate_fn=signal_programs)) == [0]
        if case == "other process":
            (other := multiprocessing.get_context(method).Process(target=time.sleep, args=[60])).start()
            print(next(line for line in open(f"/proc/{other.pid}/status") if "SigBlk" in line))
            other.kill()
    if method == "forkserver":  # whose workers are safe only once they run
        next(batches)
    if case == "signals":
        os.kill(worker.pid, signal.SIGTERM)  # as when the rank signals its process group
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


@pytest.mark.parametrize("case", ["signals", "terminate", "program"])
@pytest.mark.parametrize("method", METHODS)
def test_a_worker_ignores_signals_but_can_be_terminated_and_so_can_its_programs(program, method, case):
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
