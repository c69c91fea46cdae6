"""A ContrastiveModule with other views, another loss or a step of its own."""

import warnings
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import SumMetric

from lightning_ddpx import ClipLoss, InfoNCELoss, MatryoshkaLoss, SupConLoss
from tests.oracles import assert_same, dense_loss, retrieval
from tests.package import ContrastiveModule
from tests.ranks import rank
from tests.trainer.jobs import X, in_batches, override, own, sgd, train_alone, trainer


class Base(ContrastiveModule):
    def __init__(self, micro_batch_size=None, loss=None):
        torch.manual_seed(0)
        super().__init__(loss, sgd, micro_batch_size=micro_batch_size)
        self.encoder = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))

    def view(self, rows, shift=0):
        return self.encoder(X[rows] + shift * X[rows - 1] / 2)

    def encode(self, rows):
        return self.view(rows), self.view(rows, 1)

    def dense(self, rows):
        return dense_loss(self.loss, self.view(rows), self.view(rows, 1))


class Triplets(Base):
    """Only every third row has a negative."""

    def __init__(self, micro_batch_size=None):
        super().__init__(micro_batch_size, MatryoshkaLoss(InfoNCELoss(0.5, True), [3, 2]))

    def encode(self, rows):
        hard = rows[rows % 3 == 0]
        return *super().encode(rows), self.view(hard, 2) if len(hard) else None

    def dense(self, rows):
        return dense_loss(self.loss, self.view(rows), self.view(rows, 1), None, self.view(rows[rows % 3 == 0], 2))


class ByColumns(Triplets):
    def split_batch(self, rows, size):
        columns = {"negatives": (rows[rows % 3 == 0], 2), "a": (rows, 0), "b": (rows, 1)}
        return [{name: (part, shift)} for name, (whole, shift) in columns.items() for part in whole.split(size)]

    def encode(self, batch):
        columns = (
            batch if isinstance(batch, dict) else dict(c for one in self.split_batch(batch, 99) for c in one.items())
        )
        return {name: self.view(*column) for name, column in columns.items()}


class Three(NamedTuple):
    picture: torch.Tensor
    text: torch.Tensor
    others: dict


class Modalities(Base):
    def __init__(self, micro_batch_size=None):
        super().__init__(micro_batch_size, ClipLoss(0.5))
        self.second = ClipLoss(0.5)

    def encode(self, rows):
        return Three(*super().encode(rows), {"sound": self.view(rows, 2), "ids": rows % 5})

    def compute_loss(self, views, rows, formula=nn.Module.__call__):
        sound = formula(self.second, views.picture, views.others["sound"], views.others["ids"])
        return formula(self.loss, views.picture, views.text) + sound

    def dense(self, rows):
        return self.compute_loss(self.encode(rows), rows, dense_loss)


class Barlow(Base):
    def compute_loss(self, views, rows):
        return self.correlate(*self.all_gather_with_grad(views))

    def correlate(self, a, b):
        a, b = ((view - view.mean(0)) / (view.std(0) + 0.1) for view in (a, b))
        return (a.T @ b / len(a) - torch.eye(3)).square().mean()

    def dense(self, rows):
        return self.correlate(*self.encode(rows))


class Queued(Base):
    """As the docs write it."""

    def __init__(self, micro_batch_size=None):
        super().__init__(micro_batch_size, InfoNCELoss(0.5))
        self.register_buffer("queue", X[:24, :3].clone())

    def compute_loss(self, views, rows, formula=nn.Module.__call__):
        loss = formula(self.loss, *views, shared_negatives=self.queue)
        if self.training:
            keys = self.all_gather_with_grad(views[1].detach())
            keys = keys[keys[:, 0].argsort()]  # ranks are dealt their rows in turn, and one process in order
            self.queue = torch.cat([keys, self.queue])[: len(self.queue)]
        return loss

    def dense(self, rows):
        return self.compute_loss(self.encode(rows), rows, dense_loss)


class OwnStep(Base):
    def training_step(self, rows, index):
        return self.loss(*self.encode_batch(rows))


class Classes(Base):
    def __init__(self, micro_batch_size=None):
        super().__init__(micro_batch_size, SupConLoss(0.5))

    def groups(self, rows):
        return rows % 5

    def dense(self, rows):
        return dense_loss(self.loss, torch.cat(self.encode(rows)), self.groups(rows).repeat(2))


