"""Whole jobs, started as users start them. A fault ends every process, soon, and is named."""

import os
import signal
import sys

import pytest
import torch

from tests.programs import NO_SPARES
from tests.trainer.launch import Launch, assert_trained

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
FORK = {"start_method": "fork"}  # starts fastest
GLOO = {"backend": "gloo"}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"faults": {1: "explode"}, "strategy": FORK | GLOO, "devices": 3}, ["the kettle is empty", "in explode"]),
        ({"faults": {1: "explode", 0: "stall"}}, ["rank 1 raised ValueError: the kettle is empty|Child process"]),
        ({"faults": {0: "explode", 1: "stall"}}, ["Rank 1 is ended: rank 0 raised ValueError", "in stall"]),
        ({"faults": {0: "die", 1: "stall"}}, ["Rank 1 is ended: rank 0"]),
        # The store dies with rank 0, and the message is that of the connection which is first seen to be closed.
        ({"faults": {0: "die"}, "strategy": GLOO}, ["rank 0 has exited|rank 0, or the launcher that holds the job's"]),
        ({"faults": {1: "lone_barrier"}, "strategy": FORK}, ["rank 1 has entered torch.distributed.barrier"]),
        (
            {"faults": {1: "lone_stop"}, "strategy": FORK, "max_epochs": 3},
            ["rank 0: drawing an order", "rank 1: the end"],
        ),
        (
            {"faults": {2: "stall"}, "strategy": FORK | GLOO | {"timeout": 6}, "devices": 3},
            ["The job goes on", "timeout of 6 s", "It waits for rank 2", "in stall"],
        ),
        ({"faults": {1: "freeze"}, "strategy": {"timeout": 4}}, ["No answer from rank 1"]),
    ],
    ids=lambda value: "-".join(value["faults"].values()) if isinstance(value, dict) else "",
)
def test_a_fault_ends_the_job_and_is_named(tmp_path, settings, words):
    with Launch(tmp_path, **settings) as job:
        job.pid(0)
        assert job.ends_within(25) != 0
        for choices in words:
            assert any(word in job.output for word in choices.split("|")), job.output


def test_a_slow_rank_is_named_but_not_killed(tmp_path):
    with Launch(tmp_path, faults={0: "dawdle"}, strategy=FORK) as job:
        assert job.ends_within(120) == 0
        assert job.output.count("It waits for rank 0") == 1 and "in dawdle" in job.output
    assert_trained(tmp_path, [0])


def test_rank_zero_may_finish_saving_after_another_has_failed(tmp_path):
    with Launch(tmp_path, faults={1: "explode"}, save=True) as job:
        assert job.ends_within(120) != 0
    assert torch.load(tmp_path / "on_exception.ckpt")["global_step"] == 1


def test_a_sharded_job_writes_no_partial_checkpoint_after_a_failure(tmp_path):
    with Launch(tmp_path, faults={1: "explode"}, save=True, table=True) as job:
        assert job.ends_within(120) != 0 and "the kettle is empty" in job.output
    assert not list(tmp_path.glob("*.ckpt"))


def test_a_sharded_job_saves_on_sigterm(tmp_path):
    settings = {"strategy": {"shard_optimizer": True}, "save": True, "table": True}
    with Launch(tmp_path, pause=0.05, max_epochs=10_000, **settings) as job:
        os.kill(job.pid(1), signal.SIGTERM)
        assert job.ends_within(30) == 143, job.output
    checkpoint = torch.load(tmp_path / "on_exception.ckpt")
    assert checkpoint["state_dict"]["table.weight"].shape == (7, 1)
    assert len(checkpoint["optimizer_states"][0]["state"]) == 5


@pytest.mark.parametrize(
    ("number", "target", "settings"),
    [
        (signal.SIGTERM, 1, {}),
        (signal.SIGTERM, 0, {"faults": {1: "stall"}, "strategy": {"grace_period": 3}}),
        (signal.SIGINT, 0, {"strategy": GLOO}),
        (signal.SIGINT, "launcher", {"strategy": FORK}),
        (signal.SIGTERM, "launcher", {"strategy": FORK}),
    ],
)
def test_a_signal_leaves_no_process(tmp_path, number, target, settings):
    with Launch(tmp_path, pause=0.05, max_epochs=10_000, **settings) as job:
        pids = [job.pid(0), job.pid(1)]
        os.kill(job.process.pid if target == "launcher" else pids[target], number)
        assert job.ends_within(20) != 0


def test_ranks_that_are_still_starting_end_with_their_launcher(tmp_path):
    with Launch(tmp_path, environment={NO_SPARES: "1"}) as job:
        job.wait_for(lambda: len(job.living()) > 1, 120)
        job.process.kill()
        job.ends_within(60)
        assert "before the ranks had met" in job.output
