import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from lightning_ddpx.meds import MEDSDataModule, RandomCut
from lightning_ddpx.meds.batch import collate
from lightning_ddpx.meds.cohort import Record
from lightning_ddpx.meds.pairs import GlobalBatchSampler
from lightning_ddpx.meds.prepare import STATIC
from lightning_ddpx.meds.views import View, thin

HOUR = 3_600_000_000
quick = settings(derandomize=True, deadline=None, max_examples=100)


def record(static, hours, codes=None):
    time = np.array([STATIC] * static + [hour * HOUR for hour in sorted(hours)], np.int64)
    code = np.arange(len(time)) % 5 + 1 if codes is None else np.array(codes)
    return Record(time, code, np.full(len(time), np.nan, np.float32))


records = st.builds(record, st.integers(0, 4), st.lists(st.integers(-50, 50), max_size=30))
cuts = st.sampled_from([{}, {"between": (0, 0)}, {"between": (1, 1)}, {"between": (12, 36), "unit": "hours"}])
generators = st.integers(0, 99).map(np.random.default_rng)


@quick
@given(records, cuts, st.sampled_from([0, 0.2, 0.9]), generators)
def test_views_are_disjoint_ordered_and_never_empty(subject, cut, drop_code, rng):
    views = RandomCut(drop_code=drop_code, **cut)
    assert views.count_pairs(subject) == (len(set(subject.time) - {STATIC}) > 1)
    assume(views.count_pairs(subject))
    first, second = views(subject, rng)
    assert len(first.rows) and len(second.rows) and not set(first.rows) & set(second.rows)
    assert all(time <= first.end for time in subject.time[first.rows])
    assert all(time == STATIC or first.end < time <= second.end for time in subject.time[second.rows])
    if not drop_code:
        assert len(first.rows) + len(second.rows) == len(subject.time)


def test_cuts_cover_their_range_and_a_birth_does_not_stretch_it():
    def ends(views, hours):
        return {views(record(0, hours), np.random.default_rng(i))[0].end // HOUR for i in range(300)}

    assert ends(RandomCut((12, 36), "hours"), range(48)) == set(range(12, 36))
    assert ends(RandomCut(), [-500_000, *range(20)]) == set(range(4, 14))


def test_whole_codes_are_dropped_at_the_given_rate():
    subject = record(0, [0] * 2000 + [1], [*range(1, 1001), *range(1, 1001), 1])
    first, _ = RandomCut(drop_code=0.2)(subject, np.random.default_rng(0))
    counts = np.bincount(subject.code[first.rows])
    assert set(counts) == {0, 2} and 760 < (counts == 2).sum() < 840


@quick
@given(records, st.integers(1, 20), generators)
def test_thinning_keeps_order_and_static_rows(subject, limit, rng):
    subject.value[:] = np.arange(len(subject.time))
    view = thin(View(subject, np.arange(len(subject.time)), 0), limit, rng)
    rows = view.record.value[view.rows]
    assert len(rows) == min(limit, len(subject.time)) and (np.diff(rows) > 0).all()
    assert (rows < subject.static_count).sum() == min(limit, subject.static_count)


def test_batch_fields():
    subject = record(1, [0, 6, 18], [4, 1, 2, 3])
    subject.value[2] = 1.5
    batch = collate([View(subject, np.arange(4), 24 * HOUR), View(subject, np.array([1, 3]), 18 * HOUR)])
    assert batch.code.tolist() == [[4, 1, 2, 3], [1, 3, 0, 0]]
    assert batch.numeric_value.tolist() == [[0, 0, 1.5, 0], [0, 0, 0, 0]]
    assert batch.numeric_value_mask.nonzero().tolist() == [[0, 2]]
    assert batch.static_mask.nonzero().tolist() == [[0, 0]]
    assert batch.time_delta_days.tolist() == [[0, 0, 0.25, 0.5], [0, 0.75, 0, 0]]
    assert batch.days_to_end.tolist() == [[0, 1, 0.75, 0.25], [0.75, 0, 0, 0]]


@quick
@given(st.integers(1, 40), st.integers(2, 12), st.integers(1, 6), st.integers(0, 3))
def test_ranks_together_hold_the_batches_of_one_process(size, batch_size, world_size, epoch):
    def steps(rank, world_size):
        sampler = GlobalBatchSampler(size, batch_size, rank=rank, world_size=world_size, seed=1, training=True)
        sampler.set_epoch(epoch)
        assert len(list(sampler)) == len(sampler)
        return list(sampler)

    alone = steps(0, 1)
    assert sorted(key for step in alone for key in step) == [(epoch, i) for i in range(size)]
    for whole, *shares in zip(alone, *(steps(rank, world_size) for rank in range(world_size)), strict=True):
        assert [key for share in shares for key in share] == whole
        assert max(map(len, shares)) - min(map(len, shares)) <= 1


def epochs(loader, count=2):
    result = []
    for epoch in range(count):
        loader.sampler.set_epoch(epoch)
        result.append([[batch["subject_id"], vars(batch["a"]), vars(batch["b"])] for batch in loader])
    return result


def test_persistent_workers_change_nothing(cohort):
    alone, helped = (epochs(MEDSDataModule(cohort, batch_size=20, num_workers=n).train_dataloader()) for n in (0, 2))
    torch.testing.assert_close(helped, alone, rtol=0, atol=0)


def test_training_views_follow_epoch_and_seed_but_validation_views_stay(cohort):
    data = MEDSDataModule(cohort)
    torch.testing.assert_close(*epochs(data.val_dataloader()), rtol=0, atol=0)
    pairs, reseeded = data.train_dataloader().dataset, MEDSDataModule(cohort, seed=1).train_dataloader().dataset
    views = [source[[(epoch, 0)]]["a"].code.tolist() for source, epoch in [(pairs, 0), (pairs, 1), (reseeded, 0)]]
    assert views[0] != views[1] and views[0] != views[2]
    first, second = epochs(data.train_dataloader())
    assert first[0][0].tolist() != second[0][0].tolist()


@pytest.mark.parametrize(
    "bad", [{"between": (0.8, 0.2)}, {"between": (12, 36)}, {"between": (0.5,)}, {"unit": "days"}, {"drop_code": 1}]
)
def test_bad_views(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        RandomCut(**bad)


@pytest.mark.parametrize("bad", [{"batch_size": 1}, {"batch_size": 2.5}, {"max_events": 0}, {"num_workers": -1}])
def test_bad_data_settings(cohort, bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        MEDSDataModule(cohort, **bad)