class OneView(Classes):
    def encode(self, rows):
        return self.view(rows)

    def dense(self, rows):
        return dense_loss(self.loss, self.view(rows), self.groups(rows))


def fit(kind, micro_batch_size, batch_size):
    model, job, sizes = kind(micro_batch_size), trainer(), []
    model.encoder.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        job.fit(model, DataLoader(range(26), batch_size), DataLoader(range(30, 44), batch_size))
    assert max(sizes) == (micro_batch_size or batch_size)
    assert not [one for one in caught if "collective" in str(one.message) or "no effect" in str(one.message)]
    return model.state_dict(), {key: value for key, value in job.callback_metrics.items() if key.startswith("val_")}


@pytest.mark.rotate
@pytest.mark.parametrize("micro_batch_size", [None, 3])
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("kind", [Triplets, ByColumns, Modalities, Barlow, Queued, OwnStep, Classes, OneView])
def test_it_trains_and_scores_as_one_process(ranks, float64, kind, size, micro_batch_size):
    model, rows = kind(), torch.arange(30, 44)
    weights = train_alone(model, in_batches(range(26), 12), lambda model, _, batches: model.dense(batches[0]))
    model.eval()
    scores = {} if kind is OneView else retrieval(*Base.encode(model, rows), model.groups(rows))
    scores["loss"] = sum(model.dense(part) * len(part) for part in rows.split(12)) / 14
    want = weights, {f"val_{name}": value for name, value in scores.items()}
    assert_same(ranks(size).run(fit, kind, micro_batch_size, 12 // size), [want] * size)


def validate_unpaired():
    model, job = Barlow(), trainer()
    override(model, encode=lambda rows: (model.view(rows), model.view(rows[:2], 1)), compute_loss=lambda *_: X.sum())
    return job.validate(model, own([[torch.arange(2)], [torch.arange(3)]]), verbose=False)[0]


def test_views_that_are_pairs_only_by_chance_get_no_retrieval_scores(ranks):
    assert [list(scores) for scores in ranks(2).run(validate_unpaired)] == [["val_loss"]] * 2


def cross_entropy(a, b):
    return F.cross_entropy(a @ b.T, torch.arange(len(a)))


class Local(nn.Module):
    forward = staticmethod(cross_entropy)


def gathered_by_torch(view):
    parts = [torch.empty_like(view) for _ in range(2)]
    dist.all_gather(parts, view.detach())
    return torch.cat([view, parts[1 - rank()]])


def warnings_of(case, strategy=None):
    model = Base(3 if case.startswith("own") else None, MatryoshkaLoss(Local(), [3]) if case == "nested" else Local())
    hooks = {
        "own, direct": {"training_step": lambda rows, _: ClipLoss(0.5, False)(*model.encode(rows))},
        "own, local": {"training_step": lambda rows, _: cross_entropy(*model.encode_batch(rows))},
        "ported": {"training_step": lambda rows, _: cross_entropy(*model.encode(rows))},
        "stacked": {"encode": lambda rows: Base.encode(model, rows.repeat(2))},
        "torch's gather": {"compute_loss": lambda views, _: cross_entropy(*map(gathered_by_torch, views))},
        "gather in encode": {"encode": lambda rows: model.all_gather_with_grad(Base.encode(model, rows))},
    }
    override(model, **hooks.get(case, {}))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer(strategy).fit(model, DataLoader(range(16), 4))
    return [words for one in caught for words in ("has no effect", "one rank's negatives") if words in str(one.message)]


@pytest.mark.parametrize("strategy", [None, "ddp"])
@pytest.mark.parametrize(
    ("case", "want"),
    [
        ("own, direct", ["has no effect"]),
        *((case, ["one rank's negatives"]) for case in ("plain", "nested", "own, local", "ported", "stacked")),
        *((case, []) for case in ("torch's gather", "gather in encode")),
    ],
)
def test_unused_micro_batches_and_local_negatives_are_warned_of_once(ranks, strategy, case, want):
    assert ranks(2).run(warnings_of, case, strategy) == [want, []]


def test_a_local_loss_is_right_on_one_device(float64):
    assert warnings_of("plain", "auto") == []


class Logging(Base):
    def __init__(self, micro_batch_size):
        super().__init__(micro_batch_size)
        self.seen, self.steps = SumMetric(), []

    def encode(self, rows):
        self.seen.update(len(rows))  # before the encoder, so that every replay comes past it
        self.log("early", float(len(rows)), reduce_fx="sum", on_step=False, on_epoch=True, sync_dist=True)
        a, b = super().encode(rows)
        both = {"on_step": True, "on_epoch": True, "sync_dist": True}
        self.log("rows", float(len(rows)), reduce_fx="sum", **both)
        self.log_dict({"mean": a.mean(), "other": b.mean()}, **both)
        self.log("weighted", a[rows % 2 == 0].mean(), batch_size=int((rows % 2 == 0).sum()), **both)
        self.log("largest", a.max(), reduce_fx=torch.max, **both)
        self.log("seen", self.seen, on_step=False, on_epoch=True)
        return a, b

    def on_train_batch_end(self, *_):
        self.steps.append(dict(self.trainer.callback_metrics))


def fit_and_log(micro_batch_size, strategy, hands):
    model, job = Logging(micro_batch_size), trainer(strategy, max_epochs=1, use_distributed_sampler=False)
    if rank() or strategy is None:  # a synchronised layer makes the rank with fewer chunks encode one again
        model.encoder.register_forward_hook(lambda _, __, out: out + 0 * model.all_reduce_with_grad(out.sum()))
    job.fit(model, own(hands, sized=True))
    return model.steps, dict(job.callback_metrics)


@pytest.mark.parametrize(("size", "strategy"), [(1, "auto"), (2, None)])
def test_what_encode_logs_is_the_same_with_micro_batches(ranks, size, strategy):
    hands = [list(torch.arange(40).split(8)), list(torch.arange(40, 50).split(2))]
    got, want = (ranks(size).run(fit_and_log, micro_batch_size, strategy, hands) for micro_batch_size in (3, None))
    assert_same(got, want)
    assert [got[0][1][name] for name in ("rows_epoch", "early", "seen")] == [30 + 10 * size] * 3


def test_a_metric_that_encode_logs_for_each_step_is_warned_of():
    model = Logging(3)
    override(model, encode=lambda rows: (model.seen(1), model.log("seen", model.seen), Base.encode(model, rows))[2])
    with pytest.warns(UserWarning, match="one chunk's value"):
        trainer("auto", max_steps=1).fit(model, DataLoader(range(8), 8))


@pytest.mark.parametrize(
    ("views", "words"),
    [
        (lambda model, a: (a, a, a.sum()), r"returns\[2\] is a scalar.*compute_loss"),
        (lambda model, a: {"a": a, "queue": X.T.clone()}, r"the same \(4, 64\) tensor for every chunk"),
        (lambda model, a: {"a": a, "Negative": a}, r"returned \['a', 'Negative'\]"),
        (lambda model, a: (a, a @ a.T), r"shape \(3, 3\) for one chunk and \(2, 2\)"),
        (lambda model, a: (a, "text"), r"returns\[1\] must be a tensor.*str"),
        (lambda model, a: (a,) * len(a), "tuple of 2 and a tuple of 3"),
        (lambda model, a: (a,) * 4, "returned .*compute_loss"),
        (lambda model, a: a, r"returned \['Tensor'\].*compute_loss"),
    ],
)
def test_views_that_cannot_be_joined_or_contrasted_are_refused(float64, views, words):
    model = Base(3)
    override(model, encode=lambda rows: views(model, model.view(rows)))
    with pytest.raises((TypeError, ValueError), match=words):
        model.training_step(torch.arange(5), 0)


class Older(Base):
    """Written before these two names meant anything."""

    def encode_batch(self, rows, shift):
        return self.view(rows, shift)

    def encode(self, rows):
        return self.encode_batch(rows, 0), self.encode_batch(rows, 1)

    def compute_loss(self, rows):
        return self.loss(*self.encode(rows))


class OlderWithTwo(Base):
    def compute_loss(self, a, b):
        return self.loss(a, b)

    def training_step(self, rows, index):
        return self.compute_loss(*self.encode(rows))


@pytest.mark.parametrize("kind", [Older, OlderWithTwo])
def test_helpers_of_an_older_subclass_do_not_get_in_the_way(float64, kind):
    loader = DataLoader(range(8), 4)
    with pytest.warns(UserWarning, match="taken for a helper"):
        trainer("auto").fit(older := kind(), loader, loader)
    trainer("auto").fit(plain := Base(), loader)
    assert_same(older.state_dict(), plain.state_dict())


def test_the_default_learning_rate_is_the_documented_one():
    assert {group["lr"] for group in ContrastiveModule().configure_optimizers().param_groups} == {1e-3}
