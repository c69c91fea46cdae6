import numpy as np
import polars as pl
import pytest
import torch

from lightning_ddpx.meds import LabelWindows, MEDSDataModule, Vocabulary
from lightning_ddpx.meds.supervised.summaries import summarise_codes
from tests.meds.folders import real_folder, table, write_folder, write_labels

VOCABULARY = Vocabulary(["A", "B", "STATIC"], np.zeros(3), np.array([1.0, 1.0, 0.0]))
ROWS = [(1, None, "STATIC", None), (1, 0, "A", 1.0), (1, 2, "A", -2.0), (1, 2, "NEW", 0.0), (1, 3, "A", 0.5)]
ROWS += [(1, 5, "B", None), (2, None, "STATIC", None), (3, 4, "B", 3.0)]
SPLITS = {"train": [1], "tuning": [2], "held_out": [3]}


@pytest.fixture
def root(tmp_path):
    return write_folder(tmp_path / "meds", table(ROWS), SPLITS)


def events(windows):
    return vars(windows.collate([windows[row] for row in range(len(windows))])["events"])


def test_each_label_row_sees_the_events_up_to_and_including_its_time(root, tmp_path):
    labels = [(3, 1, True), (1, 2, True), (2, 9, False), (1, -1, False), (1, 2, True)]
    windows = LabelWindows(root, VOCABULARY, write_labels(tmp_path / "labels", labels))
    assert windows.table["subject_id"].to_list() == [1, 1, 1, 2, 3]
    assert windows.table["split"].to_list() == ["train"] * 3 + ["tuning", "held_out"]
    assert events(windows)["code"].tolist() == [[3, 0, 0], [3, 1, 1], [3, 1, 1], [3, 0, 0], [0, 0, 0]]
    assert (events(windows)["days_to_end"][1] * 24).tolist() == pytest.approx([0, 2, 0])
    assert windows.count() == {"rows": 5, "empty": 1, "thinned": 0, "events": 10, "unknown_code_events": 2}


def test_without_labels_each_subject_is_one_window(root):
    windows = LabelWindows(root, VOCABULARY)
    assert [time and time.hour for time in windows.table["prediction_time"]] == [5, None, 4]
    assert events(windows)["code"].tolist() == [[3, 1, 1, 1, 2], [3, 0, 0, 0, 0], [2, 0, 0, 0, 0]]
    assert LabelWindows(root, VOCABULARY, splits=["tuning"]).table["subject_id"].to_list() == [2]


def test_later_events_do_not_even_shift_the_thinning(tmp_path):
    labels = write_labels(tmp_path / "labels", [(1, 49, True)])
    short, long = (
        LabelWindows(
            write_folder(tmp_path / str(hours), table([(1, hour, "A", hour / 50) for hour in range(hours)]), SPLITS),
            VOCABULARY,
            labels,
            max_events=10,
        )
        for hours in (50, 90)
    )
    assert events(long)["code"].shape == (1, 10) and long.count()["thinned"] == 1
    torch.testing.assert_close(events(long), events(short), rtol=0, atol=0)
    np.testing.assert_array_equal(summarise_codes(long, 9), summarise_codes(short, 9))


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.rename({"subject_id": "patient_id"}).with_columns(integer_value=None, float_value=float("nan")),
        lambda t: t.cast({"subject_id": pl.Int32, "prediction_time": pl.Datetime("ns"), "boolean_value": pl.Float64}),
        lambda t: t.reverse().select(*reversed(t.columns)),
    ],
)
def test_other_spellings_of_labels(root, tmp_path, change):
    clean = write_labels(tmp_path / "labels", [(1, 2, True), (2, 0, False)])
    change(pl.read_parquet(clean / "0.parquet")).write_parquet(tmp_path / "é.parquet")
    expected = LabelWindows(root, VOCABULARY, clean).table
    assert LabelWindows(root, VOCABULARY, tmp_path / "é.parquet").table.equals(expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.with_columns(subject_id=77), r"1\.parquet has labels for 1 subjects .* such as 77"),
        (lambda t: t.drop("prediction_time"), r"1\.parquet has no `prediction_time` column"),
        (lambda t: t.with_columns(prediction_time=None), r"1\.parquet: `prediction_time` is null"),
        (lambda t: t.with_columns(boolean_value=2), r"1\.parquet: `boolean_value` must hold true or false"),
        (lambda t: t, r"0\.parquet and .*1\.parquet both label subject 1"),
    ],
)
def test_bad_labels_are_named(root, tmp_path, change, message):
    labels = write_labels(tmp_path / "labels", [(1, 2, True)])
    change(pl.read_parquet(labels / "0.parquet")).write_parquet(labels / "1.parquet")
    with pytest.raises(ValueError, match=message):
        LabelWindows(root, VOCABULARY, labels)


