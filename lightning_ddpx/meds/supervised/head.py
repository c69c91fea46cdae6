"""The linear map from embeddings to predictions, which is all that a probe or a fine-tuned model adds to an encoder."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from torch import nn

from lightning_ddpx.meds.checkpoint import FORMAT_VERSION
from lightning_ddpx.meds.labels.files import VALUE_TYPES
from lightning_ddpx.meds.provenance import FINETUNING, Stage, stages_of
from lightning_ddpx.meds.supervised.calibration import Calibration
from lightning_ddpx.meds.supervised.coverage import common_codes
from lightning_ddpx.meds.supervised.target import Target
from lightning_ddpx.meds.supervised.task import Task
from lightning_ddpx.meds.windows import LabelWindows
from lightning_ddpx.run.atomic import replacing

PREDICTIONS_VERSION = 1


@dataclass(frozen=True)
class Head:
    target: Target
    weight: np.ndarray  # float64 [outputs, width]
    bias: np.ndarray

    def __call__(self, embeddings: np.ndarray) -> np.ndarray:
        return embeddings.astype(np.float64) @ self.weight.T + self.bias

    def calibrated(self, calibration: Calibration) -> "Head":
        return replace(self, weight=calibration.scale * self.weight, bias=calibration(self.bias))


def write_model(
    path: Path,
    source: Mapping[str, Any],
    encoder: nn.Module,
    head: Head,
    windows: LabelWindows,
    task: Task,
    used: np.ndarray,
    stage: Stage,
) -> None:
    """A checkpoint to predict with, whose head `stage` has fitted on the `used` rows.

    `source` gives its `global_step`, and under `meds` the description of the encoder that the stage began with.
    """
    entry = {
        "column": head.target.column,
        "classes": list(head.target.classes),
        "weight": torch.tensor(head.weight),
        "bias": torch.tensor(head.bias),
        "stage": stage,
        "rows": len(used),
        "constant": task.constant(used),
        "common_codes": common_codes(windows),
    }
    seen = stages_of(source["meds"]) + ([stage] if stage["name"] == FINETUNING else [])
    window = {"max_events": windows.max_events, "keep": windows.keep, "lookback_hours": windows.lookback_hours}
    checkpoint = {
        "state_dict": {f"encoder.{name}": value for name, value in encoder.cpu().state_dict().items()},
        "global_step": source["global_step"],
        "meds": {**source["meds"], "format_version": FORMAT_VERSION, **window, "seen": seen, "head": entry},
    }
    with replacing(path) as file:
        torch.save(checkpoint, file)


def saved_head(checkpoint: Mapping[str, Any]) -> Head:
    entry = checkpoint["meds"]["head"]
    return Head(Target(entry["column"], tuple(entry["classes"])), entry["weight"].numpy(), entry["bias"].numpy())


def write_predictions(
    path: Path,
    rows: pl.DataFrame,
    target: Target,
    outputs: np.ndarray,
    facts: Mapping[str, Any],
    risk_type: type[np.floating] = np.float32,
) -> None:
    """With exactly the columns that meds-evaluation takes. Its times have no zone, so those with one become UTC."""
    label = pl.col(target.column) if target.column in rows.columns else pl.lit(None, VALUE_TYPES[target.column])
    time = pl.col("prediction_time").dt.epoch("us").cast(pl.Datetime("us"))
    table = rows.select("subject_id", time, label.alias(target.column), *target.predictions(outputs, risk_type))
    stamp = json.dumps({"format_version": PREDICTIONS_VERSION, "classes": list(target.classes), **facts})
    with replacing(path) as file:
        table.write_parquet(file, metadata={"lightning_ddpx": stamp})
