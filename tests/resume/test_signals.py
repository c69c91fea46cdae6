"""A signal at any hook costs no batch, and no bit of the result."""

import os
import signal
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from tests.package import Callback, L, OnExceptionCheckpoint, SIGTERMException, SLURMEnvironment, needs_weight_averaging
from tests.ranks import Ranks, rank
from tests.resume.jobs import Job, Rows, fit, outcome
from tests.resume.test_same_ranks import shuffled, stream
from tests.trainer.jobs import trainer

SHARDED = {"strategy": {"shard_optimizer": True, "backend": "gloo"}}
ACCUMULATING = {"accumulate_grad_batches": 3, "module": partial(Job, norm=True)}


class Send(Callback):
    """The last rank signals itself at that call of the hook, and all do again in every save."""

    def __init__(self, hook, call, number=signal.SIGTERM):
        self.calls_left, self.number = call, number
        setattr(self, hook, self.count)

    def count(self, job, *_, **__):
        self.calls_left -= 1
        if self.calls_left == 0 and job.global_rank == job.world_size - 1:
            os.kill(os.getpid(), self.number)

    def on_save_checkpoint(self, *_):
        os.kill(os.getpid(), self.number)


def terminate_and_go_on(folder, loader, hook, call, options):
    whole, job, _ = fit(loader, **options)
    want, before, models = outcome(whole, job), signal.getsignal(signal.SIGTERM), []

    def module():
        models.append(options.get("module", Job)())
        return models[-1]

    with pytest.raises(SIGTERMException) as stop:
        fit(loader, callbacks=[Send(hook, call), OnExceptionCheckpoint(folder)], **options | {"module": module})
    assert stop.value.code == 143 and signal.getsignal(signal.SIGTERM) is before
    rest, job, said = fit(loader, folder / "on_exception.ckpt", **options)
    rows = [models[0].seen.get(epoch, []) + rest.seen.get(epoch, []) for epoch in range(2)]
    return outcome(rest, job) == want, rows == [whole.seen.get(epoch, []) for epoch in range(2)], said


MOMENTS = [
    ("setup", 1),
    ("on_validation_batch_start", 1),  # the sanity check
    ("on_train_epoch_start", 2),
    ("on_train_batch_start", 2),
    ("on_train_batch_end", 1),
    ("on_before_backward", 4),
    ("on_validation_start", 2),
    ("on_validation_end", 2),
    ("on_train_epoch_end", 1),
    ("on_train_epoch_end", 2),
    ("on_train_end", 1),
]


@pytest.mark.parametrize(("hook", "call"), MOMENTS)
@pytest.mark.parametrize(
    ("size", "loader", "options"),
    [
        (2, stream, SHARDED),
        pytest.param(2, partial(shuffled, 20), ACCUMULATING, marks=pytest.mark.full),
        pytest.param(1, shuffled, {}, marks=pytest.mark.full),
    ],
    ids=["sharded streams", "accumulating", "alone"],
)
def test_sigterm_at_any_hook_ends_with_143_and_a_checkpoint(ranks, tmp_path, size, loader, options, hook, call):
    results = ranks(size).run(terminate_and_go_on, tmp_path, loader, hook, call, options)
    assert results == [(True, True, [])] * size


@pytest.mark.parametrize(("hook", "call"), [("on_train_batch_start", 2), ("on_train_end", 1)])
def test_one_process_stops_too(ranks, tmp_path, hook, call):
    assert ranks(1).run(terminate_and_go_on, tmp_path, shuffled, hook, call, {}) == [(True, True, [])]


@pytest.mark.parametrize(("grace_period", "each_once"), [(25, True), (1e-4, False)])
def test_an_accumulation_is_finished_if_there_is_time_and_otherwise_taken_again(
    ranks, tmp_path, grace_period, each_once
):
    options = ACCUMULATING | {"strategy": {"grace_period": grace_period}}
    results = ranks(2).run(terminate_and_go_on, tmp_path, partial(shuffled, 20), "on_train_batch_start", 1, options)
    assert results == [(True, each_once, [])] * 2


class Averaged(Job):
    def __init__(self):
        super().__init__()
        self.register_buffer("epochs", torch.zeros(()))

    def on_train_epoch_start(self):
        self.epochs += 1

    def configure_callbacks(self):
        return L.callbacks.WeightAveraging()


@needs_weight_averaging
@pytest.mark.parametrize(("hook", "call"), [("on_validation_start", 2), ("on_train_batch_end", 6)])
def test_ranks_do_not_stop_while_their_weights_are_swapped_for_an_average(ranks, tmp_path, hook, call):
    results = ranks(2).run(terminate_and_go_on, tmp_path, shuffled, hook, call, {"module": Averaged})
    assert results == [(True, True, [])] * 2


def terminate_a_test(folder):
    job = trainer(callbacks=[Send("on_validation_end", 1), OnExceptionCheckpoint(folder)], enable_checkpointing=True)
    with pytest.raises(SIGTERMException):
        job.validate(Job(), DataLoader(Rows(4)), verbose=False)


def test_sigterm_in_an_evaluation_does_not_replace_a_fits_checkpoint(ranks, tmp_path):
    (tmp_path / "on_exception.ckpt").write_text("hours of work")
    ranks(2).run(terminate_a_test, tmp_path)
    assert (tmp_path / "on_exception.ckpt").read_text() == "hours of work"


def requeue_and_go_on(folder, hook, call, options):
    size = dist.get_world_size()
    variables = {"NTASKS": size, "NTASKS_PER_NODE": size, "PROCID": rank(), "LOCALID": rank(), "NODEID": 0, "JOB_ID": 7}
    variables = {f"SLURM_{name}": str(value) for name, value in variables.items()} | {"PATH": str(folder)}
    want = outcome(*fit(shuffled, **options)[:2])
    with mock.patch.dict(os.environ, variables | {"SLURM_JOB_NAME": "job"}):
        options = options | {"default_root_dir": folder}
        plugins = partial(SLURMEnvironment, auto_requeue=True)
        signalled = fit(shuffled, callbacks=[Send(hook, call, signal.SIGUSR1)], plugins=plugins(), **options)
        resumed = fit(shuffled, seed=7, plugins=plugins(), **options)  # Lightning finds the checkpoint
    return outcome(*signalled[:2]) == want, outcome(*resumed[:2]) == want, resumed[0].seen != signalled[0].seen


@pytest.mark.parametrize(
    ("size", "hook", "call"), [(2, "on_before_backward", 2), (2, "on_validation_start", 2), (1, "on_after_backward", 2)]
)
def test_slurms_signal_saves_between_steps_and_requeues_once(tmp_path, size, hook, call):
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/called\n')
    (tmp_path / "scontrol").chmod(0o755)
    workers = Ranks(size)  # their own, since Lightning leaves SLURM's address in the environment
    try:
        assert workers.run(requeue_and_go_on, tmp_path, hook, call, SHARDED) == [(True, True, True)] * size
    finally:
        workers.stop()
    assert (tmp_path / "called").read_text() == "requeue 7\n"
    assert torch.load(tmp_path / "hpc_ckpt_1.ckpt", weights_only=True)["global_step"] >= 2