def retyped(tmp_path, event_time, label_time):
    """Events at 0, 10 and 20 h of the second day and at 20 h of the first; a label at 10 h of the second."""
    rows = table([(1, hour, "A", 1.0) for hour in (20, 24, 34, 44)]).with_columns(event_time(pl.col("time")))
    path = write_labels(tmp_path / "labels", [(1, 34, True)]) / "0.parquet"
    pl.read_parquet(path).with_columns(label_time(pl.col("prediction_time"))).write_parquet(path)
    return write_folder(tmp_path / "meds", rows, SPLITS), VOCABULARY, path


def naive(time):
    return time


def dated(time):
    return time.dt.date()


def tokyo(time):
    return time.dt.replace_time_zone("Asia/Tokyo")


def tokyo_in_utc(time):
    return tokyo(time).dt.convert_time_zone("UTC")


@pytest.mark.parametrize(
    ("event_time", "label_time", "hours_to_end"),
    [
        (tokyo, tokyo, [14, 10, 0]),
        (tokyo_in_utc, tokyo, [14, 10, 0]),
        (dated, naive, [34]),
        (dated, dated, [24, 0, 0, 0]),
        (naive, dated, [4, 0]),
    ],
)
def test_no_type_of_time_lets_later_events_in(tmp_path, event_time, label_time, hours_to_end):
    windows = LabelWindows(*retyped(tmp_path, event_time, label_time))
    assert (events(windows)["days_to_end"][0] * 24).tolist() == pytest.approx(hours_to_end)
    assert any("once its day is over" in note for note in windows.notes) == (hours_to_end == [34])
    given = pl.read_parquet(tmp_path / "labels/0.parquet")["prediction_time"]
    given = given.cast(pl.Datetime("us")) if label_time is dated else given
    assert windows.table["prediction_time"].equals(given, check_dtypes=True)


@pytest.mark.parametrize("times", [(tokyo, naive), (naive, tokyo), (dated, tokyo), (tokyo, dated)])
def test_a_zone_on_one_side_only_is_refused(tmp_path, times):
    with pytest.raises(ValueError, match=r"labels/0\.parquet has .* but .*data/0\.parquet has .* both a zone"):
        LabelWindows(*retyped(tmp_path, *times))


def test_a_subject_that_only_the_splits_file_lists_gets_no_row(tmp_path):
    root = write_folder(tmp_path / "meds", table(ROWS[:-1]), SPLITS)
    labels = write_labels(tmp_path / "labels", [(1, 2, True), (3, 9, False)])
    for splits in (None, ["train", "held_out"]):
        with pytest.raises(ValueError, match="1 subjects that have no row in the MEDS folder's data, such as 3"):
            LabelWindows(root, VOCABULARY, labels, splits=splits)
    assert LabelWindows(root, VOCABULARY, labels, splits=["train"]).table["subject_id"].to_list() == [1]
    assert LabelWindows(root, VOCABULARY).table["subject_id"].to_list() == [1, 2]


