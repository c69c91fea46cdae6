"""Small MEDS folders, written from rows of (subject, hour or None, code, value)."""

import contextlib
import os
import resource
from datetime import datetime, timedelta
from multiprocessing import forkserver
from pathlib import Path

import numpy as np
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
    if splits is None:
        return root
    rows = [(subject, name) for name, subjects in splits.items() for subject in subjects]
    pl.DataFrame(rows, ["subject_id", "split"], orient="row").write_parquet(root / "metadata/subject_splits.parquet")
    return root


def write_labels(folder, rows):
    """From rows of (subject, hour, value)."""
    folder.mkdir(parents=True, exist_ok=True)
    labels = table([(subject, hour, "", None) for subject, hour, _ in rows])
    values = pl.Series([value for _, _, value in rows], dtype=pl.Boolean)
    labels.select("subject_id", prediction_time="time", boolean_value=values).write_parquet(folder / "0.parquet")
    return folder


def add_births(root, years=lambda ids: 20 + ids * 37 % 70):
    """In place, for a cohort whose stays begin in 2000."""
    for shard in root.glob("data/*/*.parquet"):
        events = pl.read_parquet(shard)
        ids = np.unique(events["subject_id"])
        born = np.datetime64("2000-01-01", "us") - years(ids) * np.timedelta64(8766, "h")
        births = pl.DataFrame({"subject_id": ids, "time": born, "code": "MEDS_BIRTH"})
        pl.concat([events, births], how="diagonal").write_parquet(shard)
    return root


@contextlib.contextmanager
def disk_of(size):
    """Writes past `size` bytes of a file fail half done, as on a full disk, here and in the processes started."""
    forkserver.ensure_running()  # started in here, it would hand the limit on to later tests
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
        yield


def real_folder(name):
    if "DDPX_MEDS_DATA" not in os.environ:
        pytest.skip("set DDPX_MEDS_DATA to the folder that holds the public MEDS data sets")
    return Path(os.environ["DDPX_MEDS_DATA"]).resolve() / name
