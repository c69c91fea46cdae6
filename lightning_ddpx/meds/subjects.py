"""Who is in a MEDS folder, with how many events, and in which split."""

from pathlib import Path

import numpy as np
import polars as pl

from lightning_ddpx.meds.reader import find_splits_file, read_events, read_splits

SPLITS = ("train", "tuning", "held_out")
HASHED = "a stable hash of subject_id (80% train, 10% tuning, 10% held_out)"
FOLDER_NAMES = {**{name: name for name in SPLITS}, "test": "held_out"}
FOLDER_NAMES |= dict.fromkeys(("val", "valid", "validation"), "tuning")


def list_subjects(root: Path, shards: list[Path], rows_at_once: int) -> tuple[pl.DataFrame, str, list[str]]:
    """Each `subject_id` in order, its `rows` and its `split` (or null); where the splits come from; what to say."""
    counts = [
        piece.group_by("subject_id").len("rows").with_columns(pl.col("rows").cast(pl.Int64), shard=pl.lit(number))
        for number, path in enumerate(shards)
        for piece in read_events(path, rows_at_once, ids_only=True)
    ]
    if not counts:
        raise ValueError(f"{root / 'data'} holds no events: every shard is empty.")
    in_shards = pl.concat(counts).group_by("subject_id", "shard").sum().sort("subject_id", "shard")
    _refuse_copies(in_shards, shards, rows_at_once)
    subjects = in_shards.group_by("subject_id").agg(pl.col("rows").sum())

    folders = [FOLDER_NAMES.get(path.relative_to(root / "data").parts[0]) for path in shards]
    if path := find_splits_file(root):
        splits, source = read_splits(path).drop_nulls().with_columns(file=pl.lit(str(path))), str(path)
    elif any(folders):
        files = pl.DataFrame({"shard": range(len(shards)), "split": folders, "file": list(map(str, shards))})
        splits = in_shards.cast({"shard": pl.Int64}).join(files, on="shard").drop_nulls()
        source = f"the folder names in {root / 'data'}"
    else:
        splits = subjects.with_columns(split=_hashed_splits(subjects["subject_id"].to_numpy()), file=pl.lit(""))
        source = HASHED
    notes = [] if path else [f"There is no metadata/subject_splits.parquet, so the splits come from {source}"]

    splits = _one_each(splits)
    assigned = splits.filter(pl.col("split").is_in(SPLITS))
    subjects = subjects.join(assigned, on="subject_id", how="full", coalesce=True)
    if others := subjects["split"].null_count():
        names = ", ".join(sorted(set(splits["split"].unique()) - set(SPLITS)))
        notes.append(
            f"{others:,} subjects are in none of {', '.join(SPLITS)}, so they are neither trained on nor scored"
            + (f" (other splits: {names})" if names else "")
        )
    if absent := subjects["rows"].null_count():
        notes.append(f"{absent:,} subjects of {source} have no events")
    if spread := in_shards.filter(pl.col("subject_id").is_duplicated())["subject_id"].n_unique():
        notes.append(f"{spread:,} subjects have events in several shards, which are joined by subject_id")
    return subjects.with_columns(pl.col("rows").fill_null(0)).sort("subject_id"), source, notes


def _one_each(splits: pl.DataFrame) -> pl.DataFrame:
    splits = splits.unique(["subject_id", "split"])
    repeated = splits.filter(pl.col("subject_id").is_duplicated()).sort("subject_id", "split").head(2)
    if repeated.height:
        raise ValueError(
            f"{' and '.join(dict.fromkeys(repeated['file']))}: subject {repeated['subject_id'][0]} is in two splits, "
            f"{' and '.join(repeated['split'])}."
        )
    return splits.select("subject_id", "split")


def _hashed_splits(subject_ids: np.ndarray) -> pl.Series:
    """By SplitMix64's mixing function. polars' own hash changes between its releases."""
    bits = subject_ids.astype(np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return pl.Series(["train"] * 8 + ["tuning", "held_out"]).gather(bits % np.uint64(10))


def _refuse_copies(in_shards: pl.DataFrame, shards: list[Path], rows_at_once: int) -> None:
    """A subject's events may be spread over files, but a stray copy of a shard would count each of them twice."""
    suspects = in_shards.filter(pl.struct("subject_id", "rows").is_duplicated() & (pl.col("rows") > 1))
    digests = [
        piece.select("subject_id", digest=piece.hash_rows() // 2**32, shard=pl.lit(number))
        .join(suspects, on=["subject_id", "shard"], how="semi")
        .group_by("subject_id", "shard")
        .sum()
        for number in suspects["shard"].unique()
        for piece in read_events(shards[number], rows_at_once)
    ]
    if digests:
        totals = pl.concat(digests).group_by("subject_id", "shard").sum()
        copies = totals.filter(pl.struct("subject_id", "digest").is_duplicated()).sort("subject_id", "digest", "shard")
        if copies.height:
            first, second = (shards[number] for number in copies["shard"][:2])
            raise ValueError(
                f"{first} and {second} hold the same events of subject {copies['subject_id'][0]}. Remove the copy."
            )
