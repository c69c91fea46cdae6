import shutil

import numpy as np
import polars as pl
import pytest
import torch

from lightning_ddpx.meds import LabelWindows, MEDSDataModule, RandomCut, Vocabulary, write_synthetic_cohort
from lightning_ddpx.meds.vocabulary import describe_difference
from tests.meds.folders import real_folder, table, write_folder

ROWS = [(s, hour, code, float(s * hour)) for s in range(1, 7) for hour in range(5) for code in "AB"]
ROWS += [(s, None, "STATIC", None) for s in range(1, 7)]
SPLITS = {"train": [1, 2, 3, 4], "tuning": [5, 6]}


def first_batch(root):
    batch = next(iter(MEDSDataModule(root).train_dataloader()))
    return [batch["subject_id"], vars(batch["a"]), vars(batch["b"])]


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.rename({"subject_id": "patient_id"}),
        lambda t: t.reverse().select(*reversed(t.columns), spare=pl.lit("x")),
        lambda t: t.cast({"subject_id": pl.UInt16, "time": pl.Datetime("ns"), "code": pl.Categorical}),
        lambda t: t.cast({"subject_id": pl.Float64, "time": pl.Datetime("ms"), "code": pl.Binary}),
        lambda t: t.cast({"subject_id": pl.String, "code": pl.Enum(["STATIC", "B", "A"]), "numeric_value": pl.Int16}),
        lambda t: t.sample(fraction=1, shuffle=True, seed=0).with_columns(spare=pl.struct("code")),
        lambda t: t.with_columns(pl.col("time").dt.replace_time_zone("UTC")),
        lambda t: t.with_columns(pl.col("numeric_value").cast(pl.Float64).fill_null(float("nan"))),
    ],
)
def test_other_spellings_give_the_same_batch(tmp_path, change):
    clean = write_folder(tmp_path / "clean", table(ROWS), SPLITS)
    other = write_folder(tmp_path / "other", change(table(ROWS)), SPLITS).rename(tmp_path / "é [1] *")
    (other / "data" / "._0.parquet").write_text("left by macOS")
    (other / "data" / "empty.parquet").write_bytes(as_bytes(table([]), tmp_path))
    pl.DataFrame().write_parquet(other / "data" / "no columns.parquet")
    for stray in ("_SUCCESS", "0.parquet.crc", "_temporary/0.parquet", ".logs/0.parquet", "__MACOSX/0.parquet"):
        (other / "data" / stray).parent.mkdir(exist_ok=True)
        (other / "data" / stray).write_text("left by a tool")
    (other / "data" / "loop").symlink_to(other / "data")
    torch.testing.assert_close(first_batch(other), first_batch(clean), rtol=0, atol=0)


def as_bytes(events, folder):
    events.write_parquet(folder / "scratch")
    return (folder / "scratch").read_bytes()


@pytest.fixture
def said(monkeypatch):
    monkeypatch.setattr("lightning_ddpx.meds.datamodule.rank_zero_info", (lines := []).append)
    return lines


def test_values_are_optional_but_their_absence_is_said(tmp_path, said):
    _, first, _ = first_batch(write_folder(tmp_path, table(ROWS).drop("numeric_value"), SPLITS))
    assert first["code"].any() and not first["numeric_value_mask"].any()
    MEDSDataModule(tmp_path).setup("fit")
    assert said[0].startswith("1 of 1 shards") and "no `numeric_value` column" in said[0]


def test_spread_subjects_mixed_zones_and_a_lopsided_cut_are_said(tmp_path, said):
    write_folder(tmp_path, table(ROWS[:-6]), SPLITS)
    later = table([(1, 9, "A", 1.0), (5, 9, "A", 1.0)]).with_columns(pl.col("time").dt.replace_time_zone("UTC"))
    later.write_parquet(tmp_path / "data/1.parquet")
    MEDSDataModule(tmp_path, views=RandomCut((0, 0), drop_code=0)).setup("fit")
    assert said[0].startswith("2 subjects have events in several shards")
    assert "1.parquet has times with a zone" in said[1]
    assert said[-1] == "The two views of a train pair have a median of 2 and 8 events"


