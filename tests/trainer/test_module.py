import random
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_ddpx.functional import seed_generators
from tests.oracles import assert_same, dense_loss, gradients, retrieval
from tests.package import ContrastiveModule
from tests.ranks import rank
from tests.trainer.jobs import X, in_batches, own, sgd, train_alone, trainer


class Twins(ContrastiveModule):
    def __init__(self, micro_batch_size=None, middle=nn.Identity):
        torch.manual_seed(0)
        super().__init__(optimizer=sgd, micro_batch_size=micro_batch_size)
        self.encoder = nn.Sequential(nn.Linear(4, 6), middle(), nn.Tanh(), nn.Linear(6, 3))

    def encode(self, rows):
        return self.encoder(X[rows]), self.encoder(X[rows] + X[rows - 1] / 2)

    def groups(self, rows):
        return rows % 11

    def dense(self, _, batches):
        rows = torch.cat(list(batches.values()))
        return dense_loss(self.loss, *self.encode(rows), self.groups(rows))


def fit(strategy, batch_size, micro_batch_size, train, val):
    model, job = Twins(micro_batch_size), trainer(strategy)
    job.fit(model, DataLoader(range(train), batch_size), DataLoader(range(30, 30 + val), batch_size))
    return model.state_dict(), {key: value for key, value in job.callback_metrics.items() if key.startswith("val_")}


def fit_alone(train, val):
    model = Twins()
    weights = train_alone(model, in_batches(range(train), 12), Twins.dense)
    rows = torch.arange(30, 30 + val)
    scores = retrieval(*model.encode(rows), model.groups(rows))
    scores["loss"] = sum(model.dense(0, batch) * len(batch[0]) for batch in in_batches(rows, 12)) / val
    return weights, {f"val_{name}": value for name, value in scores.items()}


@pytest.mark.rotate
@pytest.mark.parametrize("micro_batch_size", [None, 3])
@pytest.mark.parametrize(("size", "train", "val"), [(1, 29, 17), (2, 31, 13), (3, 26, 2), (3, 34, 25)])
def test_it_trains_and_scores_as_one_process(ranks, options, size, train, val, micro_batch_size):
    assert_same(ranks(size).run(fit, options, 12 // size, micro_batch_size, train, val), [fit_alone(train, val)] * size)


def test_it_works_on_one_device_without_a_process_group():
    assert_same(fit("auto", 12, None, 29, 17), fit_alone(29, 17))


def fit_under_ddp():
    model, job = Twins(), trainer("ddp", use_distributed_sampler=False)
    train, val = (
        [[rows[:5] for rows in batches], [rows[5:] for rows in batches]]
        for batches in (torch.arange(24).split(12), torch.arange(30, 54).split(12))
    )
    job.fit(model, own(train, sized=True), own(val, sized=True))
    return model.state_dict(), {key: value for key, value in job.callback_metrics.items() if key.startswith("val_")}


def test_it_works_under_stock_ddp(ranks):
    assert_same(ranks(2).run(fit_under_ddp), [fit_alone(24, 24)] * 2)


def test_micro_batches_replay_dropout_and_keep_no_activations():
    rows, saved = torch.arange(20), []
    chunked, plain = Twins(8, nn.Dropout), Twins(None, nn.Dropout)
    torch.manual_seed(1)
    with torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one.shape) or one, lambda one: one):
        views = chunked.predict_step(rows, 0)
    chunked.loss(*views).backward()
    torch.manual_seed(1)
    dense_loss(plain.loss, *map(torch.cat, zip(*map(plain.encode, rows.split(8)), strict=True))).backward()
    assert_same(gradients(chunked), gradients(plain))
    assert not any(shape.numel() for shape in saved)


def norm():
    return nn.BatchNorm1d(6)


def fit_with_batch_norm(hands):
    model = Twins(3, norm)
    trainer(sync_batchnorm=True, max_epochs=1).fit(model, own(hands))
    return model.state_dict()


