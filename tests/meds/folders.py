"""Small MEDS folders, written from rows of (subject, hour or None, code, value)."""

import os
from datetime import datetime, timedelta
from pathlib import Path

import polars as pl
import pytest

SCHEMA = {"subject_id": pl.Int64, "time": pl.Datetime("us"), "code": pl.String, "numeric_value": pl.Float32}


def table(rows):
    origin = datetime(2020, 1, 1)
    rows = [(s, None if hour is None else origin + timedelta(hours=hour), code, v) for s, hour, code, v in rows]
    return pl.DataFrame(rows, SCHEMA, orient="row")


def write_folder(root, events, splits):
    """`splits` maps a split's name to its subjects."""
    (root / "data").mkdir(parents=True)
    (root / "metadata").mkdir()
    events.write_parquet(root / "data" / "0.parquet")
    rows = [(subject, name) for name, subjects in splits.items() for subject in subjects]
    pl.DataFrame(rows, ["subject_id", "split"], orient="row").write_parquet(root / "metadata/subject_splits.parquet")
    return root


def real_folder(name):
    if "DDPX_MEDS_DATA" not in os.environ:
        pytest.skip("set DDPX_MEDS_DATA to the folder that holds the public MEDS data sets")
    return Path(os.environ["DDPX_MEDS_DATA"]).resolve() / name
