"""A dead rank ends its job at once, a living one does not, and SIGTERM gives 143 under every launcher."""

import contextlib
import os
import re
import signal
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.hosts import ip
from tests.ranks import free_port
from tests.trainer import launch
from tests.trainer.test_launchers import MASTER_ADDRESSES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
Launch = partial(launch.Launch, script="tests.trainer.mortal")
FORK, SPAWN, GLOO = {"start_method": "fork"}, {"start_method": "spawn"}, {"backend": "gloo"}
HASTY = {"grace_period": 2}  # so a host may be silent for 3 s
RUNNING = {0: {"step": "announce"}, 1: {"step": "announce"}}


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.fixture
def tasks(tmp_path):
    """Ranks that no launcher watches."""
    with contextlib.ExitStack() as stack:
        yield partial(launch.slurm_tasks, stack, tmp_path, script="tests.trainer.mortal")
        if (tmp_path / "child").exists():
            os.kill(int((tmp_path / "child").read_text()), signal.SIGKILL)


@pytest.fixture
def nodes(tmp_path):
    """Two, under Lightning's launcher."""

    def start(hosts=(None, None), addresses=("127.0.0.1",) * 2, **settings):
        port = str(free_port())
        places = [{"NODE_RANK": str(node), "MASTER_ADDR": addresses[node], "MASTER_PORT": port} for node in range(2)]
        jobs = (Launch(tmp_path, hosts[node], environment=places[node], num_nodes=2, **settings) for node in range(2))
        return [stack.enter_context(job) for job in jobs]

    with contextlib.ExitStack() as stack:
        yield start


def exits(job, seconds=40):
    """The status of its first process, whatever that leaves behind."""
    job.wait_for(lambda: job.process.pid not in job.living(), seconds)
    return job.process.wait()


def assert_fails(job, words):
    assert exits(job) == 1 and words in job.output, job.output


# During a run


@pytest.mark.parametrize(
    ("acts", "size"),
    [
        ({1: {"step": "fork die"}}, 2),
        ({1: {"step": "fork die"}, 0: {"step": "barrier"}, 2: {"step": "barrier"}, 3: {"step": "barrier"}}, 4),
        full({1: {"step": "fork quit"}}, 3),
        full({1: {"between": "fork leave"}}, 2),
    ],
    ids=["waiting", "in torch's call", "status 0", "between runs"],
)
def test_a_rank_is_missed_though_its_child_holds_its_sockets(tasks, acts, size):
    first, _, *others = tasks(size, acts=acts, strategy=GLOO, max_epochs=1, limit_train_batches=3)
    for task in (first, *others):
        assert_fails(task, "rank 1 has exited")


def test_a_rank_is_missed_while_all_others_are_blocked_in_nccl(simulated_gpus, tasks):
    acts = {0: {"step": "all_reduce_on_gpu"}, 1: {"step": "die"}}
    assert_fails(tasks(2, acts=acts, accelerator="cuda", simulated=True)[0], "rank 1 has exited")


def test_a_rank_that_holds_the_gil_or_is_stopped_is_not_dead(tmp_path):
    acts = {0: {"step": "hold_the_gil"}, 1: {"step": "announce"}}
    with Launch(tmp_path, acts=acts, strategy=GLOO | HASTY, devices=3, max_epochs=1) as job:
        os.kill(job.pid(1), signal.SIGSTOP)
        time.sleep(5)
        os.kill(job.pid(1), signal.SIGCONT)
        assert job.ends_within(60) == 0, job.output


@pytest.mark.parametrize(("lost", "named"), [(0, "rank [01]"), full(1, "rank [23]")])
def test_a_host_that_vanishes_is_missed(hosts, nodes, lost, named):
    jobs = nodes(hosts, MASTER_ADDRESSES, acts=RUNNING, strategy=HASTY)
    jobs[0].pid(0)
    ip("-n", hosts[lost], "link", "set", "wire", "down")
    jobs[lost].process.kill()
    assert exits(jobs[1 - lost]) == 1
    assert re.search(f"{named} ha(s|ve) exited", jobs[1 - lost].output), jobs[1 - lost].output


# Before the ranks have met


@pytest.mark.parametrize(
    ("strategy", "act", "words"),
    [
        ({}, "quit", "rank 1 exited with status 0 before the ranks had met"),
        full({}, "die", "rank 1 was killed by signal 9"),
        (FORK, "leave", "rank 1 exited with status 0 before the ranks had met"),
        full(FORK, "die", "process 1 terminated with signal SIGKILL"),
        full(SPAWN, "quit", "rank 1 exited with status 0 before the ranks had met"),
    ],
)
def test_a_rank_that_never_comes_ends_its_launcher(tmp_path, strategy, act, words):
    with Launch(tmp_path, acts={1: {"start": act}}, strategy=strategy, devices=3) as job:
        assert job.ends_within(90) == 1 and words in job.output, job.output
    assert not list(tmp_path.glob("*.ckpt"))


def test_a_rank_that_never_comes_ends_the_other_node_too(nodes):
    for job in nodes(acts={3: {"start": "quit"}}):
        assert_fails(job, "rank 3 exited with status 0 before the ranks had met")


@pytest.mark.parametrize(
    ("rank", "place"), [full(1, "arrived"), full(1, "grouped"), (0, "arrived"), full(0, "grouped")]
)
def test_a_rank_that_dies_during_the_rendezvous_ends_the_others(tasks, rank, place):
    started = tasks(3, acts={rank: {place: "die"}}, strategy=HASTY)
    del started[rank]
    for task in started:
        assert_fails(task, "rank 1 came, but fell silent" if rank else "rank 0, or the launcher")


