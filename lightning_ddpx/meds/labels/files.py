"""Find and read one task's label files, parquet or CSV, whichever kind of value they hold."""

from dataclasses import dataclass
from pathlib import Path

import polars as pl

from lightning_ddpx.meds.labels.spreadsheets import read_spreadsheet
from lightning_ddpx.meds.reader import checked, clock_in, find_files, id_column, microseconds, opening, require

BOOLEAN, INTEGER, FLOAT, CATEGORICAL = "boolean_value", "integer_value", "float_value", "categorical_value"
VALUE_TYPES = {BOOLEAN: pl.Boolean, INTEGER: pl.Int64, FLOAT: pl.Float64, CATEGORICAL: pl.String}
_SPREADSHEETS = (".csv", ".tsv")


@dataclass(frozen=True)
class LabelFile:
    table: pl.DataFrame  # `subject_id`, `prediction_time` in microseconds, and the first of `filled`
    clock: str
    filled: list[str]  # the value columns that hold anything


def find_label_files(labels: Path) -> list[Path]:
    """A folder's parquet files. CSV files beside them are most often copies, and count only where there are none."""
    if not labels.exists():
        raise FileNotFoundError(f"The labels {labels} do not exist.")
    return [labels] if labels.is_file() else find_files(labels) or find_files(labels, _SPREADSHEETS)


def read_labels(path: Path) -> LabelFile | None:
    """None for a file without rows."""
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise ValueError(f"{path} is a workbook. Save its sheet as CSV UTF-8.")
    if path.suffix.lower() in _SPREADSHEETS:
        return _labels_in(path, read_spreadsheet(path))
    with opening(path) as (table, schema, rows):
        wanted = [name for name in schema if name in ("subject_id", "patient_id", "prediction_time", *VALUE_TYPES)]
        if rows:
            require(path, schema, "prediction_time")
        return _labels_in(path, table.select(wanted).collect()) if rows else None


def read_subjects(path: Path) -> pl.Series:
    """A file's `subject_id`. Nothing else is read of a parquet file."""
    if path.suffix.lower() in _SPREADSHEETS:
        return read_spreadsheet(path)["subject_id"]
    with opening(path) as (table, schema, rows):
        if not rows:
            return pl.Series(dtype=pl.Int64)
        return checked(path, table.select(id_column(path, schema)).collect())["subject_id"]


def _labels_in(path: Path, given: pl.DataFrame) -> LabelFile | None:
    if given.is_empty():
        return None
    given = given.fill_nan(None)  # pandas fills spare columns with NaN
    columns = id_column(path, given.schema), microseconds(path, given.schema, "prediction_time")
    table = checked(path, given.select(columns), "prediction_time")
    filled = [name for name in VALUE_TYPES if name in given.columns and given[name].count()]
    if filled:
        table = table.with_columns(_typed(path, given[filled[0]]))
    return LabelFile(table, clock_in(given.schema["prediction_time"]), filled)


def _typed(path: Path, values: pl.Series) -> pl.Series:
    if values.name == CATEGORICAL or (values.name == INTEGER and values.dtype.is_integer()):
        return values.cast(VALUE_TYPES[values.name])
    numbers = values.cast(pl.Float64, strict=False)
    is_valid, wanted = {
        BOOLEAN: ((numbers == 0) | (numbers == 1), "true or false"),
        INTEGER: (numbers.is_finite() & (numbers == numbers.round()), "whole numbers"),
        FLOAT: (numbers.is_finite(), "finite numbers"),
    }[values.name]
    if len(wrong := values.filter(values.is_not_null() & ~is_valid.fill_null(False))):
        raise ValueError(f"{path}: `{values.name}` must hold {wanted}, but holds {wrong[0]!r}.")
    return values if values.name == FLOAT and values.dtype.is_float() else numbers.cast(VALUE_TYPES[values.name])
