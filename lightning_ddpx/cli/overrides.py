"""See to it that nothing on the command line is misread, or ignored in silence."""

import inspect
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString
from hydra.utils import get_object
from omegaconf import DictConfig, OmegaConf

from lightning_ddpx.cli.config_files import leaves
from lightning_ddpx.cli.hints import nearest

_KEYS = (
    "task seed output_dir ckpt_path init_from resume checkpoint_every_n_steps profile "
    "probe finetune predict data model loss strategy trainer logger"
)
_PATHS = ("data.root", "data.labels", "data.cache_dir", "ckpt_path", "init_from", "output_dir", "logger.save_dir")
WINDOW_ONLY = ("labels", "keep", "lookback_hours")
"""The keys under `data` that are not the data module's."""
# Arguments that the run fills in, and from what.
_SUPPLIED = {
    "probe.seed": "`seed`",
    "model.loss": "`loss`",
    "model.config": "the run's settings",
    "model.vocabulary": "the data",
    "model.vocabulary_size": "the data",
    "model.encoder.vocabulary_size": "the data",
}
_FOR_PRETRAINING = (
    *("init_from", "loss", "data.views", "data/views", "data.seed", "model.optimizer", "model.scheduler"),
    *("model.projection_width", "model.micro_batch_size", "model.encoder.sharded"),
)
_FOR_TRAINING = (
    *_FOR_PRETRAINING,
    *("finetune", "resume", "checkpoint_every_n_steps", "profile", "logger", "model.dropout", "model.encoder.dropout"),
    *("trainer.max_", "trainer.min_", "trainer.accumulate", "trainer.limit_train", "trainer.limit_val"),
    *("trainer.val_", "trainer.check_val", "trainer.gradient_clip"),
)
_FOR_PROBING = ("probe.held_out", "probe.fractions", "probe.draws")
_UNUSED = {
    "pretrain": ("probe", "finetune", "predict", *(f"data.{key}" for key in WINDOW_ONLY)),
    "embed": ("probe", "predict", *_FOR_TRAINING),
    "probe": ("predict", *_FOR_TRAINING),
    "finetune": ("predict", *_FOR_PROBING, *_FOR_PRETRAINING),
    "predict": (*_FOR_PROBING, "probe.inverse_penalties", "probe.summary_codes", *_FOR_TRAINING),
}


@dataclass(frozen=True)
class Given:
    """The keys that the user has set."""

    typed: set[str]
    from_files: dict[str, str]  # and the choice that brought each

    @property
    def chosen(self) -> set[str]:
        return self.typed | self.from_files.keys()

    def source_of(self, key: str) -> str:
        """The choice whose file has set it, or nothing if it is typed or our default."""
        return "" if key in self.typed else self.from_files.get(key, "")


def quote_paths(arguments: list[str]) -> list[str]:
    """Hydra's grammar refuses accents and brackets outside quotes, and reads the folder `1.10` as the number 1.1."""
    sweep = bool({"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(arguments))
    quoted = []
    for argument in arguments:
        key, _, value = argument.partition("=")
        if key.lstrip("+") in _PATHS and value not in ("", "null") and value[0] not in "'\"":
            paths = re.split(r",(?![^{]*})", value) if sweep else [value]  # but not within an interpolation
            argument = f"{key}={','.join(map(quote, paths))}"
        quoted.append(argument)
    return quoted


def quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def given_keys(overrides: Iterable[str]) -> set[str]:
    return {line.lstrip("+~").split("=")[0] for line in overrides}


def check_paths(config: DictConfig) -> None:
    """An unset shell variable leaves an empty path, which would mean the working folder."""
    for key in _PATHS:
        if OmegaConf.select(config, key, throw_on_resolution_failure=False) == "":
            raise ValueError(f"{key} is empty. Give a path, or leave it out.")


def check_keys(settings: dict[str, Any], given: set[str]) -> None:
    if "experiment" in settings:
        raise ValueError(
            "The experiment's file must begin with the line `# @package _global_`, with no byte-order mark before it."
        )
    if unknown := sorted(settings.keys() - set(_KEYS.split())):
        hint = nearest(unknown[0], _KEYS.split()) or f" The keys are: {', '.join(sorted(_KEYS.split()))}."
        raise ValueError(f"Nothing reads {', '.join(unknown)}.{hint}")
    for key, source in _SUPPLIED.items():
        if any(f"{leaf}.".startswith(f"{key}.") for leaf, _ in leaves(settings)):
            raise ValueError(f"{key} would have no effect: it comes from {source}.")
    if settings["task"] != "pretrain":  # pretrain hands these to the data module, which knows its own
        known = {"_target_", "root", "cache_dir", "batch_size", "max_events", "num_workers", "seed", "views"}
        if unknown := sorted(settings["data"].keys() - known - set(WINDOW_ONLY)):
            hint = nearest(f"data.{unknown[0]}", (f"data.{key}" for key in (*known, *WINDOW_ONLY)))
            raise ValueError(f"Nothing in task={settings['task']} reads data.{unknown[0]}.{hint}")
    for key in {"strategy", "logger"} & {key.split(".")[0] for key in given}:
        if settings["trainer"].get(key) != settings.get(key):
            raise ValueError(f"trainer.{key} replaces all of `{key}`, so the override of `{key}` would have no effect.")


def check_fit(settings: dict[str, Any], given: Given) -> None:
    """An experiment is written for one encoder and one kind of views, and its keys stay when another is chosen."""
    values = dict(leaves(settings))
    for node in ("model.encoder", "data.views", "model.optimizer", "model.scheduler", "loss"):
        if (target := values.get(f"{node}._target_")) is None:
            continue
        takes = inspect.signature(get_object(target)).parameters
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in takes.values()):
            continue
        # Our files offer it to any encoder, and command lines from before it cannot know to drop it.
        if node == "model.encoder" and "snapshots" not in takes and "model.encoder.snapshots" not in given.typed:
            settings["model"]["encoder"].pop("snapshots", None)
            values.pop("model.encoder.snapshots", None)
        keys = [key for key in values if given.source_of(key) and key.rpartition(".")[0] == node]
        if foreign := [key for key in keys if not key.endswith("_") and key.rpartition(".")[2] not in takes]:
            raise ValueError(
                f"{given.source_of(foreign[0])} sets {' and '.join(foreign)}, which {target} does not take. "
                f"To do without, add {' '.join(repr(f'~{key}') for key in foreign)}."
            )


def unused_by_task(task: str, given: set[str]) -> list[str]:
    """These are named and not refused, so that one command line can serve all tasks."""
    return sorted(key for key in given if key.startswith(_UNUSED[task]))