@pytest.mark.parametrize(
    ("events", "splits", "message"),
    [
        (table(ROWS).drop("code"), SPLITS, r"0\.parquet has no `code` column"),
        (table(ROWS).cast({"time": pl.String}), SPLITS, r"0\.parquet: `time` must hold timestamps"),
        (table(ROWS).with_columns(pl.col("subject_id") / 2), SPLITS, "exact 64-bit integers, but holds 0.5"),
        (table(ROWS).with_columns(subject_id=pl.lit(2**24, pl.Float32)), SPLITS, "exact 64-bit integers"),
        (table(ROWS).with_columns(subject_id=pl.lit("P1")), SPLITS, "exact 64-bit integers, but holds 'P1'"),
        (table(ROWS).with_columns(numeric_value=pl.lit("high")), SPLITS, r"0\.parquet cannot be read.*numeric_value"),
        (table([]), SPLITS, "every shard is empty"),
        (table([*ROWS, (1, 1, None, 1.0)]), SPLITS, "`code` is null in 1 rows"),
        (pl.DataFrame({"patient_id": [1], "events": [[{"time": 1}]]}), SPLITS, "nested layout"),
        (table(ROWS), {**SPLITS, "held_out": [2]}, "subject 2 is in two splits, held_out and train"),
        (table(ROWS), {"tuning": [5, 6]}, r"train split is empty.*subject_splits\.parquet"),
        (table(ROWS), {"train": [1, 2]}, r"subject_splits\.parquet, the tuning split has 0 subjects"),
    ],
)
def test_bad_folders_are_named(tmp_path, events, splits, message):
    with pytest.raises(ValueError, match=message):
        MEDSDataModule(write_folder(tmp_path, events, splits))


def test_missing_and_damaged_files_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere does not exist"):
        MEDSDataModule(tmp_path / "nowhere")
    with pytest.raises(ValueError, match="is not a MEDS folder"):
        MEDSDataModule(tmp_path)
    write_folder(tmp_path, table(ROWS), SPLITS)
    shutil.copy(tmp_path / "data/0.parquet", tmp_path / "data/1.parquet")
    with pytest.raises(ValueError, match=r"0\.parquet and .*1\.parquet hold the same events"):
        MEDSDataModule(tmp_path)
    (tmp_path / "data/1.parquet").write_text("cut short")
    with pytest.raises(ValueError, match=r"1\.parquet cannot be read"):
        MEDSDataModule(tmp_path)


def test_what_is_left_out_is_counted_and_said(tmp_path, said):
    rows = [*ROWS, (7, None, "A", 1.0), (8, 1, "A", 1.0), (8, 1, "B", 1.0), (5, 2, "NEW", 1.0), (99, 1, "A", 1.0)]
    data = MEDSDataModule(write_folder(tmp_path, table(rows), {"train": [1, 2, 3, 4, 7, 8, 9], "tuning": [5, 6]}))
    data.setup("fit")
    assert said[0].startswith("1 subjects are in none of") and said[1].endswith("have no events")
    assert said[2] == "train: 7 subjects (3 too short to pair), 4 pairs, 47 events (0 with unknown codes)"
    assert data.counts["tuning"] == {"subjects": 2, "too_short": 0, "pairs": 2, "events": 23, "unknown_code_events": 1}
    with pytest.raises(ValueError, match="the held_out split has 0 subjects"):
        data.test_dataloader()


def test_only_the_train_split_shapes_the_vocabulary(tmp_path):
    plain = MEDSDataModule(write_folder(tmp_path / "a", table(ROWS), SPLITS)).vocabulary
    extra = [(5, 1, "A", 1e6), (6, 1, "NEW", 1.0)]
    leaked = MEDSDataModule(write_folder(tmp_path / "b", table(ROWS + extra), SPLITS)).vocabulary
    assert plain.codes == ("A", "B", "STATIC")
    assert describe_difference(plain, leaked) is None
    assert describe_difference(plain, Vocabulary.from_state_dict(plain.state_dict())) is None
    assert "statistics" in describe_difference(plain, Vocabulary(plain.codes, plain.mean + 1e-3, plain.std))


