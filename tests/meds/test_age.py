"""A birth is read as the age at a window's end."""

import shutil

import numpy as np
import pytest
import torch

from lightning_ddpx.meds import AroundCode, LabelWindows, MEDSDataModule, RandomCut, RandomSubsets, Vocabulary
from lightning_ddpx.meds.supervised.summaries import summarise_codes
from tests.meds.folders import add_births, table, write_folder, write_labels
from tests.meds.test_encoders import each_encoder
from tests.meds.test_module import module, trainer
from tests.meds.test_windows import events
from tests.oracles import assert_same

pytestmark = pytest.mark.filterwarnings("ignore")
YEAR = 8766
CODES = ["A", "MEDS_BIRTH", "SEX"]
VOCABULARY = Vocabulary(CODES, np.zeros(3), np.array([1.0, 0, 0]), has_age=True)


def as_events(vocabulary):
    return Vocabulary(vocabulary.codes, vocabulary.mean, vocabulary.std)


@pytest.fixture(scope="module")
def born(cohort, tmp_path_factory):
    return add_births(shutil.copytree(cohort, tmp_path_factory.mktemp("born") / "meds"))


@pytest.fixture
def folder(tmp_path):
    rows = [(subject, hour, "A", 1.0) for subject in (1, 2, 3, 4) for hour in range(10)]
    rows += [(1, -70 * YEAR, "MEDS_BIRTH", None), (1, -70 * YEAR, "SEX", None), (2, -30 * YEAR, "MEDS_BIRTH//X", None)]
    rows += [(4, 20 * YEAR, "MEDS_BIRTH", None)]
    labels = write_labels(tmp_path / "labels", [(1, 9, True), (1, 10 * YEAR, True), *((i, 9, True) for i in (2, 3, 4))])
    return write_folder(tmp_path / "meds", table(rows), {"train": [1, 2], "tuning": [3, 4]}), labels


@pytest.mark.parametrize("options", [{}, {"max_events": 1}, {"max_events": 3, "keep": "latest"}, {"lookback_hours": 1}])
def test_each_window_has_the_age_at_its_end_whatever_is_left_out(folder, options):
    batch = events(LabelWindows(folder[0], VOCABULARY, folder[1], **options))
    assert batch["code"].shape[1] <= options.get("max_events", 12)
    assert batch["age_mask"][:, 0].all() and batch["static_mask"][:, 0].all() and batch["age_mask"].sum() == 5
    assert batch["numeric_value"][:, 0].tolist() == pytest.approx([1, 1.5, -1, 0, 0], abs=1e-3)
    assert batch["numeric_value_mask"][:, 0].tolist() == [True, True, True, False, False]  # a later birth is unknown


def test_what_is_stamped_with_the_time_of_birth_is_static(folder):
    batch = events(LabelWindows(folder[0], VOCABULARY, folder[1], lookback_hours=1))
    assert batch["code"][0].tolist() == [2, 3, 1, 1] and batch["static_mask"][0].tolist() == [True, True, False, False]


@each_encoder
def test_encoders_and_summaries_hold_the_age(folder, kind):
    windows = LabelWindows(folder[0], VOCABULARY, folder[1])
    embeddings = kind(4).eval()(windows.collate([windows[row] for row in range(5)])["events"])
    assert embeddings[:, 0].tolist() == pytest.approx([1, 1.5, -1, 0, 0], abs=1e-3)
    assert not torch.allclose(embeddings[2, 1:], embeddings[3, 1:])  # they differ in nothing else
    assert summarise_codes(windows, 1)[:, 7] == pytest.approx([1, 1.5, -1, 0, 0], abs=1e-3)


@pytest.mark.parametrize("views", [RandomCut(), RandomSubsets(), AroundCode("DIAGNOSIS", None, None)])
def test_only_one_view_of_a_pair_knows_the_age(born, views):
    (batch,) = MEDSDataModule(born, views=views, batch_size=999, max_events=8).train_dataloader()
    first, second = (batch[side].numeric_value_mask[batch[side].age_mask] for side in "ab")
    assert (first ^ second).all() and first.any() and second.any()
    assert max(batch[side].days_to_end.max() for side in "ab") <= 2


def test_hours_count_from_the_first_event_after_birth(cohort, born):
    (plain,), (aged,) = (
        MEDSDataModule(root, views=RandomCut((12, 36), "hours", 0), batch_size=999).train_dataloader()
        for root in (cohort, born)
    )
    assert_same(aged["a"].days_to_end[:, 1:], plain["a"].days_to_end, 0)


def test_a_birth_can_be_the_index_event(born):
    data = MEDSDataModule(born, views=AroundCode("MEDS_BIRTH", None, None), batch_size=999)
    assert data.counts["train"]["pairs"] == 48 and next(iter(data.train_dataloader()))["b"].code.shape[1] > 50


def test_a_vocabulary_without_age_reads_a_birth_as_an_event_and_says_so(folder):
    windows = LabelWindows(folder[0], as_events(VOCABULARY), folder[1])
    assert not events(windows)["age_mask"].any() and events(windows)["days_to_end"][0, 0] > 69 * 365
    assert any("cannot see age" in warning for warning in windows.warnings())


def test_new_data_follows_a_model_or_checkpoint_without_age(born, tmp_path):
    older = as_events(MEDSDataModule(born).vocabulary)

    def fit(model_vocabulary, data_vocabulary, steps, ckpt_path=None):
        data = MEDSDataModule(born, batch_size=20, vocabulary=data_vocabulary)
        model, fitter = module(model_vocabulary or data.vocabulary), trainer(max_steps=steps)
        model.configure_optimizers = lambda: torch.optim.SGD(model.parameters(), lr=0.05)
        fitter.fit(model, datamodule=data, ckpt_path=ckpt_path)
        fitter.save_checkpoint(tmp_path / f"{steps}.ckpt")
        return torch.load(tmp_path / f"{steps}.ckpt", weights_only=True)

    fit(older, older, 2)
    expected = fit(older, older, 4)["state_dict"]
    for saved in (fit(None, None, 4, tmp_path / "2.ckpt"), fit(older, None, 4)):
        assert_same(saved["state_dict"], expected)
        assert saved["meds"]["format_version"] == 1 and not saved["meds"]["vocabulary"]["has_age"]
    assert fit(None, None, 1)["meds"]["format_version"] == 2
