"""What a checkpoint holds, who else can read it, and what is said where a resume cannot be exact."""

import pickle
import random
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Sampler

from lightning_ddpx.data.randomness import pack, set_state, state_of, unpack
from lightning_ddpx.trainer.private.versions import RESTART_STAGES
from tests.meds.folders import disk_of
from tests.package import (
    VERSION,
    WEIGHTS_ONLY,
    EarlyStopping,
    L,
    LambdaCallback,
    OnExceptionCheckpoint,
    StochasticWeightAveraging,
    needs_weight_averaging,
)
from tests.ranks import rank
from tests.resume.jobs import Counting, Job, Rows, SaveEverywhere, Stateless, fit, outcome
from tests.resume.test_same_ranks import shuffled
from tests.trainer.jobs import Regression, trainer

BATCH_END = ["on_train_batch_end"]


def stop_and_go_on(folder, reason):
    def stop(job, *_):
        job.should_stop = job.global_step == 6

    whole = fit(shuffled)
    options = {"max_steps": 6} if reason == "max_steps" else {"callbacks": [LambdaCallback(on_train_batch_end=stop)]}
    _, job, _ = fit(shuffled, **options)
    job.save_checkpoint(folder / "after.ckpt")
    model, job, said = fit(shuffled, folder / "after.ckpt", seed=7)
    return outcome(model, job) == outcome(*whole[:2]), said


@pytest.mark.parametrize("reason", ["max_steps", "should_stop"])
def test_an_epoch_that_was_cut_short_goes_on_from_a_checkpoint_saved_after_the_fit(ranks, tmp_path, reason):
    assert ranks(2).run(stop_and_go_on, tmp_path, reason) == [(True, [])] * 2


def one_batch_at_a_time(folder):
    want, path = outcome(*fit(shuffled)[:2]), None
    for number in range(8):
        stop = LambdaCallback(on_train_batch_end=lambda job, *_: setattr(job, "should_stop", True))
        model, job, _ = fit(shuffled, path, seed=number, callbacks=[stop])
        job.save_checkpoint(path := folder / f"{number}.ckpt")
    return outcome(model, job) == want


def test_a_run_in_parts_of_one_batch_is_the_unbroken_one(ranks, tmp_path):
    assert all(ranks(2).run(one_batch_at_a_time, tmp_path))


class OneSchedule(Job):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


ENDINGS = {
    "early stopping": (lambda: EarlyStopping("val_loss", min_delta=1e9, patience=1), {}),
    "early stopping before min_epochs": (
        lambda: EarlyStopping("val_loss", min_delta=1e9, patience=1),
        {"min_epochs": 3},
    ),
    "early stopping in the first epoch": (lambda: EarlyStopping("val_loss", stopping_threshold=1e9), {}),
    "an average": (lambda: L.callbacks.WeightAveraging(), {}),
    "SWA": (lambda: StochasticWeightAveraging(0.01, swa_epoch_start=2, device=None), {}),
}


def restart_at_the_end(folder, ending):
    callback, options = ENDINGS[ending]
    options = options | {"max_epochs": 4, "module": OneSchedule}
    saver = SaveEverywhere(folder, ["on_train_epoch_end"])
    want = outcome(*fit(shuffled, callbacks=[callback(), saver], **options)[:2])
    return [
        outcome(*fit(shuffled, path, callbacks=[callback()], **options)[:2])[0] == want[0] for path in saver.paths[-2:]
    ]


@pytest.mark.parametrize(
    "ending", [pytest.param(one, marks=needs_weight_averaging if one == "an average" else ()) for one in ENDINGS]
)
def test_a_job_that_is_killed_after_its_last_checkpoint_ends_as_it_would_have(ranks, tmp_path, ending):
    results = ranks(2).run(restart_at_the_end, tmp_path, ending)
    assert results == [[True] * (1 if "first epoch" in ending else 2)] * 2


class OwnDropout(Job):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)


class OwnNoise(Rows):
    def __init__(self):
        super().__init__(13)
        self.transforms = [{"rng": random.Random(0)}]


class Unrepeatable(Sampler):
    orders = random.Random(0)  # not the instance's, so no checkpoint finds it

    def __len__(self):
        return 13

    def __iter__(self):
        return iter(self.orders.sample(range(13), 13))


class Collects(Job):
    def on_train_epoch_end(self):
        torch.stack([torch.tensor(row) for row in self.seen.get(self.current_epoch, [])])


class ChangesAfterValidation(Job):
    def on_validation_end(self):
        self.head.bias.data += 1


class Opaque(Counting):
    def state_dict(self):
        return super().state_dict() | {"rows": self.rows}


class LateGenerator:
    rng = None

    def __call__(self, samples):
        self.rng = self.rng or random.Random(0)
        return torch.stack(samples)


class CountsPasses(Stateless):
    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        return super().__iter__()


class Named(Rows):
    def __init__(self):
        super().__init__(13)
        self.files = [f"{row}.png" for row in range(13)]


