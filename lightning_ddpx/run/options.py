"""Checks the strategy's arguments, and maps those of `DDPStrategy` to ours."""

import math
from collections.abc import Callable
from datetime import timedelta
from numbers import Real
from typing import Any

from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState

from lightning_ddpx.comm.groups import check_backend
from lightning_ddpx.comm.team import DEFAULT_TIMEOUT_SECONDS
from lightning_ddpx.sync.plan import bucket_bytes

DEFAULT_BUCKET_SIZE_MB = 25
# Any graph works, nothing is cached about it, and gradients are always stored once.
NEEDLESS = ("find_unused_parameters", "static_graph", "gradient_as_bucket_view")
_NAMES = {"ddpx": "popen", "ddpx_spawn": "spawn", "ddpx_fork": "fork", "ddpx_notebook": "fork"}


def register_names(registry: Any, build: Callable[..., Any]) -> None:
    """Each of `ddp`'s, with an x."""
    for name, method in _NAMES.items():
        description = f"lightning_ddpx's data-parallel strategy, with start_method={method!r}"
        for alias in (name, f"{name}_find_unused_parameters_true", f"{name}_find_unused_parameters_false"):
            registry.register(alias, build, description=description, override=True, start_method=method)


def resolve_backend(backend: str, process_group_backend: str | None) -> str:
    if process_group_backend not in (None, "gloo", "nccl"):
        raise ValueError(f"process_group_backend must be 'gloo' or 'nccl', not {process_group_backend!r}.")
    if backend == "auto":
        backend = process_group_backend or backend
    check_backend(backend)
    if process_group_backend not in (None, torch_backend(backend)):
        raise ValueError(f"backend={backend!r} contradicts process_group_backend={process_group_backend!r}.")
    return backend


def torch_backend(backend: str) -> str | None:
    return {"auto": None, "shm": "gloo"}.get(backend, backend)


def resolve_bucket_size(bucket_size_mb: float, bucket_cap_mb: float | None) -> float:
    if bucket_cap_mb is not None and bucket_size_mb not in (DEFAULT_BUCKET_SIZE_MB, bucket_cap_mb):
        raise ValueError(f"bucket_size_mb={bucket_size_mb} contradicts bucket_cap_mb={bucket_cap_mb}. Give one.")
    size = bucket_size_mb if bucket_cap_mb is None else bucket_cap_mb
    bucket_bytes(size)
    return size


def resolve_timeout(timeout: float | timedelta | None) -> float:
    return DEFAULT_TIMEOUT_SECONDS if timeout is None else check_duration("timeout", timeout)


def check_duration(name: str, value: float | timedelta) -> float:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not 0 < seconds < math.inf:
        raise ValueError(f"{name} must be a positive number of seconds or a timedelta, not {value!r}.")
    return float(seconds)


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, not {value!r}.")
    return value


def check_sharding(shard_optimizer: Any, grad_sync: str) -> bool:
    if check_flag("shard_optimizer", shard_optimizer) and grad_sync == "no_sync":
        raise ValueError("shard_optimizer=True needs averaged gradients, so it contradicts grad_sync='no_sync'.")
    return shard_optimizer


def check_interval(name: str, value: Any) -> int | None:
    if value is not None and (type(value) is not int or value < 0):
        raise ValueError(f"{name} must be a number of steps, 0 for only at the end, or None for never, not {value!r}.")
    return value


def check_uneven(value: Any) -> str:
    choices = ("auto", "exact", "pad")
    if value not in choices:
        raise ValueError(f"uneven must be one of {', '.join(choices)}, not {value!r}.")
    return value


def check_comm_hook(hook: Any, state: Any, wrapper: Any, averaging_period: int | None, grad_sync: str) -> None:
    if averaging_period is not None or isinstance(state, PostLocalSGDState):
        raise ValueError("Post-local SGD and model_averaging_period are not supported: they let replicas differ.")
    if hook is None and (state is not None or wrapper is not None):
        raise ValueError("ddp_comm_state and ddp_comm_wrapper have no effect without ddp_comm_hook.")
    if hook is not None and not callable(hook):
        raise ValueError(f"ddp_comm_hook must be a function, not {hook!r}.")
    if hook is not None and grad_sync == "no_sync":
        raise ValueError("ddp_comm_hook would never run with grad_sync='no_sync'.")


def check_others(options: dict[str, Any]) -> None:
    if unknown := [name for name in options if name not in NEEDLESS]:
        raise TypeError(f"DDPXStrategy does not support the argument {', '.join(unknown)}.")
    for name, value in options.items():
        check_flag(name, value)


def check_start_method(method: str) -> None:
    choices = ("popen", "spawn", "fork", "forkserver")
    if method not in choices:
        raise ValueError(f"start_method must be one of {', '.join(choices)}, not {method!r}.")
