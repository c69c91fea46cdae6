"""Run encoders over label windows on any number of ranks, and store the result."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lightning_ddpx.meds.windows import LabelWindows
from lightning_ddpx.run.atomic import replacing
from lightning_ddpx.trainer.predictions import predict_in_order

FORMAT_VERSION = 1


def encode_windows(
    trainer: Trainer, encoders: Mapping[str, nn.Module], windows: LabelWindows, batch_size: int, num_workers: int
) -> dict[str, np.ndarray]:
    """For each encoder, [len(windows), width]."""
    on_gpu = trainer.strategy.root_device.type == "cuda"
    loader = DataLoader(_Batches(windows, batch_size), batch_size=None, num_workers=num_workers, pin_memory=on_gpu)
    outputs = predict_in_order(trainer, _Encoders(encoders), loader)
    rows, order = outputs.pop("row").sort()
    if not torch.equal(rows, torch.arange(len(windows))):
        raise ValueError(f"{type(trainer.strategy).__name__} returned {len(rows):,} of {len(windows):,} rows.")
    return {name: output[order].numpy() for name, output in outputs.items()}


def write_embeddings(path: Path, windows: LabelWindows, embeddings: np.ndarray, facts: Mapping[str, Any]) -> None:
    column = pl.Series("embedding", embeddings).arr.to_list()
    label = [windows.label_column] if windows.label_column else []
    table = windows.table.select("subject_id", "prediction_time", column, *label, "split")
    stamp = {"lightning_ddpx": json.dumps({"format_version": FORMAT_VERSION, **facts})}
    with replacing(path) as file:
        table.write_parquet(file, metadata=stamp)


class _Batches(Dataset[dict[str, Any]]):
    """Ranks take whole batches. A row then has the same company, and so the same rounding, on any number of them."""

    def __init__(self, windows: LabelWindows, size: int) -> None:
        self.windows = windows
        self.batches = [range(start, min(start + size, len(windows))) for start in range(0, len(windows), size)]

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.windows.collate([self.windows[row] for row in self.batches[index]])


class _Encoders(LightningModule):
    def __init__(self, encoders: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.encoders = nn.ModuleDict(encoders)

    def predict_step(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        outputs = {name: encoder(batch["events"]) for name, encoder in self.encoders.items()}
        # Parquet and NumPy have no bfloat16.
        outputs = {
            name: output.to(torch.promote_types(output.dtype, torch.float32)) for name, output in outputs.items()
        }
        return {"row": batch["row"], **outputs}
