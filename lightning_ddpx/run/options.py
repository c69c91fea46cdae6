"""Checks the strategies' arguments, and maps those of `DDPStrategy` to ours."""

import math
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from numbers import Real
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState

from lightning_ddpx.comm.groups import check_backend
from lightning_ddpx.comm.team import DEFAULT_TIMEOUT_SECONDS
from lightning_ddpx.sync import arguments
from lightning_ddpx.sync.arguments import check_flag
from lightning_ddpx.sync.comm_hook import check_hook
from lightning_ddpx.sync.wrapper import DistributedDataParallel, check_grad_sync

# Added to torch's timeout. Ranks take seconds to start, and our own should come first, since its message says more.
START_SECONDS = 30
_NAMES = {"ddpx": "popen", "ddpx_spawn": "spawn", "ddpx_fork": "fork", "ddpx_notebook": "fork"}


class Options:
    """The settings that the Trainer's strategy and Fabric's have in common. Users may change them before a run."""

    def choose_sync(
        self,
        bucket_size_mb: float,
        broadcast_buffers: bool | None,
        grad_sync: str,
        shard_optimizer: bool,
        torchs: Mapping[str, Any],
    ) -> None:
        self._torchs = arguments.resolve("DDPXStrategy", bucket_size_mb, broadcast_buffers, torchs)
        check_grad_sync(grad_sync)
        self.bucket_size_mb, self.broadcast_buffers = self._torchs.bucket_size_mb, self._torchs.broadcast_buffers
        self.grad_sync = grad_sync
        self.shard_optimizer = check_sharding(shard_optimizer, grad_sync)

    def choose_run(
        self, backend: str, torchs_backend: str | None, timeout: Any, check_every: int | None, uneven: str
    ) -> None:
        self.backend = resolve_backend(backend, torchs_backend)
        self.timeout = resolve_timeout(timeout)
        self.check_replicas_every_n_steps = check_interval("check_replicas_every_n_steps", check_every)
        self.uneven = check_uneven(uneven)
        self.resolved_backend: str | None = None  # known once a run has begun


def wrap(module: nn.Module, chosen: Options, device_ids: Sequence[torch.device] = ()) -> DistributedDataParallel:
    torchs = chosen._torchs
    return DistributedDataParallel(
        module,
        device_ids,
        broadcast_buffers=chosen.broadcast_buffers,
        bucket_size_mb=chosen.bucket_size_mb,
        grad_sync=chosen.grad_sync,
        backend=chosen.backend,
        forward_sync_buffers=None if torchs.forward_sync_buffers is None else chosen.broadcast_buffers,
        init_sync=torchs.init_sync,
        output_device=torchs.output_device,
    )


def common_to_ranks(chosen: Options) -> dict[str, Any]:
    """The settings that must be the same on all. The team compares the backend."""
    names = "bucket_size_mb", "broadcast_buffers", "shard_optimizer", "check_replicas_every_n_steps", "uneven"
    return {name: getattr(chosen, name) for name in names}


def interval_of_checks(chosen: Options) -> int | None:
    may_drift = chosen.grad_sync == "no_sync" and not chosen.check_replicas_every_n_steps
    return None if may_drift else chosen.check_replicas_every_n_steps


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


def torch_timeout(seconds: float) -> timedelta:
    return timedelta(seconds=seconds + START_SECONDS)


def resolve_timeout(timeout: float | timedelta | None) -> float:
    return DEFAULT_TIMEOUT_SECONDS if timeout is None else check_duration("timeout", timeout)


def check_duration(name: str, value: float | timedelta) -> float:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not 0 < seconds < math.inf:
        raise ValueError(f"{name} must be a positive number of seconds or a timedelta, not {value!r}.")
    return float(seconds)


def check_sharding(shard_optimizer: Any, grad_sync: str) -> bool:
    if (shards := check_flag("shard_optimizer", shard_optimizer)) and grad_sync == "no_sync":
        raise ValueError("shard_optimizer=True needs averaged gradients, so it contradicts grad_sync='no_sync'.")
    return shards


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
    if hook is not None and wrapper is None:
        check_hook(hook)
    if hook is not None and grad_sync == "no_sync":
        raise ValueError("ddp_comm_hook would never run with grad_sync='no_sync'.")


def check_start_method(method: str) -> None:
    choices = ("popen", "spawn", "fork", "forkserver")
    if method not in choices:
        raise ValueError(f"start_method must be one of {', '.join(choices)}, not {method!r}.")
