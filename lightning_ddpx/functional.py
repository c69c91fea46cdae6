"""Helpers for hand-written training loops. Each also works on the CPU, and with no process group."""

import enum
import random
from collections.abc import Sized
from itertools import chain
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DistributedSampler

from lightning_ddpx.comm.agree import first_difference
from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.collectives import average_in_place
from lightning_ddpx.comm.groups import find_team
from lightning_ddpx.data.samplers import UnpaddedSampler
from lightning_ddpx.sharding.clipping import clip_by_norm
from lightning_ddpx.sharding.embedding import DistEmbedding, shards_in
from lightning_ddpx.sharding.shard import split_tables
from lightning_ddpx.sharding.state import move_state, own_state, whole_state
from lightning_ddpx.sync.batchnorm import has_batch_norm, synchronize_batch_norm
from lightning_ddpx.sync.comparing import check_same_tensors
from lightning_ddpx.sync.inventory import Inventory
from lightning_ddpx.sync.leftovers import average_leftover
from lightning_ddpx.sync.wrapper import DistributedDataParallel

__all__ = [
    "average_params_grads",
    "clip_grad_norm",
    "device",
    "get_dataset_sampler",
    "has_batch_norm",
    "load_optimiser_state",
    "optimiser_state",
    "optimiser_to",
    "seed_generators",
    "to",
]

_Device = str | torch.device | enum.Enum  # the last is ddpw's `Device`
_DDPW_DEVICES = {"cpu": "cpu", "gpu": "cuda", "slurm": "cuda", "mps": "mps"}


class _Platform(Protocol):
    @property
    def world_size(self) -> int: ...


class _Averaging(NamedTuple):
    choice: tuple[bool, bool]  # params and grads
    sparse_dims: list[int | None]  # of each gradient: 0 if it is dense, and None if there is none


_AVERAGE = Call("average_params_grads", filler=Filler.COUNTS, idle=Idle.MUST_CALL, facts=_Averaging)


def seed_generators(seed: int) -> None:
    """Seed Python, NumPy, torch and every GPU."""
    np.random.seed(seed)  # first, since it is the one that refuses some seeds
    random.seed(seed)
    torch.manual_seed(seed)


@torch.no_grad()
def average_params_grads(module: nn.Module, params: bool = False, grads: bool = True) -> None:
    """Replace the parameters, their gradients or both by the mean over the ranks. Every rank must call it.

    A missing gradient counts as zero, and stays None if no rank has one. A `DistEmbedding` is left alone: its rows
    have no replicas, and its backward has averaged their gradient.
    """
    team = find_team()
    if team.size == 1:
        return
    named = Inventory(module).parameters
    check_same_tensors(team, named, "for average_params_grads")
    parameters = [one for one in named.values() if one.is_floating_point() or one.is_complex()]
    mine = [None if one.grad is None else one.grad.sparse_dim() * one.grad.is_sparse for one in parameters]
    answers = team.exchange(_AVERAGE, _Averaging((params, grads), mine))
    if difference := first_difference(answers.facts, key=lambda answer: answer.choice):
        raise ValueError(
            f"average_params_grads: rank 0 passed (params, grads) = {difference.first.choice} but rank "
            f"{difference.rank} passed {difference.other.choice}."
        )
    tensors: list[Tensor] = list(parameters) if params else []
    for position, parameter in enumerate(parameters if grads else ()):
        sparse_dims = {dims for answer in answers.values() if (dims := answer.sparse_dims[position]) is not None}
        if not sparse_dims:
            continue
        if 0 not in sparse_dims:
            parameter.grad = average_leftover(team, parameter, parameter.grad, max(sparse_dims))
            continue
        parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
        tensors.append(parameter.grad)
    average_in_place(team, tensors)


def clip_grad_norm(module: nn.Module, max_norm: float) -> Tensor:
    """Like `torch.nn.utils.clip_grad_norm_`, with all rows of a `DistEmbedding` and with sparse gradients."""
    return clip_by_norm(find_team(), module.parameters(), shards_in(module), max_norm)


def optimiser_to(optimiser: Optimizer, device: _Device) -> None:
    """Move the optimiser's state, however nested. Step counters move only if it is fused or capturable."""
    target = _torch_device(device)
    for parameter in optimiser.state:
        move_state(optimiser, parameter, target)


