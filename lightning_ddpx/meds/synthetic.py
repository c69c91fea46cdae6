"""A made-up MEDS cohort with something to learn, for trying the package without data."""

import json
import os
from pathlib import Path

import numpy as np
import polars as pl

from lightning_ddpx.meds.checks import check_integer

_TRAITS, _LABS, _NOISE_LABS, _DIAGNOSES = 8, 20, 20, 24
_START_MICROSECONDS = 946_684_800_000_000  # 2000-01-01
_MICROSECONDS_PER_MINUTE = 60_000_000


def write_synthetic_cohort(root: str | os.PathLike[str], *, subjects: int = 1280, seed: int = 0) -> Path:
    """Write two-day stays into the new or empty folder `root`, split 80/10/10, and return its path.

    Each subject has hidden traits that set the levels of some lab values and the odds of each diagnosis. Other labs are
    pure noise, so an encoder must learn which events tell subjects apart. The labels in `labels/outcome` follow two
    of the traits.
    """
    check_integer("subjects", subjects, 20)
    check_integer("seed", seed, 0)
    root = Path(root)
    if root.exists() and any(root.iterdir()):
        raise FileExistsError(f"{root} is not empty. Give a new folder for the synthetic cohort.")
    rng = np.random.default_rng(seed)
    traits = rng.normal(size=(subjects, _TRAITS))
    events = _draw_events(traits, rng)
    names = ["train"] * 8 + ["tuning", "held_out"]
    splits = pl.DataFrame({"subject_id": range(subjects), "split": [names[i % 10] for i in range(subjects)]})

    for (split,), members in splits.group_by("split"):
        folder = root / "data" / str(split)
        folder.mkdir(parents=True)
        shard = events.join(members, on="subject_id", how="semi").sort("subject_id", "time", "code")
        shard.write_parquet(folder / "0.parquet")
    (root / "labels" / "outcome").mkdir(parents=True)
    splits.select(
        "subject_id",
        prediction_time=pl.lit(_START_MICROSECONDS + 48 * 60 * _MICROSECONDS_PER_MINUTE).cast(pl.Datetime("us")),
        boolean_value=pl.Series(2 * (traits[:, 1] + traits[:, 2]) + rng.logistic(size=subjects) > 1),
    ).write_parquet(root / "labels" / "outcome" / "0.parquet")
    metadata = root / "metadata"
    metadata.mkdir()
    splits.write_parquet(metadata / "subject_splits.parquet")
    events.select(pl.col("code").unique().sort()).write_parquet(metadata / "codes.parquet")
    (metadata / "dataset.json").write_text(json.dumps({"dataset_name": "synthetic", "meds_version": "0.4.0"}))
    return root


def _draw_events(traits: np.ndarray, rng: np.random.Generator) -> pl.DataFrame:
    subjects = len(traits)
    levels = np.zeros((subjects, _LABS + _NOISE_LABS))
    levels[:, :_LABS] = traits @ rng.normal(size=(_TRAITS, _LABS)) / np.sqrt(_TRAITS)
    log_odds = traits @ rng.normal(size=(_TRAITS, _DIAGNOSES)) / np.sqrt(_TRAITS)

    tested = np.repeat(np.arange(subjects), rng.integers(60, 140, subjects))
    lab = rng.integers(levels.shape[1], size=len(tested))
    value = (lab + 1) * (10 + levels[tested, lab] + rng.normal(scale=0.5, size=len(tested)))
    diagnosed = np.repeat(np.arange(subjects), rng.integers(4, 16, subjects))
    diagnosis = (log_odds[diagnosed] + rng.gumbel(size=(len(diagnosed), _DIAGNOSES))).argmax(axis=1)

    def table(subject: np.ndarray, kind: str, code: np.ndarray, value: np.ndarray | None, timed: bool) -> pl.DataFrame:
        time = _START_MICROSECONDS + rng.integers(48 * 60, size=len(subject)) * _MICROSECONDS_PER_MINUTE
        return pl.DataFrame({"subject_id": subject, "time": time, "code": code, "numeric_value": value}).select(
            pl.col("subject_id").cast(pl.Int64),
            pl.when(timed).then(pl.col("time")).cast(pl.Datetime("us")).alias("time"),
            pl.format(kind + "//{}", "code").alias("code"),
            pl.col("numeric_value").cast(pl.Float32),
        )

    return pl.concat(
        [
            table(np.arange(subjects), "GROUP", (traits[:, 0] > 0).astype(int), None, timed=False),
            table(tested, "LAB", lab, value, timed=True),
            table(diagnosed, "DIAGNOSIS", diagnosis, None, timed=True),
        ]
    )
