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
    if not (shards := find_files(root / "data")):
        raise ValueError(
            f"{root} is not a MEDS folder: there is no .parquet file under {root / 'data'}. "
            "Give the folder that holds data/ and metadata/."
        )
    return shards


def find_files(folder: Path, suffixes: tuple[str, ...] = (".parquet",)) -> list[Path]:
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
        found += [Path(parent, name) for name in files if name[0] not in "._" and name.lower().endswith(suffixes)]
    return sorted(found)


def find_splits_file(root: Path) -> Path | None:
    return next((path for name in _SPLIT_FILES if os.path.lexists(path := root / "metadata" / name)), None)


def read_events(path: Path, rows_at_once: int, ids_only: bool = False) -> Iterator[pl.DataFrame]:
    """`subject_id`, `time` (microseconds, null if static), `code` and `numeric_value` (finite or null), in pieces."""
    with opening(path) as (table, schema, rows):
        if not rows:  # tools often write these without the columns, or without their types
            return
        if "code" not in schema and isinstance(schema.get("events"), pl.List):
            raise ValueError(
                f"{path} has the nested layout from before MEDS 0.2 (one row a patient, with a list of events). "
                "Convert it to MEDS 0.3 or later, which has one row an event."
            )
        require(path, schema, "time", "code")
        value = pl.col("numeric_value") if "numeric_value" in schema else pl.lit(None)
        value = value.cast(pl.Float64).cast(pl.Float32)  # MEDS's own type, so that a wider one changes nothing
        columns = [
            microseconds(path, schema, "time"),
            pl.col("code").cast(pl.String),
            pl.when(value.is_finite()).then(value).alias("numeric_value"),
        ]
        for start in range(0, rows, rows_at_once):
            piece = table.slice(start, rows_at_once).select(id_column(path, schema), *([] if ids_only else columns))
            yield checked(path, piece.collect(), *([] if ids_only else ["code"]))


def clock_of(path: Path, column: str) -> str | None:
    """`DATES`, `NO_ZONE` or the name of a zone. None if the file holds no time."""
    with opening(path) as (table, schema, rows):
        if not rows or not table.select(pl.col(column).count()).collect().item():
            return None
        return clock_in(schema[column])


def clock_in(kind: pl.DataType) -> str:
    return (kind.time_zone or NO_ZONE) if isinstance(kind, pl.Datetime) else DATES


def has_zone(clock: str) -> bool:
    return clock not in (DATES, NO_ZONE)


def lacks_values(path: Path) -> bool:
    with opening(path) as (_, schema, rows):
        return bool(rows) and "numeric_value" not in schema


def count_text_values(path: Path) -> int:
    """Text that only repeats the row's `numeric_value` is no loss, and is not counted."""
    with opening(path) as (table, schema, rows):
        if not rows or schema.get("text_value") not in (pl.String, pl.Categorical, pl.Enum):
            return 0
        text = pl.col("text_value").cast(pl.String).str.strip_chars()
        is_lost = text != ""
        if "numeric_value" in schema:
            is_lost &= text.cast(pl.Float64, strict=False).is_null() | pl.col("numeric_value").is_null()
        return table.select(is_lost.sum()).collect().item()


def read_splits(path: Path) -> pl.DataFrame:
    """`subject_id` and `split`."""
    with opening(path) as (table, schema, _):
        require(path, schema, "split")
        return checked(path, table.select(id_column(path, schema), pl.col("split").cast(pl.String)).collect())


def id_column(path: Path, schema: pl.Schema) -> pl.Expr:
    # MEDS called it patient_id up to version 0.3.1.
    name = "patient_id" if "patient_id" in schema and "subject_id" not in schema else "subject_id"
    require(path, schema, name)
    return pl.col(name).alias("subject_id")


def checked(path: Path, table: pl.DataFrame, *not_null: str) -> pl.DataFrame:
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


def microseconds(path: Path, schema: pl.Schema, name: str) -> pl.Expr:
    if schema[name] == pl.Null:
        return pl.col(name).cast(pl.Int64)
    if schema[name] not in (pl.Datetime, pl.Date):
        raise ValueError(f"{path}: `{name}` must hold timestamps or dates, but holds {schema[name]}.")
    return pl.col(name).dt.epoch("us")


def require(path: Path, schema: pl.Schema, *columns: str) -> None:
    for column in columns:
        if column not in schema:
            raise ValueError(f"{path} has no `{column}` column. Its columns are: {', '.join(schema)}.")


@contextmanager
def opening(path: Path) -> Iterator[tuple[pl.LazyFrame, pl.Schema, int]]:
    try:
        table = pl.scan_parquet(path, glob=False, hive_partitioning=False)
        schema = table.collect_schema()
        yield table, schema, table.select(pl.len()).collect().item() if schema else 0
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{path} cannot be read as a MEDS parquet file: {cause}") from error
