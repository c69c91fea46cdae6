"""`task=embed`: one embedding for each label row."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import nn

from lightning_ddpx.cli.assemble import build_trainer
from lightning_ddpx.cli.exits import exit_if_terminated, exit_together, user_errors
from lightning_ddpx.cli.inputs import as_path, begin_output, data_root, list_outputs, seed
from lightning_ddpx.cli.resume import FREE, differences
from lightning_ddpx.cli.settings import build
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
from lightning_ddpx.trainer.strategy import DDPXStrategy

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
    same_train_split: bool

    def begin(self) -> dict[str, Any]:
        """Say what will be encoded, and return the same as facts to store."""
        if not self.trainer.is_global_zero:
            return {}
        begin_output(self.settings, f"{self.settings['task']}_config.yaml")
        counts = self.windows.count()
        print(
            *self.windows.notes,
            f"{counts['rows']:,} rows ({counts['empty']:,} without any event, {counts['thinned']:,} thinned to "
            f"data.max_events={self.windows.max_events}), {counts['events']:,} events "
            f"({counts['unknown_code_events']:,} with unknown codes)",
            sep="\n",
            flush=True,
        )
        return {
            "checkpoint": str(as_path(self.settings["ckpt_path"])),
            "global_step": self.global_step,
            "same_train_split": self.same_train_split,
            "data": counts,
            "notes": self.windows.notes,
        }

    def run(self, *names: str) -> dict[str, np.ndarray]:
        data, encoders = self.settings["data"], {name: self.encoders[name] for name in names}
        outputs = encode_windows(self.trainer, encoders, self.windows, data["batch_size"], data["num_workers"])
        exit_if_terminated(self.trainer)
        for name, output in outputs.items():
            if broken := int((~np.isfinite(output)).any(axis=1).sum()):
                message = f"the {name} encoder gave NaN or infinity for {broken:,} of {len(output):,} rows."
                raise exit_together(self.trainer, f"{message} Its training may have diverged.")
        return outputs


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
    trained_with = checkpoint["meds"]["max_events"] or data["max_events"]
    if "data.max_events" not in given:
        data["max_events"] = trained_with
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
    if data["max_events"] != trained_with:
        windows.notes.append(f"data.max_events is {data['max_events']}, but was {trained_with} in pre-training")
    _check_ranks(trainer, settings, math.ceil(len(windows) / data["batch_size"]))
    encoders = {"pretrained": pretrained, "untrained": untrained}
    same_split = checkpoint["meds"].get("train_digest") == windows.cohort.store.train_digest()
    return Encoding(_as_run(settings, checkpoint), trainer, encoders, windows, checkpoint["global_step"], same_split)


def _check_ranks(trainer: Trainer, settings: dict[str, Any], batches: int) -> None:
    if trainer.world_size > 1 and not settings["trainer"]["use_distributed_sampler"]:
        raise ValueError("trainer.use_distributed_sampler=false would have every rank encode every row.")
    if 0 < batches < trainer.world_size and not isinstance(trainer.strategy, DDPXStrategy):
        raise ValueError(
            f"{type(trainer.strategy).__name__} needs a batch for each of its {trainer.world_size} ranks, but the rows "
            f"fill only {batches}. Lower data.batch_size or trainer.devices, or use strategy=ddpx."
        )


def _as_run(settings: dict[str, Any], checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The settings for the record: the model, its loss and its views are the checkpoint's, whatever the defaults."""
    saved, encoder = checkpoint["meds"]["config"], checkpoint["meds"]["encoder"]
    model = saved.get("model", {"encoder": {"kind": encoder["kind"], **encoder["arguments"]}})
    data = {**settings["data"], "views": saved.get("data", {}).get("views")}
    return {**settings, "model": model, "loss": saved.get("loss"), "data": data}


def _initial_encoder(checkpoint: dict[str, Any], settings: dict[str, Any], given: set[str]) -> nn.Module:
    """The encoder that pre-training began with. A class is imported only if the user's own config names it."""
    saved, built_in = checkpoint["meds"]["config"], has_built_in_encoder(checkpoint)
    seed(saved.get("seed", settings["seed"]))
    node = settings["model"].get("encoder") or {}
    if built_in:
        recorded = saved or {"model": {"encoder": checkpoint["meds"]["encoder"]["arguments"]}}
        # What the user has chosen for the encoder must be true of it. Our defaults need not be.
        asked = [key for key in given if key.startswith("model.encoder") and (saved or not key.endswith("_target_"))]
        asked += ["model.encoder._target_"] if saved and "model" in given else []
        if changed := _changed(recorded, settings, *asked):
            raise ValueError(f"The encoder comes from the checkpoint, which has {changed}.")
        return new_encoder(checkpoint)
    if not node and "encoder" not in saved.get("model", {}):
        raise ValueError(f"task={settings['task']} needs a model that was given a `model.encoder`.")
    if saved and (changed := _changed(saved, settings, "model.encoder.")):
        raise ValueError(
            f"The checkpoint's encoder is {checkpoint['meds']['encoder']['kind']}, and nothing is imported because a "
            f"file names it. Repeat the --config-dir and `model` overrides of its run. It has {changed}."
        )
    whole = {"sharded": False} if "sharded" in node else {}
    return build("model.encoder", node, vocabulary_size=len(saved_vocabulary(checkpoint)), **whole)


def _changed(saved: dict[str, Any], settings: dict[str, Any], *prefixes: str) -> str:
    changes = differences(saved, settings)
    return ", ".join(text for key, text in changes.items() if key.startswith(prefixes) and key not in FREE)
