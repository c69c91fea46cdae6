"""Turn MEDS shards into flat arrays on disk, holding only a bounded number of rows in memory.

Rows are first dealt into bins of consecutive subjects, and train values into bins of codes. Each bin is then sorted.
"""

import hashlib
import json
import sys
from pathlib import Path

import numpy as np
import polars as pl
from tqdm import tqdm  # type: ignore[import-untyped]

from lightning_ddpx.meds.reader import clock_of, count_text_values, has_zone, lacks_values, read_events
from lightning_ddpx.meds.subjects import SPLITS, list_subjects
from lightning_ddpx.meds.vocabulary import winsorised_moments

MICROSECONDS_PER_DAY = 86_400_000_000
STATIC = np.iinfo(np.int64).min
"""The time of a static event, which sorts before every real one."""

COLUMNS = {"time": np.int64, "code": np.int32, "value": np.float32}
ROWS_AT_ONCE = 1_000_000
_BAR = "{l_bar}{bar}| [{elapsed}<{remaining}]"
_EVENT = np.dtype([("subject", np.int32), *COLUMNS.items()])
_VALUE = np.dtype([("code", np.int32), ("value", np.float32)])


def prepare(root: Path, shards: list[Path], folder: Path) -> None:
    """Fill the empty `folder`: a file for each of `COLUMNS`, `index.npz` and `facts.json`."""
    subjects, source, notes = list_subjects(root, shards, ROWS_AT_ONCE)
    subject_ids, offsets = subjects["subject_id"].to_numpy(), np.append(0, subjects["rows"].to_numpy().cumsum())
    split = subjects["split"].replace_strict(SPLITS, range(3), default=3, return_dtype=pl.Int8).fill_null(3).to_numpy()
    bin_of_subject = offsets[:-1] // ROWS_AT_ONCE
    bins = int(bin_of_subject[-1]) + 1

    quiet = {} if sys.stderr.isatty() else {"mininterval": 10}  # a log file keeps every redraw
    with tqdm(desc="Preparing", total=2 * int(offsets[-1]), bar_format=_BAR, **quiet) as bar:
        seen: dict[str, int] = {}
        has_values = False
        for path in shards:
            for piece in read_events(path, ROWS_AT_ONCE):
                events = _as_array(piece, subject_ids, seen)
                has_values |= piece["numeric_value"].count() > 0
                _deal(events, bin_of_subject[events["subject"]], folder / "events")
                values = events[(split[events["subject"]] == 0) & ~np.isnan(events["value"])]
                _deal(values[["code", "value"]].astype(_VALUE), values["code"] % bins, folder / "values")
                bar.update(len(events))

        codes = sorted(seen)
        final_code = np.argsort([seen[code] for code in codes]).astype(np.int32)
        counts = np.zeros((len(SPLITS) + 1, len(codes)), np.int64)
        mean, std = np.zeros(len(codes)), np.zeros(len(codes))
        digests = {name: hashlib.sha256() for name in COLUMNS}
        for number in range(bins):
            events = _take(folder / f"events.{number}", _EVENT)
            events["code"] = final_code[events["code"]]
            cell = split[events["subject"]].astype(np.int64) * len(codes) + events["code"]
            counts += np.bincount(cell, minlength=counts.size).reshape(counts.shape)
            # Sorting by every column makes the arrays, and so the random views, independent of the files' order.
            table = pl.DataFrame({name: events[name].copy() for name in ("subject", *COLUMNS)}).sort(pl.all())
            for name in COLUMNS:
                column = table[name].to_numpy()
                _append(folder / name, column)
                digests[name].update(column.tobytes())
            values = _take(folder / f"values.{number}", _VALUE)
            for code, members in _groups(values["code"]):
                mean[final_code[code]], std[final_code[code]] = winsorised_moments(values["value"][members])
            bar.update(len(events))

    np.savez(folder / "index.npz", ids=subject_ids, offsets=offsets, split=split, counts=counts, mean=mean, std=std)
    clocks = {clock: str(path) for path in reversed(shards) if (clock := clock_of(path, "time"))}
    facts = {"codes": codes, "split_source": source, "clocks": clocks, "has_values": has_values}
    facts["digests"] = [digest.hexdigest() for digest in digests.values()]
    facts["text_values"] = sum(map(count_text_values, shards))
    (folder / "facts.json").write_text(json.dumps({**facts, "notes": notes + _column_notes(shards, clocks)}))


def _column_notes(shards: list[Path], clocks: dict[str, str]) -> list[str]:
    notes = []
    if bare := list(filter(lacks_values, shards)):
        notes.append(
            f"{len(bare):,} of {len(shards):,} shards, such as {bare[0]}, have no `numeric_value` column, "
            "so their events have no values"
        )
    if len(zoned := {has_zone(clock): path for clock, path in clocks.items()}) > 1:
        notes.append(f"{zoned[True]} has times with a zone, so those without one, as in {zoned[False]}, count as UTC")
    return notes


def _as_array(piece: pl.DataFrame, subject_ids: np.ndarray, seen: dict[str, int]) -> np.ndarray:
    """Codes are numbered as they are first seen, and renumbered once all are known."""
    numbers = {code: seen.setdefault(code, len(seen)) for code in piece["code"].unique()}
    events = np.empty(piece.height, _EVENT)
    events["subject"] = subject_ids.searchsorted(piece["subject_id"].to_numpy())
    events["time"] = piece["time"].fill_null(STATIC).to_numpy()
    events["code"] = piece["code"].replace_strict(numbers, return_dtype=pl.Int32).to_numpy()
    events["value"] = piece["numeric_value"].to_numpy()
    return events


def _groups(keys: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Each distinct key, and where it occurs."""
    order = np.argsort(keys, kind="stable")
    parts = np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
    return [(int(keys[part[0]]), part) for part in parts if len(part)]


def _deal(rows: np.ndarray, bins: np.ndarray, stem: Path) -> None:
    for number, members in _groups(bins):
        _append(stem.with_suffix(f".{number}"), rows.take(members))


def _append(path: Path, rows: np.ndarray) -> None:
    # Not through a mapping, where a full disk is a bus error.
    with path.open("ab") as file:
        file.write(rows.tobytes())


def _take(path: Path, dtype: np.dtype) -> np.ndarray:
    rows = np.fromfile(path, dtype) if path.exists() else np.empty(0, dtype)
    path.unlink(missing_ok=True)
    return rows
