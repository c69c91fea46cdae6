"""The data-parallel wrapper. It works without Lightning."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.join import Join, Joinable, JoinHook
from torch.distributed.device_mesh import DeviceMesh

from lightning_ddpx._torch import tree_map_only
from lightning_ddpx.comm.foreign import unwatched
from lightning_ddpx.comm.groups import check_backend, connect, working_alone
from lightning_ddpx.sync import arguments
from lightning_ddpx.sync.comm_hook import CommHook
from lightning_ddpx.sync.inventory import Inventory
from lightning_ddpx.sync.join import Shadow
from lightning_ddpx.sync.replica import Replica
from lightning_ddpx.sync.synchronizer import GradSyncStrategy


def check_grad_sync(grad_sync: str) -> None:
    choices = ["auto", *(strategy.value for strategy in GradSyncStrategy)]
    if grad_sync not in choices:
        raise ValueError(f"grad_sync must be one of {', '.join(choices)}, not {grad_sync!r}.")


class DistributedDataParallel(nn.Module, Joinable):
    """Makes every backward through `module` end with each gradient averaged over the ranks.

    All ranks build it together, and start from rank 0's parameters. Any graph works without a flag, even one that
    differs between ranks or steps. With `broadcast_buffers`, buffers are copied from rank 0 now and before each
    training forward that is not under `no_sync`; without, each rank keeps its own.

    It takes all other arguments of torch's wrapper by name.
    """

    # For code that asks torch's wrapper how it behaves.
    find_unused_parameters = True
    gradient_as_bucket_view = True
    require_forward_param_sync = True
    static_graph = False

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[int | torch.device] | None = None,
        process_group: dist.ProcessGroup | None = None,
        broadcast_buffers: bool | None = True,
        *,
        bucket_size_mb: float = 25,
        grad_sync: GradSyncStrategy | str = "auto",
        backend: str = "auto",
        device_mesh: DeviceMesh | None = None,
        **torchs: Any,
    ) -> None:
        super().__init__()
        Joinable.__init__(self)
        chosen = arguments.resolve(type(self).__name__, bucket_size_mb, broadcast_buffers, torchs)
        self.module = module
        self.training = module.training
        device = self.device
        _check_output_device(chosen.output_device, device)
        self._input_device = _input_device(device_ids, device)
        check_grad_sync(grad_sync)
        check_backend(backend, device)
        self._group = _group_of(process_group, device_mesh)
        self._shadow: Shadow | None = None
        self._replica = Replica(
            module,
            connect(self._group, backend),
            broadcast_buffers=chosen.broadcast_buffers,
            bucket_size_mb=chosen.bucket_size_mb,
            grad_sync=grad_sync,
            backend=backend,
            init_sync=chosen.init_sync,
            init_sync_buffers=chosen.broadcast_buffers or chosen.forward_sync_buffers is not None,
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

    forward_sync_buffers = broadcast_buffers

    @property
    def require_backward_grad_sync(self) -> bool:
        """While it is False, backward passes accumulate locally, as under `no_sync`."""
        return self._replica.is_syncing

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, value: bool) -> None:
        self._replica.is_syncing = bool(value)

    @property
    def device(self) -> torch.device:
        return Inventory(self.module).device

    @property
    def device_ids(self) -> list[int] | None:
        return None if self._input_device is None else [self._input_device.index]

    @property
    def output_device(self) -> int | None:
        return None if self._input_device is None else self._input_device.index

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._input_device is not None:
            args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(self._input_device), (args, kwargs))
        if not (self._replica.has_peers and torch.is_grad_enabled()):
            return self.module(*args, **kwargs)
        if self._shadow is not None and not self._shadow.is_over:
            self._shadow.before_forward(self)
        self._replica.before_forward(self.module.training)
        return self._replica.after_forward(self._replica.forward(args, kwargs))

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Backward passes in here accumulate locally. The next one outside averages all that has built up."""
        return self._replica.syncing(False)

    @contextlib.contextmanager
    def join(
        self, divide_by_initial_world_size: bool = True, enable: bool = True, throw_on_early_termination: bool = False
    ) -> Iterator[None]:
        """Around a loop in which the ranks have different numbers of inputs, as in torch."""
        with contextlib.ExitStack() as undo:
            if enable and self._replica.has_peers:
                undo.enter_context(unwatched())  # or a run would take torch's counting for a reason to pad
                options = {"divide_by_initial_world_size": divide_by_initial_world_size}
                undo.enter_context(Join([self], enable, throw_on_early_termination, **options))
            yield

    def join_hook(self, **kwargs: Any) -> JoinHook:
        self._shadow = Shadow(self._replica, kwargs.get("divide_by_initial_world_size", True))
        return self._shadow

    @property
    def join_device(self) -> torch.device:
        return self.device

    @property
    def join_process_group(self) -> Any:
        return self.process_group

    def register_comm_hook(self, state: Any, hook: Callable[[Any, Any], torch.futures.Future]) -> None:
        """Average buckets with one of torch's DDP communication hooks, over torch.distributed."""
        self._replica.use_comm_hook(CommHook(state, hook))

    def close(self) -> None:
        """Remove the hooks and free the buckets, which leaves a plain module. Involves no other rank."""
        self._replica.close()

    def extra_repr(self) -> str:
        return self._replica.describe()

    def _set_static_graph(self) -> None:
        """Needless, but libraries call it on torch's wrapper."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "DistributedDataParallel":
        """For an average of the weights. One rank may make it alone, so it cannot be trained."""
        with working_alone():
            twin = DistributedDataParallel(copy.deepcopy(self.module, memo), self.device_ids)
        for parameter in twin.parameters() if self._replica.has_peers else ():
            if parameter.requires_grad:
                parameter.register_hook(_refuse_gradient)
        return twin

    def __getstate__(self) -> NoReturn:
        raise TypeError("A pickle of the wrapper would not synchronise. Save its `.module` instead.")


def replica_of(wrapper: DistributedDataParallel) -> Replica:
    """A function, so that the wrapper's public members stay few."""
    return wrapper._replica


def _refuse_gradient(_: Tensor) -> NoReturn:
    raise RuntimeError("A copy of the wrapper does not synchronise. Freeze it, or copy `.module` and wrap that.")


def _group_of(group: Any, mesh: DeviceMesh | None) -> dist.ProcessGroup | None:
    if isinstance(group, torch.device | str) or (isinstance(group, int) and group >= 0):
        raise TypeError(f"The third argument is process_group, not {group!r}. Pass output_device by name.")
    if mesh is None:
        return group
    if group is not None or mesh.ndim != 1:
        raise ValueError("device_mesh must have one dimension, and takes the place of process_group.")
    return mesh.get_group()


def _check_output_device(named: int | str | torch.device | None, device: torch.device) -> None:
    if named is None or (named == 0 and device.type == "cpu"):  # torch takes that for None
        return
    if (torch.device(device.type, named) if isinstance(named, int) else torch.device(named)) != device:
        raise ValueError(f"output_device={named} is not the module's device, {device}. Move the output yourself.")


def _input_device(device_ids: Sequence[int | torch.device] | None, device: torch.device) -> torch.device | None:
    if not device_ids:
        return None
    first = device_ids[0]
    named = torch.device(device.type, first) if isinstance(first, int) else torch.device(first)
    if len(device_ids) > 1 or device.type == "cpu" or named != device:
        raise ValueError(f"device_ids={device_ids} must name the one GPU that holds the module, which is on {device}.")
    return device
