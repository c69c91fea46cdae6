"""Build a run's trainer, data and model from its settings, and find their faults while no rank has started."""

import inspect
import math
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar

from lightning_ddpx.cli.callbacks import Curves, RunFacts, SeedEachBatch, StepBar
from lightning_ddpx.cli.checkpoints import LastCheckpoint, StandAlone
from lightning_ddpx.cli.divergence import StopOnDivergence
from lightning_ddpx.cli.inputs import data_root
from lightning_ddpx.cli.outputs import FINETUNING_STATE
from lightning_ddpx.cli.overrides import WINDOW_ONLY
from lightning_ddpx.cli.settings import bind, build
from lightning_ddpx.meds import MEDSContrastiveModule, MEDSDataModule
from lightning_ddpx.meds.checks import check_integer
from lightning_ddpx.meds.module import needs_total_steps
from lightning_ddpx.trainer.bookmarks import KeepBookmark
from lightning_ddpx.trainer.private.checking import check_lightning
from lightning_ddpx.trainer.private.versions import known_trainer_arguments
from lightning_ddpx.trainer.profiler import StepProfiler
from lightning_ddpx.trainer.strategy import DDPXStrategy

CHECKPOINT = Path("checkpoints", "last.ckpt")
FACTS = Path(".ranks.json")
CURVES = Path("curves.png")
_DEFAULT_EPOCHS = 20
_DEFAULT_CPU_RANKS = 2


def build_trainer(settings: dict[str, Any], training: bool = True) -> Trainer:
    node = known_trainer_arguments(lightning.__version__, settings["trainer"])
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
    if not training:
        node.update(logger=False, enable_checkpointing=False)

    trainer = build(
        "trainer",
        node,
        strategy=build("strategy", node["strategy"]),
        logger=build("logger", node["logger"]),
        callbacks=_callbacks(settings, training),
    )
    check_lightning(trainer)  # bookmarks hook its loops under any strategy
    if isinstance(trainer.strategy, DDPXStrategy):
        trainer.strategy.validate_devices()
    elif getattr(trainer.strategy, "process_group_backend", None) == "nccl" and node["accelerator"] == "cpu":
        raise ValueError("strategy.process_group_backend=nccl needs CUDA devices. Use gloo on the CPU.")
    elif training and trainer.world_size > 1:
        encoder = settings["model"].get("encoder") or {}
        for key, wanted in (("profile", settings["profile"]), ("model.encoder.sharded", encoder.get("sharded"))):
            if wanted:
                raise ValueError(f"{key}=true needs strategy=ddpx.")
    return trainer


def build_data(settings: dict[str, Any], **objects: Any) -> MEDSDataModule:
    node = {name: value for name, value in settings["data"].items() if name not in WINDOW_ONLY}
    return build("data", node, root=data_root(settings), **objects)


def build_model(settings: dict[str, Any], data: MEDSDataModule) -> LightningModule:
    """A user's own module is given those of `vocabulary`, `vocabulary_size`, `loss` and `config` that it takes."""
    node, objects = dict(settings["model"]), {"vocabulary_size": len(data.vocabulary)}
    target = bind("model", {"_target_": node["_target_"]}).func  # type: ignore[attr-defined]
    takes = inspect.signature(target).parameters
    is_meds = isinstance(target, type) and issubclass(target, MEDSContrastiveModule)
    given: dict[str, Any] = {}
    if node.get("encoder") is not None:
        given["encoder"] = build("model.encoder", node["encoder"], **objects)
        if "dropout" not in takes:  # it has reached the encoder by interpolation
            node.pop("dropout", None)
    offered = {**objects, "vocabulary": data.vocabulary, "loss": build("loss", settings["loss"]), "config": settings}
    passed_on = set()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in takes.values()):
        passed_on = {"loss", "vocabulary", "config"} if is_meds else {"loss"}
    given |= {name: value for name, value in offered.items() if name in takes or name in passed_on}
    if settings["loss"] is not None and "loss" not in given:
        raise ValueError(f"{node['_target_']} takes no `loss`, so loss.* would have no effect. Add loss=none.")
    if not is_meds and node.get("scheduler") and needs_total_steps(bind("model.scheduler", node["scheduler"])):
        raise ValueError(f"Set model.scheduler.total_steps: {node['_target_']} does not fill it in.")
    return build("model", node, **given)


def check_limits(trainer: Trainer, batches: int, tuning_batches: int) -> None:
    limit = trainer.limit_train_batches
    batches = min(batches, limit) if isinstance(limit, int) else math.floor(batches * limit)
    if limit and not batches:
        raise ValueError(f"trainer.limit_train_batches={limit} leaves no batch.")
    interval = trainer.val_check_interval
    if isinstance(interval, int) and interval > batches > 0 and trainer.check_val_every_n_epoch is not None:
        raise ValueError(
            f"trainer.val_check_interval={interval} is more than the {batches} batches of an epoch. "
            "To count across epochs, add trainer.check_val_every_n_epoch=null."
        )
    if (limit := trainer.limit_val_batches) and tuning_batches * limit < 1:
        raise ValueError(f"trainer.limit_val_batches={limit} leaves no batch.")


def check_schedule(settings: dict[str, Any], trainer: Trainer, data: MEDSDataModule) -> None:
    """Try what Lightning would otherwise first try inside the ranks."""
    check_limits(trainer, len(data.train_dataloader()), len(data.val_dataloader()))
    model = settings["model"]
    if model.get("optimizer") is None:
        return
    optimizer = build("model.optimizer", model["optimizer"], params=[torch.zeros(1, 1, requires_grad=True)])
    if model.get("scheduler") is None:
        return
    length = {}
    if needs_total_steps(bind("model.scheduler", model["scheduler"])):
        if trainer.max_epochs == -1 and trainer.max_steps == -1:
            raise ValueError("A run without an end needs model.scheduler.total_steps, or model.scheduler=null.")
        length = {"total_steps": 100}
    build("model.scheduler", model["scheduler"], optimizer=optimizer, **length)


def _callbacks(settings: dict[str, Any], training: bool) -> list[Callback]:
    node, output_dir = settings["trainer"], Path(settings["output_dir"])
    given = node["callbacks"] or []
    callbacks = [build("trainer.callbacks", item) for item in (given if isinstance(given, list) else [given])]
    for name, kind in (("profile", bool), ("checkpoint_every_n_steps", int)):
        if type(settings[name]) is not kind:
            raise TypeError(f"{name}={settings[name]!r} is not valid. It takes {kind.__name__}.")
    check_integer("checkpoint_every_n_steps", settings["checkpoint_every_n_steps"], 1)
    callbacks.append(RunFacts(output_dir / FACTS))
    if not training:
        return callbacks
    callbacks.append(SeedEachBatch(settings["seed"]))
    if settings["task"] == "finetune":
        callbacks, checkpoint = [KeepBookmark(), *callbacks], Path(FINETUNING_STATE)
    else:
        callbacks, checkpoint = [*callbacks, StandAlone(settings), Curves(output_dir / CURVES)], CHECKPOINT
    callbacks.append(StopOnDivergence(settings["checkpoint_every_n_steps"]))
    if settings["profile"]:
        callbacks.append(StepProfiler())
    if node["barebones"]:
        return callbacks
    if node["enable_progress_bar"] is not False and not any(isinstance(item, ProgressBar) for item in callbacks):
        callbacks.append(StepBar())
    if node["enable_checkpointing"] is not False and not node["fast_dev_run"]:
        callbacks.append(LastCheckpoint(output_dir / checkpoint, settings["checkpoint_every_n_steps"]))
    return callbacks