class ShufflesFiles(Job):
    def on_train_epoch_start(self):
        random.shuffle(self.trainer.train_dataloader.dataset.files)


DOUBTS = {
    "LateGenerator has a random generator": (lambda: shuffled(collate_fn=LateGenerator()), {}, 1),
    "CountsPasses counts something": (lambda: DataLoader(CountsPasses(), 2), {}, 3),
    "dataset.files was shuffled in place": (lambda: DataLoader(Named(), 2), {"module": ShufflesFiles}, 1),
    "would not load with weights_only=True": (lambda: DataLoader(Opaque((8, 8)), 2), {}, 1),
    "DataLoader has no state_dict": (lambda: DataLoader(Stateless(), 2), {}, 1),
    "OwnDropout has a random generator of its own": (shuffled, {"module": OwnDropout}, 1),
    "OwnNoise has a random generator of its own": (lambda: DataLoader(OwnNoise(), 2), {}, 1),
    "does not repeat the order": (lambda: DataLoader(Rows(13), 2, sampler=Unrepeatable()), {}, 1),
    "without any batch its end has failed": (shuffled, {"module": Collects}, 3),
    "before the module's on_validation_end": (shuffled, {"module": ChangesAfterValidation}, 5),
}


def resume_in_doubt(folder, words):
    loader, options, number = DOUBTS[words]
    saver = SaveEverywhere(folder, [*BATCH_END, "on_validation_end"])
    fit(loader, callbacks=[saver], **options)
    _, job, said = fit(loader, saver.paths[number + (number < 5)], **options)
    return job.current_epoch, said


@pytest.mark.parametrize("words", DOUBTS)
def test_a_resume_that_cannot_be_exact_says_so_once_and_goes_on(ranks, tmp_path, words):
    (epoch, said), (_, unsaid) = ranks(2).run(resume_in_doubt, tmp_path, words)
    assert epoch == 2 and len(said) == 1 and words in said[0] and not unsaid


class Swaps(Job):
    def on_validation_start(self):
        self.head.bias.data += 1


def resume_from_swapped_weights(folder):
    fit(shuffled, callbacks=[saver := SaveEverywhere(folder, ["on_validation_epoch_start"])], module=Swaps)
    return fit(shuffled, saver.paths[1], module=Swaps)[2]


def test_a_checkpoint_of_swapped_weights_says_so(ranks, tmp_path):
    (said,), unsaid = ranks(2).run(resume_from_swapped_weights, tmp_path)
    assert "a hook had changed the weights" in said and not unsaid


class SkipsByItself(Sampler):
    def __init__(self, start):
        self.start = start

    def __len__(self):
        return 12

    def __iter__(self):
        return iter(range(self.start, 12))


def resume_by_itself(folder, shared):
    def loader(start):
        return DataLoader(Rows(12), 2, sampler=SkipsByItself(start))

    options = {"max_epochs": 1, "use_distributed_sampler": shared}
    fit(partial(loader, 0), callbacks=[saver := SaveEverywhere(folder, BATCH_END)], **options)
    return fit(partial(loader, 8 if shared else 4), saver.paths[1], **options)[0].seen[0]


@pytest.mark.parametrize(("shared", "want"), [(True, [[8, 9], [10, 11]]), (False, [list(range(4, 12))] * 2)])
def test_a_sampler_that_resumes_by_itself_is_not_skipped_twice(ranks, tmp_path, shared, want):
    assert ranks(2).run(resume_by_itself, tmp_path, shared) == want


def in_order():
    return DataLoader(Rows(16), 2)


def resume_edited(folder, edit):
    fit(in_order, callbacks=[saver := SaveEverywhere(folder, BATCH_END)], max_epochs=1)
    checkpoint = torch.load(saver.paths[1], weights_only=True)
    assert checkpoint["ddpx"]["version"] == 1 and len(pickle.dumps(checkpoint["ddpx"])) < 2 * 55_000
    if edit == "older":
        del checkpoint["ddpx"]
    elif edit == "newer":
        checkpoint["ddpx"]["version"] = 2
    elif edit == "counters":
        progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
        progress["current"] = progress["total"] = dict.fromkeys(progress["current"], 0)
    torch.save(checkpoint, path := folder / f"edited by {rank()}.ckpt")
    if edit == "ddp":
        job = trainer("ddp", max_epochs=1)
        job.fit(Job(plateau=None), in_order(), ckpt_path=path, **WEIGHTS_ONLY)
        return job.global_step
    return fit(in_order, path, max_epochs=1)[0].seen[0]


# Resuming in its own way, Lightning 2.4 does not count the batch at whose end it saved.
STEPS_LEFT = 2 if VERSION >= RESTART_STAGES else 3


@pytest.mark.parametrize(
    ("edit", "want"),
    [
        (None, [8, 10, 12, 14]),
        ("older", list(range(0, 4 * STEPS_LEFT, 2))),
        ("counters", list(range(0, 16, 2))),
        ("ddp", 2 + STEPS_LEFT),
    ],
)
def test_checkpoints_stay_ordinary(ranks, tmp_path, edit, want):
    assert ranks(2).run(resume_edited, tmp_path, edit)[0] == want
    if edit == "ddp":
        ranks(2).stop()


