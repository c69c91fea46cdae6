"""On other ranks, or with another batch size, the rest of the epoch holds each remaining sample once."""

from functools import partial

import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler

from lightning_ddpx.data.dealing import Rule
from lightning_ddpx.data.orders import Order
from lightning_ddpx.data.passes import Pass
from tests.oracles import assert_same
from tests.package import CombinedLoader, ModelCheckpoint
from tests.ranks import rank
from tests.resume.jobs import LOADED, Job, Rows, fit
from tests.resume.test_same_ranks import CountsEpochs, Ragged, stateful, stream
from tests.trainer.jobs import Regression, in_batches, train_alone, trainer


class Batches(BatchSampler):
    def __iter__(self):
        yield from super().__iter__()


def distributed(size):
    rows = Rows(40 + 8)
    return DataLoader(rows, size, sampler=DistributedSampler(rows, dist.get_world_size(), rank()))


def shortest(size):
    return CombinedLoader([DataLoader(Rows(41), size, shuffle=True), DataLoader(Rows(20, 41), 1)], "max_size")


LOADERS = {
    "shuffled": lambda size: DataLoader(Rows(41), size, shuffle=True),
    "a sampler": lambda size: DataLoader(Rows(41), size, sampler=CountsEpochs(41)),
    "a batch sampler": lambda size: DataLoader(Rows(41), batch_sampler=Batches(RandomSampler(range(41)), 2, False)),
    "no length": lambda size: DataLoader(Rows(19), batch_sampler=Ragged()),
    "torchdata": lambda size: stateful(Rows(41), size, shuffle=True),
    "DistributedSampler": distributed,
    "two loaders": shortest,
}
SIZES = {"no length": 19, "DistributedSampler": 48, "two loaders": 61}


def train_part(kind, size, start, stop, steps):
    """The rows of each epoch, those that were loaded, and the warnings."""
    options = {"max_steps": steps, "module": partial(Job, plateau=None), "limit_val_batches": 0}
    model, job, said = fit(partial(LOADERS[kind], size), start, seed=steps + 1, **options)
    job.save_checkpoint(stop)
    return model.seen, list(LOADED), said


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("layouts", [((2, 3), (3, 2), (1, 2)), ((1, 3), (3, 1), (2, 1))], ids=["2-3-1", "1-3-2"])
def test_each_sample_comes_once_in_an_epoch_that_moves_twice(ranks, tmp_path, kind, layouts):
    rows, start = {0: [], 1: []}, None
    for number, ((count, size), steps) in enumerate(zip(layouts, (1, 2, -1), strict=True)):
        stop = tmp_path / f"{number}.ckpt"
        for seen, _, said in ranks(count).run(train_part, kind, size, start, stop, steps):
            assert not said
            for epoch, own in seen.items():
                rows[epoch] += own
        start = stop
    want = list(range(SIZES.get(kind, 41)))
    assert sorted(rows[1]) == want
    assert sorted(rows[0]) == want


def test_skipped_samples_are_not_loaded(ranks, tmp_path):
    first = ranks(2).run(train_part, "shuffled", 3, None, tmp_path / "a.ckpt", 4)
    rest = ranks(2).run(train_part, "shuffled", 3, tmp_path / "a.ckpt", tmp_path / "b.ckpt", 6)
    assert all(len(seen[0]) == 12 for seen, _, _ in first)
    assert all(loaded == seen[0] and len(loaded) == 6 for seen, loaded, _ in rest)


def train_plainly(folder, resumes):
    saver = ModelCheckpoint(folder, "stop", every_n_train_steps=1, enable_version_counter=False)
    job = trainer(callbacks=saver, enable_checkpointing=True, max_steps=-1 if resumes else 3)
    model, loader = Regression(0), DataLoader(range(60), 12 // dist.get_world_size())
    job.fit(model, loader, ckpt_path=folder / "stop.ckpt" if resumes else None)
    return model.state_dict()


def test_with_one_global_batch_other_ranks_end_as_one_unbroken_process(ranks, tmp_path, float64):
    ranks(2).run(train_plainly, tmp_path, False)
    want = train_alone(Regression(0), in_batches(range(60), 12))
    assert_same(ranks(3).run(train_plainly, tmp_path, True), [want] * 3)


def train_stream(start, stop, steps):
    model, job, said = fit(stream, start, max_steps=steps, max_epochs=1)
    job.save_checkpoint(stop)
    return model.seen.get(0, []), said


def test_streams_of_other_ranks_begin_their_epoch_again_and_say_so(ranks, tmp_path):
    ranks(3).run(train_stream, None, tmp_path / "a.ckpt", 2)
    (first, said), (second, unsaid) = ranks(2).run(train_stream, tmp_path / "a.ckpt", tmp_path / "b.ckpt", -1)
    assert sorted(first + second) == [*range(8), *range(20, 25)]
    assert len(said) == 1 and "DataLoader is shared out by its own code" in said[0] and not unsaid


@given(st.integers(1, 60), st.lists(st.tuples(st.integers(1, 4), st.integers(1, 5), st.integers(0, 4)), max_size=4))
def test_any_chain_of_layouts_deals_each_item_once(size, parts):
    dealt, items = None, []
    for count, batch_size, steps in [*parts, (3, 2, size)]:
        passes = [
            Pass(Order(range(size), 0, 1), Rule(number, count, batch_size), is_lazy=False, keeps_all=True)
            for number in range(count)
        ]
        for one in passes:
            rest = None if dealt is None else one.go_on(dealt, repeats=False)
            batches = list(one.batches())[0 if rest is None else rest.skip :]
            items += [item for batch in batches[:steps] for item in batch]
            assert rest is None or rest.steps[1] - 1 <= len(batches) <= rest.steps[1]
        dealt = passes[0].dealt_after(steps, 0)
    assert sorted(items) == list(range(size))