def test_values_become_winsorised_clipped_z_scores(tmp_path):
    values = [*range(100), 999_999]  # the 1% and 99% quantiles of these 101 are 1 and 99
    rows = [(1, 0, "X", float(value)) for value in values] + [(1, 0, "FLAT", 7.0), (1, 0, "NONE", None)]
    rows += [(9, 0, "X", 60.0), (9, 1, "X", 1e6), (9, 2, "X", None), (9, 3, "FLAT", 7.0), (9, 4, "NONE", 3.0)]
    vocabulary = MEDSDataModule(write_folder(tmp_path, table(ROWS + rows), SPLITS)).vocabulary
    record = LabelWindows(tmp_path, vocabulary).record(-1)
    assert [vocabulary.codes[i - 1] for i in record.code] == ["X", "X", "X", "FLAT", "NONE"]
    np.testing.assert_allclose(record.value, [10 / np.std([1, *range(1, 100), 99]), 4, np.nan, 0, np.nan], rtol=1e-6)


def test_without_a_splits_file_the_folder_names_count(tmp_path, said):
    for name, subjects in (("train", [1, 2, 3, 4]), ("val", [5, 6])):
        (tmp_path / "named/data" / name).mkdir(parents=True)
        table([row for row in ROWS if row[0] in subjects]).write_parquet(tmp_path / "named/data" / name / "0.parquet")
    clean = first_batch(write_folder(tmp_path / "clean", table(ROWS), SPLITS))
    torch.testing.assert_close(first_batch(tmp_path / "named"), clean, rtol=0, atol=0)
    MEDSDataModule(tmp_path / "named").setup("fit")
    assert "splits come from the folder names" in said[0]
    table([(1, 9, "A", 1.0)]).write_parquet(tmp_path / "named/data/val/1.parquet")
    with pytest.raises(ValueError, match=r"train/0\.parquet and .*val/1\.parquet: subject 1 is in two splits"):
        MEDSDataModule(tmp_path / "named")


def test_without_folder_names_a_subjects_split_depends_on_its_id_alone(tmp_path):
    def splits(name, subjects):
        root = write_folder(tmp_path / name, table([(s, h, "A", 1.0) for s in subjects for h in (0, 1)]), None)
        windows = LabelWindows(root, MEDSDataModule(root).vocabulary)
        assert "a stable hash" in windows.cohort.store.notes[0]
        return dict(windows.table.select("subject_id", "split").rows())

    many, few = splits("many", range(-5000, 5000, 10)), splits("few", range(0, 3000, 20))
    assert few.items() <= many.items()
    assert [list(many.values()).count(name) for name in ("tuning", "held_out")] == pytest.approx([100, 100], abs=30)


def test_the_synthetic_cohort_overwrites_nothing(cohort):
    with pytest.raises(FileExistsError):
        write_synthetic_cohort(cohort)


@pytest.mark.parametrize(
    ("name", "subjects", "events", "too_short"),
    [("mimic_iv_demo_meds", 100, 916_166, 0), ("physionet2012_meds", 12_000, 5_264_676, 18)],
)
def test_public_data_sets(name, subjects, events, too_short):
    counts = MEDSDataModule(real_folder(name)).counts.values()
    totals = [sum(split[key] for split in counts) for key in ("subjects", "events", "too_short")]
    assert totals == [subjects, events, too_short]


def test_public_data_sets_in_old_versions():
    assert MEDSDataModule(real_folder("synthetic_meds_0_3_0")).counts["train"]["subjects"] == 70
    with pytest.raises(ValueError, match="nested layout"):
        MEDSDataModule(real_folder("synthetic_meds_0_1_nested"))
