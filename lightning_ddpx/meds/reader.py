"""Read the files of a MEDS folder, of version 0.3.0 or later, into tables of one fixed schema. Nothing here writes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import polars as pl

DATES, NO_ZONE = "dates", "times without a zone"
_SPLIT_FILES = ("subject_splits.parquet", "patient_splits.parquet")
_EXACT_IN_FLOAT = {pl.Float32: 2**24, pl.Float64: 2**53}


def find_shards(root: Path) -> list[Path]:
    if not root.is_dir():
        raise FileNotFoundError(f"The MEDS folder {root} does not exist, or is not a folder.")
    if not (shards := find_parquet(root / "data")):
        raise ValueError(
            f"{root} is not a MEDS folder: there is no .parquet file under {root / 'data'}. "
            "Give the folder that holds data/ and metadata/."
        )
    return shards


def find_parquet(folder: Path) -> list[Path]:
    """Names that begin with `.` or `_` are skipped, as by Arrow and Spark: `._0.parquet`, `_temporary`, `__MACOSX`."""

    def refuse(error: OSError) -> None:
        raise OSError(f"{error.filename} cannot be listed: {error.strerror}.")

    found, seen = [], set()
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True) if folder.is_dir() else ():
        if (real := Path(parent).resolve()) in seen:  # a link that leads back
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if name[0] not in "._")
        found += [Path(parent, name) for name in files if name[0] not in "._" and name.lower().endswith(".parquet")]
    return sorted(found)


def find_splits_file(root: Path) -> Path | None:
    return next((path for name in _SPLIT_FILES if os.path.lexists(path := root / "metadata" / name)), None)


def read_events(path: Path, rows_at_once: int, ids_only: bool = False) -> Iterator[pl.DataFrame]:
    """`subject_id`, `time` (microseconds, null if static), `code` and `numeric_value` (finite or null), in pieces."""
    with _opening(path) as (table, schema, rows):
        if not rows:  # tools often write these without the columns, or without their types
            return
        if "code" not in schema and isinstance(schema.get("events"), pl.List):
            raise ValueError(
                f"{path} has the nested layout from before MEDS 0.2 (one row a patient, with a list of events). "
                "Convert it to MEDS 0.3 or later, which has one row an event."
            )
        _require(path, schema, "time", "code")
        value = pl.col("numeric_value") if "numeric_value" in schema else pl.lit(None)
        value = value.cast(pl.Float64).cast(pl.Float32)  # MEDS's own type, so that a wider one changes nothing
        columns = [
            _microseconds(path, schema, "time"),
            pl.col("code").cast(pl.String),
            pl.when(value.is_finite()).then(value).alias("numeric_value"),
        ]
        for start in range(0, rows, rows_at_once):
            piece = table.slice(start, rows_at_once).select(_id_column(path, schema), *([] if ids_only else columns))
            yield _checked(path, piece.collect(), *([] if ids_only else ["code"]))


def read_subjects(path: Path) -> pl.Series:
    """A file's `subject_id`, and nothing else of it."""
    with _opening(path) as (table, schema, rows):
        if not rows:
            return pl.Series(dtype=pl.Int64)
        return _checked(path, table.select(_id_column(path, schema)).collect())["subject_id"]


def clock_of(path: Path, column: str) -> str | None:
    """`DATES`, `NO_ZONE` or the name of a zone. None if the file holds no time."""
    with _opening(path) as (table, schema, rows):
        if not rows or not table.select(pl.col(column).count()).collect().item():
            return None
        kind = schema[column]
        return (kind.time_zone or NO_ZONE) if isinstance(kind, pl.Datetime) else DATES


def has_zone(clock: str) -> bool:
    return clock not in (DATES, NO_ZONE)


def lacks_values(path: Path) -> bool:
    with _opening(path) as (_, schema, rows):
        return bool(rows) and "numeric_value" not in schema


def read_splits(path: Path) -> pl.DataFrame:
    """`subject_id` and `split`."""
    with _opening(path) as (table, schema, _):
        _require(path, schema, "split")
        return _checked(path, table.select(_id_column(path, schema), pl.col("split").cast(pl.String)).collect())


def read_labels(path: Path) -> pl.DataFrame | None:
    """`subject_id`, `prediction_time` (microseconds) and `boolean_value` (maybe null). None for an empty file."""
    with _opening(path) as (table, schema, rows):
        if not rows:
            return None
        _require(path, schema, "prediction_time")
        value = pl.col("boolean_value") if "boolean_value" in schema else pl.lit(None)
        time = _microseconds(path, schema, "prediction_time")
        value = value.cast(pl.Float64).fill_nan(None).alias("boolean_value")
        labels = _checked(path, table.select(_id_column(path, schema), time, value).collect(), "prediction_time")
    if odd := set(labels["boolean_value"].unique()) - {0, 1, None}:
        raise ValueError(f"{path}: `boolean_value` must hold true or false, but holds {min(odd)}.")
    return labels.cast({"boolean_value": pl.Boolean})


def _id_column(path: Path, schema: pl.Schema) -> pl.Expr:
    # MEDS called it patient_id up to version 0.3.1.
    name = "patient_id" if "patient_id" in schema and "subject_id" not in schema else "subject_id"
    _require(path, schema, name)
    return pl.col(name).alias("subject_id")


def _checked(path: Path, table: pl.DataFrame, *not_null: str) -> pl.DataFrame:
    """The table with its ids as Int64, if that loses nothing."""
    for column in ("subject_id", *not_null):
        if nulls := table[column].null_count():
            raise ValueError(f"{path}: `{column}` is null in {nulls} rows, which MEDS does not allow.")
    given = table["subject_id"]
    ids = (given if given.dtype.is_numeric() else given.cast(pl.String)).cast(pl.Int64, strict=False)
    wrong = ids.is_null()
    if given.dtype.is_numeric() and not given.dtype.is_integer():
        limit = next((limit for kind, limit in _EXACT_IN_FLOAT.items() if given.dtype == kind), 2**63 - 1)
        wrong |= (ids.cast(given.dtype) != given) | (ids.abs() >= limit)
    if wrong.any():
        raise ValueError(
            f"{path}: `subject_id` must hold exact 64-bit integers, but holds {given.filter(wrong)[0]!r} "
            f"as {given.dtype}."
        )
    return table.with_columns(ids)


def _microseconds(path: Path, schema: pl.Schema, name: str) -> pl.Expr:
    if schema[name] == pl.Null:
        return pl.col(name).cast(pl.Int64)
    if schema[name] not in (pl.Datetime, pl.Date):
        raise ValueError(f"{path}: `{name}` must hold timestamps or dates, but holds {schema[name]}.")
    return pl.col(name).dt.epoch("us")


def _require(path: Path, schema: pl.Schema, *columns: str) -> None:
    for column in columns:
        if column not in schema:
            raise ValueError(f"{path} has no `{column}` column. Its columns are: {', '.join(schema)}.")


@contextmanager
def _opening(path: Path) -> Iterator[tuple[pl.LazyFrame, pl.Schema, int]]:
    try:
        table = pl.scan_parquet(path, glob=False, hive_partitioning=False)
        schema = table.collect_schema()
        yield table, schema, table.select(pl.len()).collect().item() if schema else 0
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{path} cannot be read as a MEDS parquet file: {cause}") from error