def test_another_splits_label_files_are_read_only_if_they_label_this_one(root, tmp_path):
    write_labels(tmp_path / "labels/train", [(1, 2, True)])
    write_labels(tmp_path / "labels/held_out/redrawn", [(1, 3, True)])
    pl.DataFrame({"subject_id": [3]}).write_parquet(tmp_path / "labels/held_out/0.parquet")
    (tmp_path / "labels/held_out/1.parquet").write_text("sealed")
    windows = LabelWindows(root, VOCABULARY, tmp_path / "labels", splits=["train"])
    assert len(windows) == 2 and "1.parquet cannot be read, and is left out" in windows.notes[-1]
    with pytest.raises(ValueError, match="no `prediction_time` column"):
        LabelWindows(root, VOCABULARY, tmp_path / "labels", splits=["held_out"])


def test_a_folder_without_the_values_of_training_is_said(root, tmp_path):
    bare = write_folder(tmp_path / "bare", table(ROWS).with_columns(numeric_value=None), SPLITS)
    assert "trained with numeric values" in LabelWindows(bare, VOCABULARY).notes[-1]
    assert not LabelWindows(root, VOCABULARY).notes


def test_missing_labels_and_a_foreign_vocabulary_are_refused(root, tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere do not exist"):
        LabelWindows(root, VOCABULARY, tmp_path / "nowhere")
    with pytest.raises(ValueError, match="There are no labels"):
        LabelWindows(root, VOCABULARY, write_labels(tmp_path / "empty", []))
    with pytest.raises(ValueError, match="None of the codes"):
        LabelWindows(root, Vocabulary(["OTHER"], np.zeros(1), np.ones(1)))


def test_summaries_of_each_code(root):
    windows = LabelWindows(root, VOCABULARY)
    a, b, static = summarise_codes(windows, 9)[0].reshape(3, 7).tolist()
    assert a == pytest.approx([1, np.log(4), -0.5 / 3, -2, 1, 1, 0.5])
    assert b == static == pytest.approx([1, np.log(2), 0, 0, 0, 0, 0])
    assert summarise_codes(windows, 1)[0].tolist() == a


@pytest.mark.parametrize("task", ["short_LOS", "icu_mortality_first_24h"])
def test_the_mimic_labels_see_what_a_join_does(task):
    root = real_folder("mimic_iv_demo_meds")
    labels = pl.concat(
        pl.read_parquet(path, columns=["subject_id", "prediction_time"])
        for path in (root / "labels" / task).rglob("*.parquet")
    )
    everything = pl.concat(pl.read_parquet(p, columns=["subject_id", "time"]) for p in root.glob("data/*/*.parquet"))
    known = labels.join(everything, on="subject_id").filter(
        (pl.col("time") <= pl.col("prediction_time")).fill_null(True)
    )
    counts = LabelWindows(root, MEDSDataModule(root).vocabulary, root / "labels" / task).count()
    assert (counts["rows"], counts["events"]) == (labels.height, known.height)


def test_a_look_back_keeps_the_static_events_and_the_last_hours(root, tmp_path):
    windows = LabelWindows(
        root, VOCABULARY, write_labels(tmp_path / "labels", [(1, 4, True), (1, 9, True)]), lookback_hours=2
    )
    assert events(windows)["numeric_value"].tolist() == [[0, -2, 0.5], [0, 0, 0]]
    assert windows.count() == {"rows": 2, "empty": 0, "thinned": 0, "events": 5, "unknown_code_events": 1}
    assert "1 rows have no event within lookback_hours=2." in windows.warnings()
    assert summarise_codes(windows, 1)[0].tolist() == pytest.approx([1, np.log(3), -0.75, -2, 0.5, -2, 0.5])


def test_the_latest_events_are_kept_with_the_static_ones(root, tmp_path):
    windows = LabelWindows(
        root, VOCABULARY, write_labels(tmp_path / "labels", [(1, 4, True)]), max_events=3, keep="latest"
    )
    assert events(windows)["code"].tolist() == [[3, 1, 1]] and events(windows)["numeric_value"].tolist() == [
        [0, -2, 0.5]
    ]


@pytest.mark.parametrize("bad", [{"keep": "last"}, {"lookback_hours": 0}, {"lookback_hours": "2d"}])
def test_bad_windows(root, bad):
    with pytest.raises(ValueError, match=f"{next(iter(bad))} must be"):
        LabelWindows(root, VOCABULARY, **bad)
