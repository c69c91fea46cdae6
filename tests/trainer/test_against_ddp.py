"""A script that works under ddp gives a result at least as right, or stops with an error that names the setting."""

import random
from collections import Counter
from dataclasses import dataclass

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, SequentialSampler, WeightedRandomSampler

from lightning_ddpx import RankError
from tests.oracles import assert_same
from tests.package import DDPStrategy
from tests.rotation import seeds
from tests.trainer.jobs import X, own, train_alone, trainer
from tests.trainer.written_for_ddp import KeepsItsIterator, Listed, Neighbours, Recorded

SAMPLERS = {
    "sequential": lambda rows, size: {"batch_size": size},
    "shuffled": lambda rows, size: {"batch_size": size, "shuffle": True},
    "weighted": lambda rows, size: {"batch_size": size, "sampler": WeightedRandomSampler([1] * rows, rows, False)},
    "neighbours": lambda rows, size: {"batch_size": size, "sampler": Neighbours(rows)},
    "own": lambda rows, size: {"batch_size": size, "sampler": DistributedSampler(range(rows))},
    "batches": lambda rows, size: {"batch_sampler": Listed(SequentialSampler(range(rows)), size, False)},
}
IDIOMS = ["plain", "raw", "raw_with_grad", "labels", "by_rank", "world_size", "batch_norm"]


@dataclass
class Script:
    ranks: int
    rows: int
    size: int
    sampler: str
    kind: type
    workers: int
    idiom: str

    @classmethod
    def draw(cls, seed):
        draw = random.Random(seed)
        ranks, size, sampler = draw.choice([2, 3]), draw.randint(2, 4), draw.choice(list(SAMPLERS))
        kind, workers = draw.choice([(DataLoader, 0)] * 3 + [(DataLoader, 1), (KeepsItsIterator, 0)])
        script = cls(ranks, draw.randint(1, 4 * ranks * size), size, sampler, kind, workers, IDIOMS[seed % len(IDIOMS)])
        has_lone_rows = script.idiom == "batch_norm" and -(-script.rows // ranks) % size == 1  # then ddp fails too
        return cls.draw(seed + 100 * len(IDIOMS)) if has_lone_rows else script

    def loader(self):
        options = SAMPLERS[self.sampler](self.rows, self.size)
        return self.kind(range(self.rows), num_workers=self.workers, **options)


def strategy(uneven):
    return DDPStrategy() if uneven is None else {"uneven": uneven}


def fit(script, uneven):
    model = Recorded(script.idiom)
    torch.manual_seed(0)
    try:
        trainer(strategy(uneven), limit_val_batches=0).fit(model, script.loader())
    except Exception as error:
        return None, str(error)
    return model.seen, dict(model.named_parameters())


def replay_under_ddp(idiom, hands):
    model = Recorded(idiom)
    trainer(DDPStrategy(), max_epochs=1, limit_val_batches=0).fit(model, own(hands))
    return dict(model.named_parameters())


def real_batches(results):
    """For each step. A filler has a copy of an earlier rank's batch."""
    steps = zip(*([batch for epoch in seen for batch in epoch] for seen, _ in results), strict=True)
    return [{step.index(batch): torch.tensor(batch) for batch in step} for step in steps]


@pytest.mark.parametrize("seed", seeds(210, usual=21))
def test_training_holds_the_standard(ranks, seed):
    script = Script.draw(seed)
    pool = ranks(script.ranks)
    stock, padded, ours = (pool.run(fit, script, uneven) for uneven in (None, "pad", "auto"))
    assert all(seen for seen, _ in stock), stock
    assert_same(padded, stock)

    if ours[0][0] is None:
        assert script.rows < script.ranks * script.size, ours  # only an epoch of one step gives no warning
        assert all('uneven="pad"' in message for _, message in ours)
        pool.stop()
        return
    for epoch in range(2):
        assert {row for seen, _ in ours for batch in seen[epoch] for row in batch} == set(range(script.rows))
    if script.idiom == "plain" and script.sampler != "own":
        steps = real_batches(ours)
        uses = Counter(row for step in steps for batch in step.values() for row in batch.tolist())
        assert uses == dict.fromkeys(range(script.rows), 2)
        train_alone(want := Recorded(seed=0), steps, epochs=1)
        assert_same([weights for _, weights in ours], [dict(want.named_parameters())] * script.ranks)
    elif script.idiom not in ("plain", "batch_norm"):
        hands = [[torch.tensor(batch) for epoch in seen for batch in epoch] for seen, _ in ours]
        assert_same([weights for _, weights in ours], pool.run(replay_under_ddp, script.idiom, hands))


def validate(script):
    try:
        return trainer().validate(Recorded(script.idiom), script.loader(), verbose=False)[0]
    except RankError as error:
        return str(error)


@pytest.mark.parametrize("seed", seeds(210, usual=21))
def test_evaluation_counts_each_sample_once(ranks, seed):
    script = Script.draw(seed)
    results = ranks(script.ranks).run(validate, script)
    if isinstance(results[0], str):
        assert script.rows < script.ranks * script.size, results
        assert all('uneven="pad"' in message for message in results)
        ranks(script.ranks).stop()
    else:
        want = {"count": script.rows, "mean": X[: script.rows, 0].mean().item()}
        assert results == [pytest.approx(want)] * script.ranks
