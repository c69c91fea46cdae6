"""Read a MEDS folder, of version 0.3.0 or later, into tables of one fixed schema. Nothing here writes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import polars as pl

SPLITS = ("train", "tuning", "held_out")
_SPLIT_FILES = ("subject_splits.parquet", "patient_splits.parquet")


def read_events(root: Path) -> pl.DataFrame:
    """Every event: `subject_id`, `time` (microseconds, null if static), `code`, `numeric_value` (finite or null)."""
    if not root.is_dir():
        raise FileNotFoundError(f"The MEDS folder {root} does not exist, or is not a folder.")
    data = root / "data"
    # Editors and file systems leave hidden copies, such as `._0.parquet`, that are not shards.
    shards = [
        path
        for path in sorted(data.rglob("*.parquet"))
        if path.is_file() and not any(part.startswith(".") for part in path.relative_to(data).parts)
    ]
    if not shards:
        raise ValueError(
            f"{root} is not a MEDS folder: there is no .parquet file under {data}. "
            "Give the folder that holds data/ and metadata/."
        )
    return pl.concat([_read_shard(path) for path in shards])


def read_splits(root: Path) -> pl.DataFrame:
    """One row for each subject: `subject_id`, `split`."""
    candidates = [root / "metadata" / name for name in _SPLIT_FILES]
    path = next((path for path in candidates if path.is_file()), None)
    if path is None:
        raise ValueError(f"{candidates[0]} is missing. It must put each subject_id in a split: {', '.join(SPLITS)}.")
    with _naming_file(path):
        table = pl.scan_parquet(path, glob=False)
        schema = table.collect_schema()
        _require(path, schema, "split")
        splits = table.select(_subject_id(path, schema), pl.col("split").cast(pl.String)).unique().collect()
    repeated = splits.filter(pl.col("subject_id").is_duplicated()).sort("subject_id", "split")
    if repeated.height:
        subject, first = repeated.row(0)
        raise ValueError(f"{path}: subject {subject} is in two splits, {first} and {repeated['split'][1]}.")
    return splits


def _read_shard(path: Path) -> pl.DataFrame:
    with _naming_file(path):
        table = pl.scan_parquet(path, glob=False)
        schema = table.collect_schema()
        if "code" not in schema and isinstance(schema.get("events"), pl.List):
            raise ValueError(
                f"{path} has the nested layout from before MEDS 0.2 (one row a patient, with a list of events). "
                "Convert it to MEDS 0.3 or later, which has one row an event."
            )
        _require(path, schema, "time", "code")
        value = pl.col("numeric_value") if "numeric_value" in schema else pl.lit(None)
        value = value.cast(pl.Float64)
        events = table.select(
            _subject_id(path, schema),
            _microseconds(path, schema),
            pl.col("code").cast(pl.String),
            pl.when(value.is_finite()).then(value).alias("numeric_value"),
        ).collect()
    for column in ("subject_id", "code"):
        if nulls := events[column].null_count():
            raise ValueError(f"{path}: `{column}` is null in {nulls} rows, which MEDS does not allow.")
    return events


def _subject_id(path: Path, schema: pl.Schema) -> pl.Expr:
    # MEDS called it patient_id up to version 0.3.1.
    name = "patient_id" if "patient_id" in schema and "subject_id" not in schema else "subject_id"
    _require(path, schema, name)
    if not schema[name].is_integer():
        raise ValueError(f"{path}: `{name}` must hold integers, but holds {schema[name]}.")
    return pl.col(name).cast(pl.Int64).alias("subject_id")


def _microseconds(path: Path, schema: pl.Schema) -> pl.Expr:
    if schema["time"] == pl.Null:
        return pl.col("time").cast(pl.Int64)
    if schema["time"] not in (pl.Datetime, pl.Date):
        raise ValueError(f"{path}: `time` must hold timestamps, but holds {schema['time']}.")
    return pl.col("time").dt.epoch("us")


def _require(path: Path, schema: pl.Schema, *columns: str) -> None:
    for column in columns:
        if column not in schema:
            raise ValueError(f"{path} has no `{column}` column. Its columns are: {', '.join(schema)}.")


@contextmanager
def _naming_file(path: Path) -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{path} cannot be read as a MEDS parquet file: {cause}") from error
