"""What is wrong with the input is said, and clean input gives no warning."""

import shutil

import numpy as np
import polars as pl
import pytest

from lightning_ddpx.meds import AroundCode, LabelWindows, MEDSDataModule, Vocabulary, write_synthetic_cohort
from tests.meds.folders import real_folder, table, write_folder, write_labels


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    root = write_synthetic_cohort(tmp_path_factory.mktemp("clean"), subjects=200)
    return root, MEDSDataModule(root).vocabulary


def changed(clean, tmp_path, *columns, split="*"):
    for shard in shutil.copytree(clean[0], tmp_path / "meds").glob(f"data/{split}/*.parquet"):
        pl.read_parquet(shard).with_columns(*columns).write_parquet(shard)
    return tmp_path / "meds"


def test_clean_input_gives_none(clean):
    assert MEDSDataModule(clean[0]).warnings == LabelWindows(*clean, clean[0] / "labels").warnings() == []


def test_rows_that_repeat_or_lie_outside_a_subjects_care(tmp_path):
    rows = [(1, -9999, "MEDS_BIRTH", None), (1, -9999, "SEX", None), (1, 5, "A", None), (1, 9, "MEDS_DEATH//ICU", None)]
    root = write_folder(tmp_path / "meds", table(rows), {"train": [1]})
    labels = write_labels(tmp_path / "labels", [(1, hour, True) for hour in (4, 5, 5, 5, 8, 9, 10)])
    vocabulary = Vocabulary(["A", "MEDS_BIRTH", "SEX", "MEDS_DEATH//ICU"], np.zeros(4), np.zeros(4), has_age=True)
    repeated, early, late = LabelWindows(root, vocabulary, labels, drop_repeats=True).warnings()
    assert repeated == "2 label rows repeat another. Each is taken once."
    assert early.startswith("1 of 5 rows lie before") and early.endswith("subject 1 at 2020-01-01 04:00:00.")
    assert late.startswith("2 of 5 rows lie at or after their subject's MEDS_DEATH")


def test_labels_whose_dates_were_not_shifted_with_the_events(clean, tmp_path):
    labels = pl.read_parquet(clean[0] / "labels/outcome/0.parquet")
    labels.with_columns(pl.col("prediction_time").dt.offset_by("10y")).write_parquet(tmp_path / "0.parquet")
    (warning,) = LabelWindows(*clean, tmp_path).warnings()
    assert warning.startswith("200 of 200 rows lie over a year after their subject's last event")


@pytest.mark.parametrize("factor", [18, 1 / 18])
def test_other_units_in_one_split(clean, tmp_path, factor):
    value = pl.col("numeric_value")
    converted = pl.when(code="LAB//3").then(value * factor).otherwise(value).alias("numeric_value")
    root = changed(clean, tmp_path, converted, split="tuning")
    for warnings in (LabelWindows(root, clean[1]).warnings(), MEDSDataModule(root).warnings):
        (warning,) = warnings
        assert (
            warning.startswith("In tuning, values lie far") and "for 1 of the codes: 'LAB//3' has a median" in warning
        )


def test_a_skewed_code_that_has_shrunk_and_a_long_stay_that_skews_another(tmp_path):
    rng = np.random.default_rng(0)
    rows = [(i, hour, "CREATININE", rng.lognormal(4.5, 0.8)) for i in range(60) for hour in (0, 1)]
    rows += [(i, 0, "OUTPUT", 5 + rng.normal()) for i in range(60)] + [(0, 1, "OUTPUT", 0.0)] * 2000
    splits = {"train": range(40), "tuning": range(40, 60)}
    data = MEDSDataModule(write_folder(tmp_path / "a", table(rows), splits))
    assert data.warnings == []
    shrunk = table(rows).filter(code="CREATININE")
    shrunk = shrunk.with_columns(pl.col("numeric_value") / pl.when(subject_id=59).then(1).otherwise(18))
    warnings = LabelWindows(write_folder(tmp_path / "b", shrunk, splits), data.vocabulary).warnings()
    assert len(warnings) == 2 and all("'CREATININE'" in warning for warning in warnings)


def test_mostly_unknown_codes(clean, tmp_path):
    root = changed(clean, tmp_path, pl.col("code").str.replace("LAB", "TEST"), split="held_out")
    (warning,) = LabelWindows(root, clean[1]).warnings()
    assert "% of the events in held_out have codes that the model does not know" in warning


def test_text_that_is_lost(clean, tmp_path):
    text = pl.when(code="GROUP//1").then(pl.lit("yes")).otherwise(pl.col("numeric_value").cast(pl.String))
    root = changed(clean, tmp_path, text.alias("text_value"))
    count = pl.read_parquet(root / "data/*/*.parquet").filter(code="GROUP//1").height
    (warning,) = MEDSDataModule(root).warnings
    assert warning.startswith(f"{count} events have a `text_value`, which is dropped")


def test_the_codes_that_an_index_pattern_matches():
    vocabulary = Vocabulary(["DX//a|b (c)", "DX//apple", "ICU"], np.zeros(3), np.zeros(3))

    def warnings(code):
        return AroundCode(code).for_vocabulary(vocabulary).warnings()

    (warning,) = warnings("DX//a|b (c)")
    assert "matches 2 of the codes: 'DX//a|b (c)', 'DX//apple'." in warning
    assert "matches 1 of the codes: 'DX//a|b (c)'." in warnings(warning.rpartition("write '")[2][:-2])[0]
    assert warnings("ICU") == []


@pytest.mark.parametrize("name", ["eicu_demo_meds", "mimic_iv_demo_meds", "physionet2012_meds"])
def test_real_cohorts_raise_no_false_alarm(name):
    root = real_folder(name)
    data = MEDSDataModule(root)
    warnings = data.warnings + LabelWindows(root, data.vocabulary, min((root / "labels").iterdir())).warnings()
    assert [warning for warning in warnings if "text_value" not in warning and "first clinical" not in warning] == []
