"""One command line for every start of a job."""

import contextlib
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest

from lightning_ddpx.cli.restarts import follow_launcher
from tests.cli.conftest import OWN_CONFIGS, Run, command_here
from tests.cli.test_runs import assert_same_result
from tests.hosts import ip
from tests.programs import SPARES, Program, run_python
from tests.ranks import free_port

ELASTIC = ["-m", "lightning_ddpx", *OWN_CONFIGS, "resume=auto", "trainer.num_nodes=auto", "output_dir=run"]
TORCHRUN = {"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": "6", "LOCAL_WORLD_SIZE": "3", "GROUP_WORLD_SIZE": "2"}
SLURM = {"SLURM_NTASKS": "4", "SLURM_NNODES": "4", "SLURM_JOB_NAME": "job", "SLURM_NTASKS_PER_NODE": "1"}


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["resume=auto"], "each start gets a new folder"),
        (["resume=true", "output_dir=run"], "It takes auto or null"),
        (["resume=auto", "output_dir=run", "ckpt_path=other.ckpt"], "contradicts ckpt_path"),
        (["resume=auto", "output_dir=run", "trainer.enable_checkpointing=false"], "needs checkpoints"),
    ],
)
def test_a_resume_that_could_not_work_is_refused(refusal, overrides, words):
    assert words in refusal(*overrides)


@pytest.mark.parametrize(
    ("variables", "nodes", "devices"), [({}, 1, "auto"), (TORCHRUN, 2, 3), (SLURM, 4, 1), (SLURM | TORCHRUN, 2, 3)]
)
def test_nodes_and_devices_follow_the_launcher_unless_they_are_given(monkeypatch, variables, nodes, devices):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    automatic, given = {"num_nodes": "auto", "devices": "auto"}, {"num_nodes": 7, "devices": 5}
    follow_launcher(automatic)
    follow_launcher(given)
    assert automatic == {"num_nodes": nodes, "devices": devices} and given == {"num_nodes": 7, "devices": 5}


def test_a_finished_run_finishes_again(tmp_path, exact, one_rank):
    folder = shutil.copytree(one_rank.folder, tmp_path / "run")
    again = Run(folder, command_here(tmp_path, *exact, "trainer.devices=1", "resume=auto", "output_dir=run"))
    assert "Resuming" in again.output and again.summary["before"] == pytest.approx(one_rank.summary["before"])
    assert_same_result(again, one_rank)


def test_sigterm_saves_and_the_same_command_goes_on(tmp_path, exact, one_rank):
    settings = [*OWN_CONFIGS, *exact, "trainer.devices=1", "resume=auto", "output_dir=run"]
    with pytest.raises(SystemExit, match="143"):
        command_here(tmp_path, *settings, "trainer.callbacks={_target_:own_parts.Kill,step:3,name:SIGTERM}")
    assert Run(tmp_path / "run", "").checkpoint["global_step"] == 4
    assert_same_result(Run(tmp_path / "run", command_here(tmp_path, *settings)), one_rank)


def test_torchrun_restarts_after_sigkill_and_after_sigterm(tmp_path, exact, one_rank):
    """On the one store that its agent keeps for all starts."""
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=2", f"--master-port={free_port()}"]
    settings = [*exact, "checkpoint_every_n_steps=1", "trainer.callbacks={_target_:own_parts.Mishaps}"]
    status, output = run_python([*torchrun, *ELASTIC, *settings], tmp_path, {SPARES: "6"})
    assert status == 0 and output.count("Resuming") == 2, output
    restarted = Run(tmp_path / "run", output)
    assert restarted.summary["world_size"] == 2
    assert restarted.summary["before"] == pytest.approx(one_rank.summary["before"])
    assert_same_result(restarted, one_rank)


class Host(contextlib.AbstractContextManager):
    """A torchrun agent with two ranks, in a network namespace."""

    def __init__(self, name, number, folder, settings):
        self.name, self.log = name, folder / f"output {number}"
        # Hosts with names of their own need neither `--local-addr` nor `is_host`. The rest shortens torchrun's waits.
        place = [f"--local-addr=10.77.0.{number + 1}", "--rdzv-backend=c10d", "--rdzv-endpoint=10.77.0.1"]
        place.append(f"--rdzv-conf=is_host={int(number == 0)},last_call_timeout=3,keep_alive_interval=2")
        torchrun = ["-m", "torch.distributed.run", "--nnodes=1:2", "--nproc-per-node=2", "--max-restarts=3", *place]
        variables = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", SPARES: "10"}
        ip("-n", name, "link", "set", "wire", "up")
        self.agent = Program([*torchrun, *ELASTIC, *settings], folder, self.log, variables, name)

    def __exit__(self, *_):
        self.vanish()

    def vanish(self):
        ip("-n", self.name, "link", "set", "wire", "down")
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.agent.wait()

    def processes(self):
        """Those that write to this host's log. Each rank has a session of its own."""
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                found += [int(folder.name)] * ((folder / "fd/1").readlink() == self.log.resolve())
        return found


@pytest.mark.full
@pytest.mark.timeout(600)
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_job_loses_a_host_goes_on_alone_and_takes_it_back(hosts, tmp_path, run, exact):
    length = [*exact[:-1], "trainer.max_epochs=40", "model.encoder.width=8"]
    settings = [*length, "checkpoint_every_n_steps=2", "trainer.callbacks={_target_:own_parts.Pace}"]
    steps = tmp_path / "steps"

    def wait_for_steps_on(ranks):
        """The seconds until the first of five."""
        start = time.time()
        while True:
            lines = [line.split() for line in steps.read_text().splitlines()]
            times = [float(at) for at, _, size in lines if float(at) > start and int(size) == ranks]
            if len(times) >= 5:
                return times[0] - start
            assert time.time() - start < 180, "".join(log.read_text() for log in tmp_path.glob("output *"))
            time.sleep(0.1)

    steps.touch()
    (tmp_path / "crawl").touch()
    with Host(hosts[0], 0, tmp_path, settings) as survivor:
        with Host(hosts[1], 1, tmp_path, settings):
            wait_for_steps_on(4)
        print(f"From the kill to the next step: {wait_for_steps_on(2):.0f} s")
        with Host(hosts[1], 1, tmp_path, settings) as returned:
            print(f"From the return to the next step: {wait_for_steps_on(4):.0f} s")
            (tmp_path / "crawl").unlink()
            assert [survivor.agent.wait(), returned.agent.wait()] == [0, 0], survivor.log.read_text()
    assert_same_result(Run(tmp_path / "run", ""), run(*length, "trainer.devices=1"))
