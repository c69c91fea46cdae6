"""The rounds of a step, as docs/design.md counts them."""

import contextlib
import gc
import time
from unittest import mock

import pytest
import torch

from lightning_ddpx import ClipLoss, NTXentLoss, SigLipLoss
from lightning_ddpx.comm.control import Control
from tests.package import LambdaCallback
from tests.ranks import TIMEOUT_SECONDS, rank
from tests.trainer.jobs import Validated, X, deal, override, own, trainer

FETCH, LOSSES = "deferred: fetching a training batch", "deferred: the end of training_step"
SYNC, PAIRS, LOGS = "the gradient sync", "a contrastive loss or metric", "self.log(sync_dist=True)"
PLAIN = [FETCH, LOSSES, SYNC]
STEPS = 6


@contextlib.contextmanager
def noting_rounds():
    """Yields the list of their names, which grows."""
    names, send = [], Control._send

    def noted(control, started):
        names.append(f"deferred: {started.call.name}" if control.has_deferred else started.call.name)
        send(control, started)

    with mock.patch.object(Control, "_send", noted):
        yield names


class Job(Validated):
    def __init__(self, loss=None, has_groups=False, has_buffer=False, skips=False, logs_in=()):
        super().__init__()
        self.loss, self.has_groups, self.skips = loss and loss(), has_groups, skips
        if has_buffer:
            self.register_buffer("scale", torch.ones(1))
        override(self, **dict.fromkeys(logs_in, self.log_two))

    def log_two(self, *_):
        self.log_dict({"one": 1.0, "other": 2.0 * rank()}, sync_dist=True)

    def training_step(self, rows, index):
        self.log("rows", float(len(rows)), sync_dist=True)
        if self.loss is not None:
            a, b = self.body(X.to(self.device)[rows]), self.body(X.to(self.device)[rows + 1])
            return self.loss(a, b, rows % 3 if self.has_groups else None)
        return None if self.skips and rank() else super().training_step(rows, index)


def name_rounds(job=None, strategy=None, counts=(STEPS, STEPS), hook="on_train_batch_end", **options):
    """Of the last step but one, since the ranks wait for the vote on an epoch's last batches."""
    gc.collect()  # while an earlier test's table lives, no call is routine
    ends = []
    with noting_rounds() as names:
        note = LambdaCallback(**{hook: lambda *_: ends.append(len(names))})
        fit = trainer(strategy, callbacks=note, max_epochs=1, num_sanity_val_steps=0, **options).fit
        fit(Job(**job or {}), own(deal(counts)), own(deal(counts)))
    return names[ends[-3] : ends[-2]]


CASES = [
    ({}, PLAIN),
    ({"job": {"has_buffer": True}}, PLAIN),
    ({"job": {"logs_in": ["on_train_batch_start"]}}, [FETCH, LOGS, LOGS, LOSSES, SYNC]),
    ({"strategy": {"shard_optimizer": True}, "gradient_clip_val": 1}, PLAIN),
    ({"job": {"loss": ClipLoss, "has_groups": True, "has_buffer": True}}, [FETCH, PAIRS, LOSSES, SYNC]),
    ({"job": {"loss": SigLipLoss}}, [FETCH, PAIRS, LOSSES, SYNC]),
    ({"job": {"loss": NTXentLoss}}, [FETCH, PAIRS, LOSSES, SYNC]),
    ({"job": {"logs_in": ["on_before_optimizer_step", "on_train_batch_end"]}}, [LOGS, *PLAIN]),
]


@pytest.mark.rotate
@pytest.mark.parametrize(("settings", "rounds"), CASES)
def test_a_regular_step_waits_in_one_round_and_a_loss_in_another(ranks, backend, settings, rounds):
    settings = settings | {"strategy": settings.get("strategy", {}) | {"backend": backend}}
    assert ranks(2).run(name_rounds, **settings) == [rounds] * 2


@pytest.mark.parametrize(("settings", "rounds"), [CASES[0], CASES[3], CASES[4]])
def test_nccl_adds_no_round(gpus, settings, rounds):
    assert gpus(2).run(name_rounds, accelerator="cuda", **settings) == [rounds] * 2


def test_buffers_add_no_round_under_accumulation(ranks):
    found = ranks(2).run(name_rounds, {"has_buffer": True}, counts=(10, 10), accumulate_grad_batches=3)
    assert found == [PLAIN] * 2


@pytest.mark.parametrize(
    ("settings", "rounds"),
    [({"counts": (STEPS, 1)}, 4), ({"job": {"skips": True}}, 5), ({"hook": "on_validation_batch_end"}, 2)],
)
def test_other_steps_have_this_many_rounds(ranks, settings, rounds):
    assert list(map(len, ranks(2).run(name_rounds, **settings))) == [rounds] * 2


def run_ahead(backend, folder):
    """In the third step, rank 1 starts only after rank 0's forward, and has its loss only after rank 0's backward."""

    def meet(name, leader):
        if model.global_step == 2 and rank() == 0 and leader:
            (folder / name).touch()
        deadline = time.monotonic() + TIMEOUT_SECONDS / 4
        while model.global_step == 2 and rank() == 1 and not leader and not (folder / name).exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def end_forward(*_):
        meet("forward", leader=True)
        meet("backward", leader=False)

    gc.collect()
    model = Job()
    override(model, on_train_batch_end=lambda *_: meet("forward", leader=False))
    model.head.register_forward_hook(end_forward)
    model.body[0].weight.register_hook(lambda _: meet("backward", leader=True))
    trainer({"backend": backend, "bucket_size_mb": 25}, max_epochs=1).fit(model, own(deal((5, 5))))
    return model.global_step


def test_a_rank_runs_its_forward_and_its_backward_without_waiting_for_a_vote(ranks, backend, tmp_path):
    assert ranks(2).run(run_ahead, backend, tmp_path) == [5, 5]