def test_synchronised_batch_norm_spans_the_ranks_chunks_even_if_their_numbers_differ(ranks):
    def loss(model, *_):
        chunks = [torch.tensor(rows) for rows in ([0, 1, 2, 10, 11], [3, 4, 5], [6, 7])]
        views = map(torch.cat, zip(*map(model.encode, chunks), strict=True))
        return dense_loss(model.loss, *views, model.groups(torch.cat(chunks)))

    want = train_alone(Twins(None, norm), [None], loss, epochs=1)
    assert_same(ranks(2).run(fit_with_batch_norm, [[torch.arange(8)], [torch.arange(10, 12)]]), [want, want])


def test_accumulation_and_batch_norm_are_each_warned_of_once():
    with pytest.warns(UserWarning) as caught:
        trainer("auto", accumulate_grad_batches=2).fit(Twins(4, norm), DataLoader(range(32), 8))
    messages = [str(one.message) for one in caught if "micro_batch_size" in str(one.message)]
    assert len(messages) == 2 and "adds no negatives" in messages[0] and "batch norm" in messages[1]


@dataclass(frozen=True)
class Frozen:
    rows: torch.Tensor
    names: list
    weight: float


class Named(NamedTuple):
    first: Frozen
    second: dict


def test_batches_of_any_shape_are_split_by_rows():
    batch = Named(Frozen(torch.arange(3), ["a", "b", "c"], 0.5), {"pair": (X[:3], None), "scale": torch.tensor(2)})
    _, last = Twins().split_batch(batch, 2)
    assert (last.first.rows.tolist(), last.first.names, last.first.weight) == ([2], ["c"], 0.5)
    assert_same(last.second, {"pair": (X[2:3], None), "scale": torch.tensor(2)})
    with pytest.raises(ValueError, match=r"batch\[0\] has 3, batch\[1\] has 2.*split_batch"):
        Twins().split_batch((X[:3], X[:2]), 2)
    with pytest.raises(TypeError, match=r"batch\['graph'\] is a object.*split_batch"):
        Twins().split_batch({"graph": object()}, 2)


class OnlyEncode(ContrastiveModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(4, 4)

    def encode(self, rows):
        return self.encoder(X[rows]), X[rows]


def test_a_subclass_needs_only_encode():
    torch.manual_seed(0)
    model, loader = OnlyEncode(), DataLoader(range(64), 16)
    job = trainer("auto", max_epochs=30)
    (before,) = job.validate(model, loader, verbose=False)
    job.fit(model, loader)
    _, after = job.test(model, [loader, loader], verbose=False)
    assert (
        after["test_loss/dataloader_idx_1"] < before["val_loss"]
        and after["test_mrr/dataloader_idx_1"] > before["val_mrr"]
    )


def fit_then_score_on_one_device(strategy):
    trainer().fit(model := Twins(), DataLoader(range(29), 6))
    if rank() == 0:
        return trainer(strategy, devices=1).validate(model, DataLoader(range(30, 47), 12), verbose=False)[0]
    return None


@pytest.mark.parametrize("strategy", ["auto", None])
def test_one_device_works_alone_after_several(ranks, strategy):
    want = {name: torch.as_tensor(value).item() for name, value in fit_alone(29, 17)[1].items()}
    assert ranks(2).run(fit_then_score_on_one_device, strategy)[0] == pytest.approx(want, abs=1e-10)


class Noisy(Twins):
    def encode(self, rows):
        a, b = super().encode(rows)
        return a * (random.random() + np.random.rand()), b + torch.randn(b.shape, generator=self.generator)


def test_micro_batches_replay_every_global_generator_and_refuse_others():
    def step(model, chunks, generator=None):
        seed_generators(1)
        model.generator = generator
        model.loss(*map(torch.cat, zip(*(model.predict_step(rows, 0) for rows in chunks), strict=True))).backward()
        return gradients(model), random.random(), np.random.rand()

    rows = torch.arange(20)
    assert_same(step(Noisy(8), [rows]), step(Noisy(), rows.split(8)))
    with pytest.raises(RuntimeError, match="views then differed"):
        step(Noisy(8), [rows], torch.Generator())
