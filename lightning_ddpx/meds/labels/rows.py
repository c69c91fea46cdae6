"""The rows to encode: those of a task's label files, checked against the events, or one for each subject."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from lightning_ddpx.meds.cache import EventStore
from lightning_ddpx.meds.labels.files import BOOLEAN, VALUE_TYPES, find_label_files, read_labels, read_subjects
from lightning_ddpx.meds.prepare import MICROSECONDS_PER_DAY, STATIC
from lightning_ddpx.meds.reader import DATES, has_zone
from lightning_ddpx.meds.subjects import FOLDER_NAMES, SPLITS


def list_rows(store: EventStore, labels: Path | None, splits: Sequence[str] | None) -> tuple[pl.DataFrame, list[str]]:
    """The rows in order, and what to say about them.

    The columns are `subject_id`, `prediction_time`, `boolean_value`, `split`, and `until`: the time of the last event
    that may count, in microseconds. Labels of another kind have their own column too.
    """
    members = pl.concat(
        pl.DataFrame({"subject_id": store.subject_ids[store.members(name)]}).with_columns(split=pl.lit(name))
        for name in dict.fromkeys(splits or SPLITS)
    )
    notes: list[str] = []
    if labels is None:
        rows, clocks = _whole_records(store), set(store.clocks)
    else:
        kept = members["subject_id"].to_numpy() if splits else store.subject_ids
        files = [path for path in find_label_files(labels) if not _is_aside(path, labels, splits, kept, notes)]
        rows, clocks = _label_rows(labels, files, store, kept, notes)
        if DATES in store.clocks and clocks != {DATES}:
            notes.append(
                f"{store.clocks[DATES]} has dates but the labels have times of day, so an event counts only once its "
                "day is over"
            )
    rows = rows.join(members, on="subject_id", how="inner" if splits else "left")
    rows = rows.sort("subject_id", "prediction_time", *(name for name in VALUE_TYPES if name in rows.columns))
    return rows.with_columns(_as_times(pl.col("prediction_time"), clocks)), notes


def _whole_records(store: EventStore) -> pl.DataFrame:
    """A record is seen from its last event. One with no timed event has no such time."""
    present = store.has_events()
    rows = pl.DataFrame({"subject_id": store.subject_ids[present], "until": store.time[store.offsets[1:][present] - 1]})
    return rows.with_columns(
        prediction_time=pl.col("until").replace(STATIC, None), boolean_value=pl.lit(None, pl.Boolean)
    )


def _is_aside(path: Path, labels: Path, splits: Sequence[str] | None, kept: np.ndarray, notes: list[str]) -> bool:
    """Whether the file lies in another split's folder. Its ids must agree, since the splits may have been redrawn."""
    named = {FOLDER_NAMES[name] for name in path.relative_to(labels).parts[:-1] if name in FOLDER_NAMES}
    if not splits or not named or named & set(splits):
        return False
    try:
        return not np.isin(read_subjects(path).to_numpy(), kept).any()
    except ValueError:
        notes.append(f"{path} cannot be read, and is left out as a file of {min(named)}")
        return True


def _label_rows(
    labels: Path, files: list[Path], store: EventStore, kept: np.ndarray, notes: list[str]
) -> tuple[pl.DataFrame, set[str]]:
    tables, clocks = [], set()
    file_of_kind: dict[str, Path] = {}
    # Events may be withheld from a split that is not asked for.
    known = store.subject_ids[store.has_events() | ~np.isin(store.subject_ids, kept)]
    for path in files:
        if (file := read_labels(path)) is None:
            continue
        table, clock = file.table, file.clock
        if len(file.filled) > 1 and file.filled[0] not in file_of_kind:
            notes.append(f"{path} has values in {' and '.join(file.filled)}. The first is taken for the label")
        file_of_kind |= dict.fromkeys(file.filled[:1], path)
        if len(unknown := np.setdiff1d(table["subject_id"].to_numpy(), known)):
            raise ValueError(
                f"{path} has labels for {len(unknown):,} subjects that have no row in the MEDS folder's data, such as "
                f"{unknown[0]}."
            )
        tables.append(table.with_columns(until=_last_visible(path, clock, store), file=pl.lit(str(path))))
        clocks.add(clock)
    if not tables:
        raise ValueError(f"There are no labels in {labels}: no .parquet or .csv file, or only empty ones.")
    if len(file_of_kind) > 1:
        kinds = " but ".join(f"{path} has `{kind}`" for kind, path in file_of_kind.items())
        raise ValueError(f"{kinds}. Give the folder of one task.")
    rows, key = pl.concat(tables, how="diagonal_relaxed"), ["subject_id", "prediction_time"]
    if BOOLEAN not in rows.columns:
        rows = rows.with_columns(pl.lit(None, pl.Boolean).alias(BOOLEAN))
    shared = rows.unique([*key, "file"]).filter(pl.struct(key).is_duplicated()).sort(*key, "file")
    if shared.height:
        raise ValueError(
            f"{' and '.join(shared['file'][:2])} both label subject {shared['subject_id'][0]} at the same time. "
            "Give the folder of one task, without copies."
        )
    return rows.drop("file"), clocks


def _last_visible(path: Path, clock: str, store: EventStore) -> pl.Expr:
    for theirs, shard in store.clocks.items():
        if has_zone(theirs) != has_zone(clock):
            ours, theirs = (f"times in the zone {one}" if has_zone(one) else one for one in (clock, theirs))
            raise ValueError(
                f"{path} has {ours}, but {shard} has {theirs}, so events after prediction_time could pass for earlier "
                "ones. Give events and labels both a zone, or neither."
            )
    time = pl.col("prediction_time")
    if DATES in store.clocks and clock != DATES:  # a dated event may have happened at any hour of its day
        return (time + 1) // MICROSECONDS_PER_DAY * MICROSECONDS_PER_DAY - 1
    return time


def _as_times(microseconds: pl.Expr, clocks: Iterable[str]) -> pl.Expr:
    """In the files' own zone, or in UTC if they have several."""
    times, zones = microseconds.cast(pl.Datetime("us")), list(filter(has_zone, clocks))
    if not zones:
        return times
    return times.dt.replace_time_zone("UTC").dt.convert_time_zone(zones[0] if len(zones) == 1 else "UTC")
