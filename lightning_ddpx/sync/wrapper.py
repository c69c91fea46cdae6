"""The data-parallel wrapper. It works without Lightning."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_ddpx._torch import tree_map_only
from lightning_ddpx.comm.groups import check_backend, connect
from lightning_ddpx.sync.comm_hook import CommHook
from lightning_ddpx.sync.inventory import Inventory
from lightning_ddpx.sync.replica import Replica
from lightning_ddpx.sync.synchronizer import GradSyncStrategy


def check_grad_sync(grad_sync: str) -> None:
    choices = ["auto", *(strategy.value for strategy in GradSyncStrategy)]
    if grad_sync not in choices:
        raise ValueError(f"grad_sync must be one of {', '.join(choices)}, not {grad_sync!r}.")


class DistributedDataParallel(nn.Module):
    """Makes every backward through `module` end with each gradient averaged over the ranks.

    All ranks build it together, and start from rank 0's parameters. Any graph works without a flag, even one that
    differs between ranks or steps. With `broadcast_buffers`, buffers are copied from rank 0 now and before each
    training forward that is not under `no_sync`; without, each rank keeps its own.
    """

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[int | torch.device] | None = None,
        process_group: dist.ProcessGroup | None = None,
        broadcast_buffers: bool = True,
        *,
        bucket_size_mb: float = 25,
        grad_sync: GradSyncStrategy | str = "auto",
        backend: str = "auto",
    ) -> None:
        super().__init__()
        self.module = module
        self.training = module.training
        device = Inventory(module).device
        self._input_device = _input_device(device_ids, device)
        check_grad_sync(grad_sync)
        check_backend(backend, device)
        self._group = process_group
        self._replica = Replica(
            module,
            connect(process_group, backend),
            broadcast_buffers=broadcast_buffers,
            bucket_size_mb=bucket_size_mb,
            grad_sync=grad_sync,
            backend=backend,
        )
        self.backend = self._replica.backend

    @property
    def process_group(self) -> dist.ProcessGroup | None:
        # The default group is not held, or it would outlive `destroy_process_group`.
        return self._group or dist.group.WORLD

    @property
    def broadcast_buffers(self) -> bool:
        return self._replica.broadcast_buffers

    @broadcast_buffers.setter
    def broadcast_buffers(self, value: bool) -> None:
        self._replica.broadcast_buffers = value

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._input_device is not None:
            args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(self._input_device), (args, kwargs))
        if not (self._replica.has_peers and torch.is_grad_enabled()):
            return self.module(*args, **kwargs)
        self._replica.before_forward()
        return self._replica.after_forward(self._replica.forward(args, kwargs))

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Backward passes in here accumulate locally. The next one outside averages all that has built up."""
        return self._replica.no_sync()

    def register_comm_hook(self, state: Any, hook: Callable[[Any, Any], torch.futures.Future]) -> None:
        """Average buckets with one of torch's DDP communication hooks, over torch.distributed."""
        self._replica.use_comm_hook(CommHook(state, hook))

    def close(self) -> None:
        """Remove the hooks and free the buckets, which leaves a plain module. Involves no other rank."""
        self._replica.close()

    def extra_repr(self) -> str:
        return self._replica.describe()

    def __getstate__(self) -> NoReturn:
        raise TypeError("A copy of the wrapper would not synchronise. Copy or save its `.module` instead.")


def replica_of(wrapper: DistributedDataParallel) -> Replica:
    """A function, so that the wrapper's public members stay few."""
    return wrapper._replica


def _input_device(device_ids: Sequence[int | torch.device] | None, device: torch.device) -> torch.device | None:
    if not device_ids:
        return None
    first = device_ids[0]
    named = torch.device(device.type, first) if isinstance(first, int) else torch.device(first)
    if len(device_ids) > 1 or device.type == "cpu" or named != device:
        raise ValueError(f"device_ids={device_ids} must name the one GPU that holds the module, which is on {device}.")
    return device
