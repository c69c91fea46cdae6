"""What the tasks after pre-training share: an encoder, and the label windows to run it on."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from torch import nn

from lightning_ddpx.cli.assemble import build_trainer
from lightning_ddpx.cli.config_files import leaves
from lightning_ddpx.cli.encoders import changes_dropout, configured_encoder, saved_encoders
from lightning_ddpx.cli.exits import exit_if_terminated, exit_together
from lightning_ddpx.cli.inputs import as_path, begin_output, data_root, seed
from lightning_ddpx.cli.outputs import check_not_own_input, claim, record_of
from lightning_ddpx.cli.overrides import Given
from lightning_ddpx.cli.resume import follow_checkpoint
from lightning_ddpx.meds import LabelWindows, provenance
from lightning_ddpx.meds.cache import open_store
from lightning_ddpx.meds.checkpoint import describe_run, read_checkpoint, saved_vocabulary
from lightning_ddpx.meds.checks import check_integer
from lightning_ddpx.meds.embeddings import encode_windows
from lightning_ddpx.trainer.strategy import DDPXStrategy

_WINDOW_KEYS = ("max_events", "keep", "lookback_hours")
# A run with other values of these is another run, whose results neither replace this one's nor resume it.
_IDENTITY = {
    "embed": (),
    "probe": ("seed",),
    "finetune": ("seed", "finetune.", "model.encoder.", "data.batch_size"),
    "predict": ("predict.",),
}
_NOT_IDENTITY = ("finetune.held_out", "finetune.baselines", "finetune.patience", "model.encoder.sharded")


@dataclass
class Encoding:
    settings: dict[str, Any]
    trainer: Trainer
    encoders: dict[str, nn.Module]
    windows: LabelWindows
    source: dict[str, Any]  # the `meds` and `global_step` of the encoder's checkpoint, and a digest of its `weights`
    warnings: list[str]

    @property
    def labels(self) -> str | None:
        return self.settings["data"]["labels"]

    def identity(self) -> dict[str, Any]:
        """What sets this run apart from others of its task. Files count by content: they move, and are edited."""
        task, store, rows = self.settings["task"], self.windows.cohort.store, self.windows.table
        if task in ("probe", "finetune"):  # scoring held_out at last does not make it another run
            rows = rows.filter(rows["split"] != "held_out")
        keys = _IDENTITY[task]
        return {
            "other labels": provenance.digest([rows.write_csv()]),
            "other weights in ckpt_path": self.source["weights"],
            "other events": provenance.digest([store.subject_ids, store.offsets, store.codes, store.digests]),
            **{f"data.{key}": getattr(self.windows, key) for key in _WINDOW_KEYS},
            **{key: value for key, value in leaves(self.settings) if key.startswith(keys) and key not in _NOT_IDENTITY},
        }

    def stage(self, name: str) -> provenance.Stage:
        return provenance.stage_on(self.windows.cohort.store, name, self.labels)

    def check_encoder(self) -> list[str]:
        """Warnings of what its earlier training may add to the scores of a model that is now fitted on it."""
        stages = provenance.stages_of(self.source["meds"])
        return provenance.check_stages(stages, self.windows.cohort.store) + provenance.check_no_labels_seen(stages)

    def begin(self) -> dict[str, Any]:
        """Say what will be encoded, and return the same as facts to store."""
        if not self.trainer.is_global_zero:
            return {}
        moved = claim(self.settings, self.identity())
        begin_output(self.settings, record_of(self.settings["task"]))
        counts = self.windows.count()
        print(
            *moved,
            *self.windows.notes,
            f"{counts['rows']:,} rows ({counts['empty']:,} without any event, {counts['thinned']:,} thinned to "
            f"data.max_events={self.windows.max_events}), {counts['events']:,} events "
            f"({counts['unknown_code_events']:,} with unknown codes)",
            sep="\n",
            flush=True,
        )
        return {
            "warnings": [*moved, *self.warnings, *self.windows.warnings()],
            "labels": self.labels,
            "label_column": self.windows.label_column,
            "root": self.settings["data"]["root"],
            "checkpoint": self.settings["ckpt_path"],
            "global_step": self.source["global_step"],
            "same_train_split": self.source["meds"].get("train_digest") == self.windows.cohort.store.train_digest(),
            "window": {key: getattr(self.windows, key) for key in _WINDOW_KEYS},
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


def prepare_encoding(settings: dict[str, Any], given: Given, splits: Sequence[str] | None = None) -> Encoding:
    task, data = settings["task"], settings["data"]
    _check_settings(settings)
    for node, key in ((settings, "ckpt_path"), (data, "root"), (data, "labels")):  # in full, for the record
        node[key] = None if node[key] is None else str(as_path(node[key]))
    seed(settings["seed"])
    if settings["ckpt_path"] is None:
        source, encoders = _from_scratch(settings)
        changes = []
    else:
        checkpoint = read_checkpoint(settings["ckpt_path"])
        follow_checkpoint(settings, checkpoint, given)
        changes = _inherit_window(data, checkpoint["meds"], given)
        encoders = saved_encoders(checkpoint, settings, given.chosen)
        source = {key: checkpoint[key] for key in ("meds", "global_step")}
        source["weights"] = provenance.digest(
            [*checkpoint["state_dict"].values(), *source["meds"]["vocabulary"].values()]
        )
    trainer = build_trainer(settings, training=task == "finetune")
    windows = LabelWindows(
        data_root(settings),
        saved_vocabulary(source),
        data["labels"],
        splits=splits,
        cache_dir=data["cache_dir"],
        drop_repeats=task != "embed",
        **{key: data[key] for key in _WINDOW_KEYS if data.get(key) is not None},
    )
    _check_ranks(trainer, settings, math.ceil(len(windows) / data["batch_size"]))
    return Encoding(_as_run(settings, source, given), trainer, encoders, windows, source, changes)


def _check_settings(settings: dict[str, Any]) -> None:
    task = settings["task"]
    if settings["ckpt_path"] is None and task != "finetune":
        example = "best" if task == "predict" else "last"
        raise ValueError(f"task={task} needs ckpt_path, such as ckpt_path=RUN/checkpoints/{example}.ckpt.")
    for name in ("limit_predict_batches", "fast_dev_run"):
        if settings["trainer"][name] is not None and settings["trainer"][name] is not False:
            raise ValueError(f"trainer.{name} would leave rows out of task={task}.")
    check_integer("data.batch_size", settings["data"]["batch_size"], 1)
    check_integer("data.num_workers", settings["data"]["num_workers"], 0)
    check_not_own_input(settings)


def _from_scratch(settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, nn.Module]]:
    """What a checkpoint would hold if pre-training had taken no step."""
    store = open_store(data_root(settings), settings["data"]["cache_dir"])
    vocabulary = store.fit_vocabulary()
    encoder = configured_encoder(settings, vocabulary)
    run = SimpleNamespace(encoder=encoder, max_events=settings["data"]["max_events"], train_digest=store.train_digest())
    meds = {**describe_run(run, vocabulary, run, settings), "seen": []}
    return {"meds": meds, "global_step": 0, "weights": None}, {"pretrained": encoder}


def _inherit_window(data: dict[str, Any], saved: dict[str, Any], given: Given) -> list[str]:
    """A model sees windows as it was trained to, unless the user chooses otherwise. That gives a warning."""
    warnings = []
    for key in (key for key in _WINDOW_KEYS if "head" in saved or saved.get(key) is not None):
        if f"data.{key}" not in given.chosen:
            data[key] = saved[key]
        elif data[key] != saved[key]:
            when = "when the head was fitted and calibrated" if "head" in saved else "in pre-training"
            warnings.append(f"data.{key} is {data[key]}, but was {saved[key]} {when}.")
    return warnings


def _check_ranks(trainer: Trainer, settings: dict[str, Any], batches: int) -> None:
    if trainer.world_size > 1 and not settings["trainer"]["use_distributed_sampler"]:
        raise ValueError("trainer.use_distributed_sampler=false would have every rank encode every row.")
    if 0 < batches < trainer.world_size and not isinstance(trainer.strategy, DDPXStrategy):
        raise ValueError(
            f"{type(trainer.strategy).__name__} needs a batch for each of its {trainer.world_size} ranks, but the rows "
            f"fill only {batches}. Lower data.batch_size or trainer.devices, or use strategy=ddpx."
        )


def _as_run(settings: dict[str, Any], source: dict[str, Any], given: Given) -> dict[str, Any]:
    """The settings for the record: the model, its loss and its views are the checkpoint's, whatever the defaults."""
    saved, encoder = source["meds"]["config"], source["meds"]["encoder"]
    model = saved.get("model", {"encoder": {"kind": encoder["kind"], **encoder["arguments"]}})
    if changes_dropout(settings, given.chosen):
        model = copy.deepcopy(model)
        model["dropout"] = model["encoder"]["dropout"] = settings["model"]["encoder"].get("dropout")
    data = {**settings["data"], "views": saved.get("data", {}).get("views")}
    return {**settings, "model": model, "loss": saved.get("loss"), "data": data}
