"""`task=embed`: one embedding for each label row."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import nn

from lightning_ddpx.cli.assemble import build_trainer
from lightning_ddpx.cli.inputs import as_path, begin_output, data_root, list_outputs, seed
from lightning_ddpx.cli.resume import differences
from lightning_ddpx.cli.settings import build, user_errors
from lightning_ddpx.meds import LabelWindows
from lightning_ddpx.meds.checkpoint import (
    has_built_in_encoder,
    load_weights,
    new_encoder,
    read_checkpoint,
    saved_vocabulary,
)
from lightning_ddpx.meds.checks import check_integer
from lightning_ddpx.meds.embeddings import encode_windows, write_embeddings

EMBEDDINGS = "embeddings.parquet"


def embed(settings: dict[str, Any], given: set[str]) -> None:
    with user_errors():
        job = prepare_encoding(settings, given)
    facts, outputs = job.begin(), job.run("pretrained")
    if job.trainer.is_global_zero:
        write_embeddings(Path(settings["output_dir"], EMBEDDINGS), job.windows, outputs["pretrained"], facts)
        list_outputs(Path(settings["output_dir"]), EMBEDDINGS, "embed_config.yaml")


@dataclass
class Encoding:
    """A checkpoint's encoder, as trained and as it began, and the windows to run it on."""

    settings: dict[str, Any]
    trainer: Trainer
    encoders: dict[str, nn.Module]
    windows: LabelWindows
    global_step: int

    def begin(self) -> dict[str, Any]:
        """Say what will be encoded, and return the same as facts to store."""
        if not self.trainer.is_global_zero:
            return {}
        begin_output(self.settings, f"{self.settings['task']}_config.yaml")
        counts = self.windows.count()
        print(
            *self.windows.cohort.store.notes,
            f"{counts['rows']:,} rows ({counts['empty']:,} without any event, {counts['thinned']:,} thinned to "
            f"data.max_events={self.windows.max_events}), {counts['events']:,} events "
            f"({counts['unknown_code_events']:,} with unknown codes)",
            sep="\n",
            flush=True,
        )
        return {"checkpoint": str(as_path(self.settings["ckpt_path"])), "global_step": self.global_step, "data": counts}

    def run(self, *names: str) -> dict[str, np.ndarray]:
        data, encoders = self.settings["data"], {name: self.encoders[name] for name in names}
        return encode_windows(self.trainer, encoders, self.windows, data["batch_size"], data["num_workers"])


def prepare_encoding(settings: dict[str, Any], given: set[str], splits: Sequence[str] | None = None) -> Encoding:
    if settings["ckpt_path"] is None:
        raise ValueError(f"task={settings['task']} needs ckpt_path, such as ckpt_path=RUN/checkpoints/last.ckpt.")
    for name in ("limit_predict_batches", "fast_dev_run"):
        if settings["trainer"][name] is not None and settings["trainer"][name] is not False:
            raise ValueError(f"trainer.{name} would leave rows out of task={settings['task']}.")
    data = settings["data"]
    check_integer("data.batch_size", data["batch_size"], 1)
    check_integer("data.num_workers", data["num_workers"], 0)
    seed(settings["seed"])
    checkpoint = read_checkpoint(str(settings["ckpt_path"]))
    if "data.max_events" not in given:
        data["max_events"] = checkpoint["meds"]["max_events"] or data["max_events"]
    pretrained, untrained = (_initial_encoder(checkpoint, settings, given) for _ in range(2))
    load_weights(pretrained, checkpoint)
    if any(parameter.dtype == torch.float64 for parameter in pretrained.parameters()):
        untrained.double()
    trainer = build_trainer(settings, training=False)
    windows = LabelWindows(
        data_root(settings),
        saved_vocabulary(checkpoint),
        as_path(data["labels"]),
        splits=splits,
        max_events=data["max_events"],
        cache_dir=data["cache_dir"],
    )
    encoders = {"pretrained": pretrained, "untrained": untrained}
    return Encoding(settings, trainer, encoders, windows, checkpoint["global_step"])


def _initial_encoder(checkpoint: dict[str, Any], settings: dict[str, Any], given: set[str]) -> nn.Module:
    """The encoder that pre-training began with. A class is imported only if the user's own config names it."""
    saved, built_in = checkpoint["meds"]["config"], has_built_in_encoder(checkpoint)
    seed(saved.get("seed", settings["seed"]))
    node = settings["model"].get("encoder") or {}
    if built_in:
        recorded = saved or {"model": {"encoder": checkpoint["meds"]["encoder"]["arguments"]}}
        # What the command line says of the encoder must be true of it. The configs' defaults need not be.
        asked = [key for key in given if key.startswith("model.encoder")]
        asked += ["model.encoder._target_"] if saved and "model" in given else []
        if changed := differences(recorded, settings, *asked):
            raise ValueError(f"The encoder comes from the checkpoint, which has {changed}.")
        return new_encoder(checkpoint)
    if not node and "encoder" not in saved.get("model", {}):
        raise ValueError(f"task={settings['task']} needs a model that was given a `model.encoder`.")
    if saved and (changed := differences(saved, settings, "model.encoder.")):
        raise ValueError(
            f"The checkpoint's encoder is {checkpoint['meds']['encoder']['kind']}, and nothing is imported because a "
            f"file names it. Repeat the --config-dir and `model` overrides of its run. It has {changed}."
        )
    whole = {"sharded": False} if "sharded" in node else {}
    return build("model.encoder", node, vocabulary_size=len(saved_vocabulary(checkpoint)), **whole)
