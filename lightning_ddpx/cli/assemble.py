"""Build a run's trainer, data and model from its settings, and find their faults while no rank has started."""

import math
import tempfile
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar

from lightning_ddpx.cli.callbacks import LastCheckpoint, RunFacts, SeedEachEpoch, StepBar
from lightning_ddpx.cli.settings import bind, build
from lightning_ddpx.meds import MEDSContrastiveModule, MEDSDataModule, write_synthetic_cohort
from lightning_ddpx.meds.module import needs_total_steps
from lightning_ddpx.trainer.strategy import DDPXStrategy

CHECKPOINT = Path("checkpoints", "last.ckpt")
SUMMARY = Path("summary.json")
_DEFAULT_EPOCHS = 20
_DEFAULT_CPU_RANKS = 2


def build_trainer(settings: dict[str, Any]) -> Trainer:
    node = dict(settings["trainer"])
    if node["accelerator"] == "auto":
        # Lightning's own choice on Apple silicon is MPS, which no distributed strategy supports.
        node["accelerator"] = "cuda" if torch.cuda.is_available() else "cpu"
    if node["devices"] == "auto" and node["accelerator"] == "cpu":
        node["devices"] = _DEFAULT_CPU_RANKS
    if node["max_epochs"] is None and node["max_steps"] == -1:
        node["max_epochs"] = max(_DEFAULT_EPOCHS, node["min_epochs"] or 0)
    for name in ("accumulate_grad_batches", "log_every_n_steps", "check_val_every_n_epoch"):
        if node[name] is not None and node[name] < 1:
            raise ValueError(f"trainer.{name} must be at least 1, but is {node[name]}.")
    if node["overfit_batches"]:
        raise ValueError("trainer.overfit_batches cannot deal batches to the ranks. Use trainer.limit_train_batches.")
    if node["barebones"]:
        node.update(logger=False, log_every_n_steps=None)

    trainer = build(
        "trainer",
        node,
        strategy=build("strategy", node["strategy"]),
        logger=build("logger", node["logger"]),
        callbacks=_callbacks(settings),
    )
    if isinstance(trainer.strategy, DDPXStrategy):
        trainer.strategy.validate_devices()
    elif getattr(trainer.strategy, "process_group_backend", None) == "nccl" and node["accelerator"] == "cpu":
        raise ValueError("strategy.process_group_backend=nccl needs CUDA devices. Use gloo on the CPU.")
    return trainer


def build_data(settings: dict[str, Any]) -> MEDSDataModule:
    node = settings["data"]
    if node["root"] is None:
        # Every rank makes the same cohort, so none has to wait for another.
        with tempfile.TemporaryDirectory() as folder:
            return build("data", node, root=write_synthetic_cohort(folder))
    root, output_dir = Path(str(node["root"])).expanduser().resolve(), Path(settings["output_dir"])
    if output_dir.is_relative_to(root):
        raise ValueError(f"output_dir ({output_dir}) lies inside data.root, which is never written to. Choose another.")
    return build("data", node, root=root)


def build_model(settings: dict[str, Any], data: MEDSDataModule) -> MEDSContrastiveModule:
    # `dropout` reaches the encoder by interpolation.
    node = {name: value for name, value in settings["model"].items() if name != "dropout"}
    encoder = build("model.encoder", node["encoder"], vocabulary_size=len(data.vocabulary))
    loss = build("loss", settings["loss"])
    return build("model", node, encoder=encoder, vocabulary=data.vocabulary, loss=loss, config=settings)


def check_schedule(settings: dict[str, Any], trainer: Trainer, data: MEDSDataModule) -> None:
    """Try what Lightning would otherwise first try inside the ranks."""
    batches, limit = len(data.train_dataloader()), trainer.limit_train_batches
    batches = min(batches, limit) if isinstance(limit, int) else math.floor(batches * limit)
    if limit and not batches:
        raise ValueError(f"trainer.limit_train_batches={limit} leaves no batch.")
    interval = trainer.val_check_interval
    if isinstance(interval, int) and interval > batches > 0 and trainer.check_val_every_n_epoch is not None:
        raise ValueError(
            f"trainer.val_check_interval={interval} is more than the {batches} batches of an epoch. "
            "To count across epochs, add trainer.check_val_every_n_epoch=null."
        )
    if (limit := trainer.limit_val_batches) and len(data.val_dataloader()) * limit < 1:
        raise ValueError(f"trainer.limit_val_batches={limit} leaves no batch.")

    model = settings["model"]
    if model["optimizer"] is None:
        return
    optimizer = build("model.optimizer", model["optimizer"], params=[torch.zeros(1, 1, requires_grad=True)])
    if model["scheduler"] is None:
        return
    length = {}
    if needs_total_steps(bind("model.scheduler", model["scheduler"])):
        if trainer.max_epochs == -1 and trainer.max_steps == -1:
            raise ValueError("A run without an end needs model.scheduler.total_steps, or model.scheduler=null.")
        length = {"total_steps": 100}
    build("model.scheduler", model["scheduler"], optimizer=optimizer, **length)


def _callbacks(settings: dict[str, Any]) -> list[Callback]:
    node, output_dir = settings["trainer"], Path(settings["output_dir"])
    given = node["callbacks"] or []
    callbacks = [build("trainer.callbacks", item) for item in (given if isinstance(given, list) else [given])]
    callbacks += [SeedEachEpoch(settings["seed"]), RunFacts(output_dir / SUMMARY)]
    if node["barebones"]:
        return callbacks
    if node["enable_progress_bar"] is not False and not any(isinstance(item, ProgressBar) for item in callbacks):
        callbacks.append(StepBar())
    if node["enable_checkpointing"] is not False and not node["fast_dev_run"]:
        callbacks.append(LastCheckpoint(output_dir / CHECKPOINT))
    return callbacks
