"""Every kind of label, from parquet and from CSV as spreadsheets save it."""

from datetime import datetime

import polars as pl
import pytest

from lightning_ddpx.meds import LabelWindows
from tests.meds.folders import table, write_folder, write_labels
from tests.meds.test_windows import ROWS, SPLITS, VOCABULARY

TIMES = [datetime(2020, 1, 2, 0, 30), datetime(2020, 1, 13, 14, 5)]
HEADER = "subject_id,prediction_time,"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("meds"), table(ROWS), SPLITS)


def read(root, folder, text):
    (folder / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return LabelWindows(root, VOCABULARY, folder)


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("boolean_value", [True, False]),
        ("integer_value", [7, -2]),
        ("float_value", [1.234, 2.0]),
        ("categorical_value", ["é, b", "NA"]),
    ],
)
def test_each_kind_is_found_among_spare_columns_in_parquet_and_csv(root, tmp_path, column, values):
    spare = {"boolean_value": None, "integer_value": None, "float_value": float("nan"), "categorical_value": None}
    labels = pl.DataFrame({"subject_id": [1, 2], "prediction_time": TIMES, **spare, column: values})
    labels.write_parquet(tmp_path / "0.parquet")
    labels.write_csv(tmp_path / "0.csv")
    for path in (tmp_path / "0.parquet", tmp_path / "0.csv", tmp_path):  # the copy beside the parquet file is no clash
        windows = LabelWindows(root, VOCABULARY, path)
        assert windows.label_column == column
        assert windows.table.select("prediction_time", column).rows() == list(zip(TIMES, values, strict=True))


def test_kinds_that_clash(root, tmp_path):
    first = pl.read_parquet(write_labels(tmp_path, [(1, 2, True)]) / "0.parquet").with_columns(float_value=2.5)
    first.write_parquet(tmp_path / "0.parquet")
    assert "boolean_value and float_value. The first is taken" in LabelWindows(root, VOCABULARY, tmp_path).notes[-1]
    first.with_columns(subject_id=2, boolean_value=None).write_parquet(tmp_path / "1.parquet")
    with pytest.raises(ValueError, match=r"0\.parquet has `boolean_value` but .*1\.parquet has `float_value`"):
        LabelWindows(root, VOCABULARY, tmp_path)
    first.with_columns(boolean_value=None, integer_value=2.5).write_parquet(tmp_path / "1.parquet")
    with pytest.raises(ValueError, match=r"must hold whole numbers, but holds 2\.5"):
        LabelWindows(root, VOCABULARY, tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffsubject_id,prediction_time,boolean_value\r\n1,1/2/2020 0:30,TRUE\r\n2,1/13/2020 14:05,FALSE\r\n,,\r\n",
        "sep=;\nSubject ID;Prediction Time;Boolean_Value;\n1;02.01.2020 00:30;1;\n\n2;13.01.2020 14:05;0;\n",
        "Deaths, 2020\n\nnote\tboolean_value\tprediction_time\tpatient_id\n"
        "x\tyes\t2020/01/02 12:30 AM\t1\n\tNo\t2020/01/13 2:05 PM\t2",
        '"","subject_id","prediction_time","boolean_value"\n"0", 1.0 , "2020-01-02T00:30:00.000",True\n'
        "1,2,2020-01-13 14:05:00,f",
    ],
)
def test_spellings_of_one_file(root, tmp_path, text):
    assert read(root, tmp_path, text).table[:, :3].rows() == [(1, TIMES[0], True), (2, TIMES[1], False)]


def test_decimal_commas_dates_and_missing_values(root, tmp_path):
    text = "subject_id;prediction_time;float_value\n1;2020-01-02;1,250\n2;2020-01-02;-0,5\n3;2020-01-02;#N/A"
    windows = read(root, tmp_path, text)
    assert windows.table["float_value"].to_list() == [1.25, -0.5, None]
    assert windows.table["prediction_time"][0] == datetime(2020, 1, 2)


def test_offsets_become_utc(tmp_path):
    zoned = table(ROWS).with_columns(pl.col("time").dt.replace_time_zone("UTC"))
    text = HEADER + "boolean_value\n1,2020-01-01T22:00-02:30,1\n2,2020-01-13 14:05Z,0"
    (tmp_path / "labels").mkdir()
    times = read(write_folder(tmp_path / "meds", zoned, SPLITS), tmp_path / "labels", text)
    assert times.table["prediction_time"].dt.replace_time_zone(None).to_list() == TIMES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "boolean_value\n1,1/2/2020 0:30,1", "line 2: .* whether the day or the month comes first"),
        (HEADER + "boolean_value\n1,13/2/2020,1\n2,2/13/2020,1", "whether the day or the month comes first"),
        (HEADER + "boolean_value\n1,1/22/20 0:30,1", "year needs four digits"),
        (HEADER + "boolean_value\n1,43831.5,1", "Write times as"),
        (HEADER + "boolean_value\n1,2020-02-30,1", "line 2: `prediction_time` is '2020-02-30'"),
        (HEADER + "boolean_value\n1,2020-01-02 00:00Z,1\n2,2020-01-02 00:00,1", "some have none"),
        (HEADER + "boolean_value\n\n1.23E+11,2020-01-02,1", "line 3: `subject_id` .* with all its digits"),
        (HEADER + "boolean_value\n1,2020-01-02,maybe", "Write TRUE or FALSE"),
        (HEADER + 'float_value\n1,2020-01-02,"1,250"', "without separators of thousands"),
        (HEADER + "float_value\n1,2020-01-02,1,5", "more cells than the header"),
        (HEADER + "float_value,float_value\n1,2020-01-02,1,5", "two columns named"),
        ("subject_id;prediction_time;float_value\n1;2020-01-02;1.250", "without separators of thousands"),
        ("subject_id\tprediction_time\tfloat_value\n1\t2020-01-02\t1.250", "without separators of thousands"),
        (HEADER + 'note\n1,2020-01-02,x\n1,2020-01-03,"5 tall\n2,2020-01-02,x', "line 3: .* Is a quote left open"),
        (HEADER + "boolean_value\n1,2020-01-02 13:00 AM,1", "Write times as"),
        ("id,time,label\n1,2020-01-02,1", "no header with `subject_id` and `prediction_time`"),
        ((HEADER + "categorical_value\n1,2020-01-02,é").encode("cp1252"), "Save it as CSV UTF-8"),
    ],
)
def test_what_is_unclear_is_refused(root, tmp_path, text, message):
    with pytest.raises(ValueError, match=rf"labels\.csv.*{message}"):
        read(root, tmp_path, text)
