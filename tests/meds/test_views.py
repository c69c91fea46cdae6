import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy, normalize

from lightning_ddpx import ClipLoss
from lightning_ddpx.meds import (
    AroundCode,
    MEDSContrastiveModule,
    MEDSDataModule,
    PooledEncoder,
    RandomSubsets,
    Vocabulary,
)
from lightning_ddpx.meds.prepare import STATIC
from tests.meds.test_pairs import HOUR, generators, record, records

VOCABULARY = Vocabulary(["ADMIT//ICU", "B", "C", "D", "READMIT"], np.zeros(5), np.ones(5))


@given(records, generators)
def test_windows_around_a_code_hold_exactly_the_events_in_reach(subject, rng):
    views = AroundCode("ADMIT", 10, 5, max_pairs=99, drop_code=0).for_vocabulary(VOCABULARY)
    timed = {row: time // HOUR for row, time in enumerate(subject.time) if time != STATIC}
    admissions = {hour for row, hour in timed.items() if subject.code[row] == 1}
    usable = sorted(hour for hour in admissions if any(hour < other <= hour + 5 for other in timed.values()))
    assert views.count_pairs(subject) == len(usable)
    for pair, index in enumerate(usable):
        before, after = (set(view.rows) for view in views(subject, rng, pair))
        assert before & timed.keys() == {row for row, hour in timed.items() if index - 10 <= hour <= index}
        assert after & timed.keys() == {row for row, hour in timed.items() if index < hour <= index + 5}
        assert sorted([*(before - timed.keys()), *(after - timed.keys())]) == list(range(subject.static_count))


def test_too_many_index_events_take_turns():
    views = AroundCode("ADMIT", None, None, max_pairs=2).for_vocabulary(VOCABULARY)
    subject = record(0, range(7), [1, 1, 1, 1, 1, 1, 2])
    assert views.count_pairs(subject) == 2
    ends = [{views(subject, np.random.default_rng(i), pair)[0].end // HOUR for i in range(50)} for pair in range(2)]
    assert ends == [{0, 1, 2}, {3, 4, 5}]


def test_a_subjects_pairs_are_not_each_others_negatives(cohort):
    data = MEDSDataModule(cohort, views=AroundCode("DIAGNOSIS", max_pairs=3), batch_size=500)
    (batch,) = data.train_dataloader()
    assert batch["subject_id"].unique(return_counts=True)[1].tolist() == [3] * 48
    loss = ClipLoss(0.25, learn_temperature=False)
    model = MEDSContrastiveModule(PooledEncoder(len(data.vocabulary), width=8), data.vocabulary, loss=loss).double()
    a, b = model.encode(batch)
    siblings = (batch["subject_id"][:, None] == batch["subject_id"]).fill_diagonal_(False)
    logits, target = (normalize(a) @ normalize(b).T / 0.25).masked_fill(siblings, -torch.inf), torch.arange(len(a))
    expected = (cross_entropy(logits, target) + cross_entropy(logits.T, target)) / 2
    assert model.loss(a, b, model.groups(batch)).item() == pytest.approx(expected.item(), abs=1e-6)


@given(records, st.sampled_from([0.01, 0.3, 0.5]), generators)
def test_random_subsets_are_disjoint_and_of_the_given_share(subject, share, rng):
    views = RandomSubsets(share, drop_code=0)
    assert views.count_pairs(subject) == (len(subject.time) > 1)
    assume(views.count_pairs(subject))
    first, second = views(subject, rng)
    assert len(first.rows) == len(second.rows) == max(int(share * len(subject.time)), 1)
    assert not set(first.rows) & set(second.rows)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: AroundCode("("), "not a regular expression"),
        (lambda: AroundCode("A", before_hours=0), "before_hours"),
        (lambda: AroundCode("A", max_pairs=0), "max_pairs"),
        (lambda: AroundCode("ICU").for_vocabulary(VOCABULARY), "matches the start of no code"),
        (lambda: RandomSubsets(0.6), "share"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(ValueError, match=message):
        make()