def test_a_later_format_is_refused(ranks, tmp_path):
    assert all("has format 2" in error for error in ranks(2).errors(resume_edited, tmp_path, "newer"))


def resume_apart(folder, second):
    fit(in_order, callbacks=[saver := SaveEverywhere(folder, BATCH_END)])
    path = {"another": saver.paths[2], "none": None, "missing": folder / "elsewhere.ckpt"}[second]
    job = trainer(callbacks=OnExceptionCheckpoint(folder, "rescue"), enable_checkpointing=True)
    job.fit(Job(plateau=None), in_order(), ckpt_path=path if rank() else saver.paths[1])


@pytest.mark.parametrize(
    ("second", "words"),
    [
        ("another", "but rank 1 has restored step 3"),
        ("none", "but rank 1 has no checkpoint"),
        ("missing", "elsewhere.ckpt"),
    ],
)
def test_ranks_that_would_resume_apart_stop_with_the_reason_and_save_nothing(ranks, tmp_path, second, words):
    assert all(words in error for error in ranks(2).errors(resume_apart, tmp_path, second))
    assert not (tmp_path / "rescue.ckpt").exists()


class Fails(Job):
    def on_before_backward(self, loss):
        if self.global_step == 6 and self.global_rank == 1 and not self.trainer.ckpt_path:
            raise ValueError("the kettle is empty")


def fail_or_go_on(folder, path):
    model, _, said = fit(in_order, path, module=Fails, callbacks=[OnExceptionCheckpoint(folder)])
    return model.seen, said


def test_a_checkpoint_after_a_failure_resumes_at_the_failed_batch_and_says_what_it_lacks(ranks, tmp_path):
    ranks(2).errors(fail_or_go_on, tmp_path, None)
    (first, said), (second, _) = ranks(2).run(fail_or_go_on, tmp_path, tmp_path / "on_exception.ckpt")
    assert (first, second) == ({1: [8, 10, 12, 14]}, {1: [9, 11, 13, 15]})
    assert len(said) == 1 and "without the generators and loaders of rank 1" in said[0]


class OwnShard(Counting):
    def state_dict(self):
        return super().state_dict() | {"shard": rank()}


def fail_or_go_on_streaming(folder, kind, path):
    loader = partial(DataLoader, kind((16, 16)), 2)
    return fit(loader, path, module=Fails, callbacks=[OnExceptionCheckpoint(folder)], max_epochs=1)[0].seen[0]


@pytest.mark.parametrize(("kind", "counts"), [(Counting, [4, 4]), (OwnShard, [4, 16])])
def test_after_a_failure_rank_zeros_loader_state_serves_all_only_if_theirs_were_alike(ranks, tmp_path, kind, counts):
    ranks(2).errors(fail_or_go_on_streaming, tmp_path, kind, None)
    rows = ranks(2).run(fail_or_go_on_streaming, tmp_path, kind, tmp_path / "on_exception.ckpt")
    assert list(map(len, rows)) == counts and not set(rows[0]) & set(rows[1])


def test_a_full_disk_leaves_the_earlier_checkpoint_whole(ranks, tmp_path):
    ranks(1).run(save_twice, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["hpc_ckpt_1.ckpt"]
    assert torch.load(tmp_path / "hpc_ckpt_1.ckpt", weights_only=True)["global_step"] == 4


def save_twice(folder):
    job = trainer()
    job.fit(Regression(), DataLoader(range(8), 4))
    job.save_checkpoint(folder / "hpc_ckpt_1.ckpt")
    with disk_of(1000), pytest.raises(OSError, match=r"cannot write .*hpc_ckpt_1\.ckpt"):
        job.save_checkpoint(folder / "hpc_ckpt_1.ckpt")


GENERATORS = {
    random.Random: lambda one: one.gauss(0, 1),
    np.random.RandomState: lambda one: one.randn(),
    np.random.default_rng: lambda one: one.random(),
    lambda seed: np.random.Generator(np.random.Philox(seed)): lambda one: one.random(),
    lambda seed: torch.Generator().manual_seed(seed): lambda one: torch.randn(1, generator=one).item(),
}


@given(st.sampled_from(list(GENERATORS)), st.integers(0, 2**32 - 1), st.integers(0, 5))
def test_a_packed_state_goes_on_with_the_same_numbers(tmp_path_factory, make, seed, draws):
    path, draw, first, second = tmp_path_factory.getbasetemp() / "state", GENERATORS[make], make(seed), make(1)
    for _ in range(draws):
        draw(first)
    torch.save(pack(state_of(first)), path)
    set_state(second, unpack(torch.load(path, weights_only=True)))
    assert [draw(second) for _ in range(3)] == [draw(first) for _ in range(3)]
