"""See to it that nothing on the command line is misread, or ignored in silence."""

import re
from collections.abc import Iterable
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

_KEYS = "task seed output_dir ckpt_path checkpoint_every_n_steps profile probe data model loss strategy trainer logger"
_PATHS = ("data.root", "data.labels", "data.cache_dir", "ckpt_path", "output_dir")
_ONLY_FOR_TRAINING = (
    *("checkpoint_every_n_steps", "profile", "loss", "logger", "data.views", "data/views", "data.seed"),
    *("model.optimizer", "model.scheduler", "model.dropout", "model.projection_width", "model.micro_batch_size"),
    *("model.encoder.dropout", "model.encoder.sharded", "trainer.max_", "trainer.min_", "trainer.accumulate"),
    *("trainer.limit_train", "trainer.limit_val", "trainer.val_", "trainer.check_val", "trainer.gradient_clip"),
)
_UNUSED = {"pretrain": ("probe", "data.labels"), "embed": ("probe", *_ONLY_FOR_TRAINING), "probe": _ONLY_FOR_TRAINING}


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


def check_keys(settings: dict[str, Any], given: set[str]) -> None:
    if "experiment" in settings:
        raise ValueError(
            "The experiment's file must begin with the line `# @package _global_`, with no byte-order mark before it."
        )
    if unknown := sorted(settings.keys() - set(_KEYS.split())):
        raise ValueError(f"Nothing reads {', '.join(unknown)}. The keys are: {', '.join(sorted(_KEYS.split()))}.")
    if settings["task"] != "pretrain":  # pretrain hands these to the data module, which knows its own
        known = {"_target_", "root", "labels", "cache_dir", "batch_size", "max_events", "num_workers", "seed", "views"}
        if unknown := sorted(settings["data"].keys() - known):
            raise ValueError(f"Nothing in task={settings['task']} reads data.{unknown[0]}.")
    for key in {"strategy", "logger"} & {key.split(".")[0] for key in given}:
        if settings["trainer"].get(key) != settings.get(key):
            raise ValueError(f"trainer.{key} replaces all of `{key}`, so the override of `{key}` would have no effect.")


def unused_by_task(task: str, given: set[str]) -> list[str]:
    """These are named and not refused, so that one command line can serve all three tasks."""
    return sorted(key for key in given if key.startswith(_UNUSED[task]))