def optimiser_state(optimiser: Optimizer) -> dict[str, Any]:
    """Its `state_dict` with all rows of a `DistEmbedding`. Every rank must call it, and rank 0 gets the one to save."""
    team = find_team()
    return optimiser.state_dict() if team.size == 1 else whole_state(team, optimiser, split_tables(), is_sharded=False)


def load_optimiser_state(optimiser: Optimizer, state: dict[str, Any]) -> None:
    """Load what `optimiser_state` gave on any number of ranks, or a plain model's. Each rank takes its own rows."""
    optimiser.load_state_dict(own_state(state, optimiser, split_tables(), foreign=()))


def to(module: nn.Module, local_rank: int, sync_modules: bool = True, device: _Device | None = None) -> nn.Module:
    """Move `module` to this rank's device and, if there are other ranks, return it wrapped for gradient sync.

    Args:
        local_rank: Chooses the GPU, unless `device` has an index.
        sync_modules: Whether batch norm takes its statistics over all ranks.
        device: "cpu", "cuda" or "mps", or ddpw's `Device` or its string. By default the first of CUDA, MPS and the CPU
            that is present.
    """
    has_others = find_team().size > 1
    if device is None:  # no backend carries MPS tensors between ranks
        has_mps = torch.backends.mps.is_available() and not has_others
        device = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    if (target := _torch_device(device)).type == "cuda":
        if not torch.cuda.is_available():
            raise ValueError(f"device={device!r} needs CUDA, and this machine has none. Leave `device` out.")
        target = torch.device("cuda", local_rank if target.index is None else target.index)
        torch.cuda.set_device(target)
    elif target.type != "cpu" and has_others:
        raise ValueError(f"Several ranks need device='cpu' or 'cuda', not {device!r}.")
    module.to(target)
    if not has_others:
        return module
    if sync_modules:
        synchronize_batch_norm(module)
    return DistributedDataParallel(module)


def get_dataset_sampler(
    dataset: Sized,
    global_rank: int,
    world_size: int | _Platform | None = None,
    *,
    pad: bool = True,
    shuffle: bool = True,
    seed: int = 0,
    platform: _Platform | None = None,
) -> DistributedSampler | None:
    """This rank's sampler, or None for one rank. Call its `set_epoch` before each epoch.

    With `pad`, a few samples repeat so that all ranks get equally many. Without, each comes exactly once.

    Args:
        world_size: The number of ranks, or an object with a `world_size`, such as ddpw's `Platform`.
        platform: ddpw's name for that argument.
    """
    if (world_size is None) == (platform is None):
        raise TypeError("get_dataset_sampler needs either world_size or platform, and not both.")
    world_size = _count_ranks(platform if world_size is None else world_size)
    if not 0 <= global_rank < world_size:
        raise ValueError(f"There is no rank {global_rank} of {world_size}: ranks count from 0.")
    if world_size == 1:
        return None
    sampler: DistributedSampler = DistributedSampler(dataset, world_size, global_rank, shuffle, seed)  # type: ignore[arg-type]
    return sampler if pad else UnpaddedSampler(sampler)


def device(module: nn.Module) -> torch.device:
    """Where the module's first parameter or buffer is, or the default device if it has none.

    A `DistEmbedding` counts last, since it may stay in host memory while the model is on a GPU.
    """
    parts = sorted(module.modules(), key=lambda part: isinstance(part, DistEmbedding))
    tensors = (one for part in parts for one in chain(part.parameters(recurse=False), part.buffers(recurse=False)))
    return next((one.device for one in tensors), torch.get_default_device())


def _torch_device(device: _Device) -> torch.device:
    name = device.value if isinstance(device, enum.Enum) else device
    return torch.device(_DDPW_DEVICES.get(name.lower(), name) if isinstance(name, str) else name)


def _count_ranks(platform: Any) -> int:
    count = getattr(platform, "world_size", platform)
    if not hasattr(count, "__index__"):
        raise TypeError(f"world_size must be an integer, or an object whose world_size is one, not {platform!r}.")
    # On the CPU and MPS ddpw starts one process, whatever its world_size says. That one must get all samples.
    starts_one = not getattr(platform, "requires_ipc", True) and _torch_device(platform.device).type != "cuda"
    return 1 if starts_one and find_team().size == 1 else int(count)
