"""All that we do differently on some releases of Lightning. Each function asks the package of the object at hand."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lightning_ddpx.run.patches import assigned, wrapped
from lightning_ddpx.trainer.packages import home_of

Version = tuple[int, ...]

# The releases on which our tests have run. pyproject.toml's requirement, .ci/matrix and docs/versions.md follow them.
SEEN = (
    "2.4.0",
    *("2.5.0", "2.5.0.post0", "2.5.1", "2.5.1.post0", "2.5.2", "2.5.3", "2.5.4", "2.5.5", "2.5.6"),
    *("2.6.0", "2.6.1", "2.6.4", "2.6.5", "2.6.6"),
)

# The first release with each.
RESTART_STAGES = UNCOMPILED_LOGGING = 2, 5, 0
SIGTERM_BROADCAST = 2, 5, 2
IS_RESUMING = LOADER_IN_KEYS = SAVE_ON_EXCEPTION = 2, 5, 3
STOPPING_REASON = TIMED_VALIDATION = WEIGHT_AVERAGING = WEIGHTS_ONLY = 2, 6, 0
# Of the Trainer's later arguments: the first release with each, and its default.
_TRAINER_ARGUMENTS = {"model_registry": ((2, 5, 1), None), "enable_autolog_hparams": ((2, 6, 0), True)}


@functools.cache
def parse(version: str) -> Version:
    """A pre-release counts as its release."""
    numbers = re.match(r"(\d*)\.?(\d*)\.?(\d*)", version)
    assert numbers is not None
    return tuple(int(number or 0) for number in numbers.groups())


def has(owner: object, feature: Version) -> bool:
    return parse(home_of(owner).__version__) >= feature


def known_trainer_arguments(version: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Without those that this release lacks, which must be at their defaults."""
    known = dict(arguments)
    for name, (since, default) in _TRAINER_ARGUMENTS.items():
        if parse(version) < since and known.pop(name, default) != default:
            raise ValueError(f"trainer.{name} needs Lightning {'.'.join(map(str, since))}, and this is {version}.")
    return known


def stop_restarting(loop: Any) -> None:
    if has(loop, RESTART_STAGES):
        loop.on_iteration_done()
    else:
        loop._restarting = False  # the fit loop's setter would overrule it


def is_resuming(fit_loop: Any) -> bool:
    """Whether it keeps, for its first epoch, the iterators that it made with the loaders."""
    return has(fit_loop, IS_RESUMING) and fit_loop.is_resuming


def validates_by_the_clock(trainer: Any) -> bool:
    return has(trainer, TIMED_VALIDATION) and trainer._val_check_time_interval is not None


def loading_options(owner: object, weights_only: bool | None) -> dict[str, Any]:
    """For `Trainer.fit` and its kin, and for a strategy's `load_checkpoint`."""
    return {"weights_only": weights_only} if has(owner, WEIGHTS_ONLY) else {}


def loads_weights_only(owner: object, weights_only: bool | None) -> bool | None:
    """What Lightning passes to `torch.load`."""
    return weights_only if weights_only is not None or has(owner, WEIGHTS_ONLY) else False


def log_with_loaders_in_keys(module: Any, values: dict[str, Any], **options: Any) -> None:
    """An older `self.log` refuses a key that names a loader, so the key is disguised until it reaches the results."""
    if has(module, LOADER_IN_KEYS):
        module.log_dict(values, add_dataloader_idx=False, **options)
        return
    keys = {key.replace("/dataloader_idx_", "/loader_"): key for key in values}

    def log(plain: Callable[..., None], hook: str, name: str, *args: Any, **kwargs: Any) -> None:
        plain(hook, keys.get(name, name), *args, **kwargs)

    with wrapped(module.trainer._results, "log", log):
        module.log_dict({name: values[key] for name, key in keys.items()}, add_dataloader_idx=False, **options)


def keeping_out_of_compiler(results: Any) -> contextlib.AbstractContextManager[None]:
    """The compiler would trace an older collection of results, and fail in it."""
    if has(results, UNCOMPILED_LOGGING):
        return contextlib.nullcontext()
    return assigned(results, "log", torch.compiler.disable(results.log))


@contextlib.contextmanager
def noting_early_stops(callback: Any, stopped_by: set[str]) -> Iterator[None]:
    """An older `EarlyStopping` does not save that it has stopped the fit. In here, it adds its key to `stopped_by`."""
    with contextlib.ExitStack() as undo:
        if not has(callback, STOPPING_REASON):
            evaluate = functools.partial(_evaluate_and_note, callback.state_key, stopped_by)
            undo.enter_context(wrapped(callback, "_evaluate_stopping_criteria", evaluate))
        yield


def _evaluate_and_note(key: str, stopped_by: set[str], evaluate: Callable[..., Any], *args: Any) -> Any:
    should_stop, reason = evaluate(*args)
    if should_stop:
        stopped_by.add(key)
    return should_stop, reason