def test_a_late_rank_is_named_and_sigterm_ends_those_that_wait(tasks, tmp_path):
    *waiting, _ = tasks(3, acts={2: {"start": "stall"}})
    for task in waiting:
        task.wait_for(lambda task=task: "for rank 2 to start" in task.output, 60)
    os.kill(waiting[1].process.pid, signal.SIGTERM)
    assert [exits(task) for task in waiting] == [143, 143]
    assert not list(tmp_path.glob("*.ckpt"))


@pytest.mark.parametrize(
    ("strategy", "rank", "place"),
    [({}, 1, "start"), ({}, 1, "grouped"), (FORK, 1, "start"), full({}, 0, "arrived"), full(FORK, 0, "grouped")],
)
def test_sigterm_before_the_ranks_have_met_gives_143_and_no_checkpoint(tmp_path, strategy, rank, place):
    with Launch(tmp_path, acts={rank: {place: "terminate"}}, strategy=strategy) as job:
        assert job.ends_within(40) == 143 and "Traceback" not in job.output, job.output
    assert not list(tmp_path.glob("*.ckpt"))


@pytest.mark.full
def test_sigterm_ends_a_parent_that_is_handing_a_large_trainer_to_a_spawned_rank(tmp_path):
    def is_spawned(pid):
        with contextlib.suppress(OSError):
            return "spawn_main" in Path(f"/proc/{pid}/cmdline").read_text()

    with Launch(tmp_path, acts={"more than a pipe holds": "x" * 100_000}, strategy=SPAWN) as job:
        job.wait_for(lambda: any(map(is_spawned, job.living())), 60)
        os.killpg(job.process.pid, signal.SIGTERM)
        assert job.ends_within(30) == 143, job.output


# Saving


def test_the_grace_period_waits_for_a_save(tasks, tmp_path):
    started = tasks(2, acts={0: {"step": "save"}, 1: {"step": "terminate"}}, strategy=HASTY)
    assert [exits(task) for task in started] == [143, 143], started[1].output
    assert (tmp_path / "saved").exists() and (tmp_path / "on_exception.ckpt").exists()


@pytest.mark.full
def test_waiting_for_a_stuck_rank_to_enter_a_save_is_not_saving(tasks):
    first, _ = tasks(2, acts={0: {"step": "terminate checkpoint"}, 1: {"step": "stall"}}, strategy=HASTY)
    assert_fails(first, "SIGTERM was received")


@pytest.mark.parametrize("saver", [0, full(1)])
def test_a_save_outlasts_another_ranks_death(tmp_path, saver):
    with Launch(tmp_path, acts={saver: {"step": "save"}, 2: {"step": "die"}}, devices=3) as job:
        assert job.ends_within(60) == 1 and "rank 2 has exited" in job.output, job.output
    assert (tmp_path / "saved").exists()


@pytest.mark.full
def test_a_save_is_spared_only_until_the_timeout(tmp_path):
    with Launch(tmp_path, acts={0: {"step": "save " * 20}, 1: {"step": "die"}}, strategy={"timeout": 4}) as job:
        assert job.ends_within(40) == 1, job.output


@pytest.mark.full
def test_a_launching_rank_that_is_stuck_after_its_run_is_ended(tmp_path):
    with Launch(tmp_path, acts={0: {"between": "stall"}, 1: {"between": "explode"}}, max_epochs=1) as job:
        assert job.ends_within(40) == 1 and "are ended: rank 1 exited with status 1" in job.output, job.output


# SIGTERM


@pytest.mark.parametrize(
    ("strategy", "send", "workers"),
    [({}, os.killpg, 1), (FORK, os.kill, 0), full(FORK, os.killpg, 1), full(SPAWN, os.killpg, 1)],
)
def test_sigterm_makes_the_ranks_save_and_gives_143(tmp_path, strategy, send, workers):
    with Launch(tmp_path, acts=RUNNING, strategy=strategy | {"shard_optimizer": True}, workers=workers) as job:
        job.pid(0)
        send(job.process.pid, signal.SIGTERM)
        assert job.ends_within(60) == 143 and "Traceback" not in job.output, job.output
    step = torch.load(tmp_path / "on_exception.ckpt")["global_step"]
    heard = sorted((tmp_path / "exceptions").read_text().splitlines())
    assert step > 0 and heard == [f"{rank} {step} SIGTERMException" for rank in range(2)]


def test_sigterm_gives_143_on_each_node(nodes):
    assert [exits(job) for job in nodes(acts={3: {"step": "terminate"}})] == [143, 143]


@pytest.mark.full
def test_sigterm_between_runs_gives_143(tmp_path):
    with Launch(tmp_path, acts={0: {"between": "stall"}, 1: {"between": "terminate"}}, max_epochs=1) as job:
        assert job.ends_within(40) == 143, job.output


def test_the_parent_of_failed_ranks_does_not_save_its_untrained_weights(tmp_path):
    with Launch(tmp_path, acts={1: {"step": "explode"}}, strategy=FORK) as job:
        assert job.ends_within(60) == 1 and "the kettle is empty" in job.output
    assert not list(tmp_path.glob("*.ckpt"))
    assert (tmp_path / "exceptions").read_text() == "0 0 ProcessRaisedException\n"
