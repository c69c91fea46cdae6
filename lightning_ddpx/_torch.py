"""Every use of a private name of torch. tests/test_private_names.py pins each."""

import contextlib
import os
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp import grad_scaler
from torch.distributed import distributed_c10d
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.dropout import _DropoutNd
from torch.optim import Optimizer
from torch.utils import _pytree
from torch.utils.data import DataLoader, IterableDataset, dataloader

T = TypeVar("T", bound=Tensor)

# Containers

tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only

# Tensors

copy_each = torch._foreach_copy_
zero_each = torch._foreach_zero_
multiply_each = torch._foreach_mul_
assert_on_device = torch._assert_async  # the host does not wait for it
count_holders = Tensor._use_count  # type: ignore[attr-defined]
without_subclass_overrides = torch._C.DisableTorchFunctionSubclass
has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key


def count_aliases(tensor: Tensor) -> int:
    """Counts the tensors on this one's storage, such as the result of `grad.detach()` or `grad.flatten()`."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def count_writes(tensor: Tensor) -> int:
    return tensor._version


@contextlib.contextmanager
def outside_modes() -> Iterator[None]:
    """In here, operations are hidden from the user's function modes, dispatch modes and `torch.func` transforms."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        yield


def sparse_values(tensor: Tensor) -> Tensor:
    return tensor._values()


def as_subclass(kind: type[T], tensor: Tensor, requires_grad: bool) -> T:
    return Tensor._make_subclass(kind, tensor, requires_grad)


# Autograd

current_backward = torch._C._current_graph_task_id  # a number for each pass, and -1 outside of one
current_node = torch._C._current_autograd_node
will_run = torch._C._will_engine_execute_node  # in the pass that is running
is_profiling = torch.autograd._profiler_enabled
TELLS_OF_UNPACK_HOOKS = torch.__version__ >= "2.13"  # the oldest release in which we have seen it. 2.8 does not


def after_backward(callback: Callable[[], None]) -> None:
    """Called from inside a backward pass."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def in_backward() -> bool:
    return current_backward() != -1


def creation_number(node: Any) -> int:
    return node._sequence_nr()


def count_saved_indices(node: Any) -> int | None:
    """Of an embedding's backward. None if reading them might run a hook, such as a checkpoint's."""
    is_plain = TELLS_OF_UNPACK_HOOKS and node._raw_saved_indices.unpack_hook is None
    return node._saved_indices.numel() if is_plain else None


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def node_class(function: type[torch.autograd.Function]) -> type:
    return function._backward_cls  # type: ignore[attr-defined]


# Modules, optimizers and loaders

AnyBatchNorm = _BatchNorm
AnyNormWithStatistics = _NormBase
AnyDropout = _DropoutNd
IGNORED_BY_DDP = "_ddp_params_and_buffers_to_ignore"  # a module's attribute, which lists names
UNSCALE_METHOD = "_unscale_grads_"  # of a GradScaler. It returns each device's flag for an overflow
_SMALLEST_GRAPH_BYTES = 2**20  # the compiler refuses less
_IF_SPLITTING_FAILS = (
    "The compiler has failed. As under ddp, it cuts a model into a graph for each bucket, which some models do not "
    "survive. To turn that off, set torch._dynamo.config.optimize_ddp = False."
)


def own_parameters(module: nn.Module) -> Mapping[str, Any]:
    """The module's own table, which follows later changes. So do the next two."""
    return module._parameters


def set_own_parameters(module: nn.Module, table: Mapping[str, Any]) -> None:
    vars(module)["_parameters"] = table


def own_buffers(module: nn.Module) -> Mapping[str, Tensor | None]:
    return module._buffers


def own_children(module: nn.Module) -> Mapping[str, Any]:
    return module._modules


def is_in_torchs_ddp(parameter: Tensor) -> bool:
    """Whether the forward of a wrapper of torch's is running, which takes this parameter for a replicated one."""
    wrapper = nn.parallel.DistributedDataParallel._get_active_ddp_module()
    return wrapper is not None and any(one is parameter for one in wrapper._module_parameters)


@torch.compiler.disable(recursive=False)
def call_with_split_graphs(module: nn.Module, bucket_bytes: int, args: Any, kwargs: Any) -> Any:
    """What is compiled in here is cut into a graph for each bucket, as the compiler does under torch's wrapper."""
    torchs: Any = nn.parallel.DistributedDataParallel
    before = torchs._active_ddp_module
    torchs._active_ddp_module = SimpleNamespace(
        bucket_bytes_cap=max(bucket_bytes, _SMALLEST_GRAPH_BYTES), _module_parameters=()
    )
    try:
        return module(*args, **kwargs)
    except Exception as error:
        if type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
            warnings.warn(_IF_SPLITTING_FAILS, stacklevel=2)
        raise
    finally:
        torchs._active_ddp_module = before


def has_compiled() -> bool:
    """Whether `torch.compile` has traced any code in this process."""
    return bool(torch._dynamo.convert_frame.input_codes.seen)


def before_compiling(callback: Callable[..., None]) -> None:
    """Does nothing the second time, unless the compiler has been reset."""
    if callback not in torch._dynamo.callback_handler.start_callbacks:
        torch._dynamo.callback_handler.register_start_callback(callback)


def make_scalers_wait_for_host_copies() -> None:
    replicator: Any = grad_scaler._MultiDeviceReplicator
    original = replicator.get

    def get(self: Any, device: torch.device) -> Tensor:
        if device.type == "cpu" and device not in self._per_device_tensors:
            self._per_device_tensors[device] = self.master.to(device, copy=True)
        return original(self, device)

    replicator.get = get


def has_step_post_hooks(optimizer: Optimizer) -> bool:
    return bool(optimizer._optimizer_step_post_hooks)


def steps_in_backward(parameter: Tensor) -> bool:
    """Whether torch's `_apply_optimizer_in_backward` has been used on it."""
    return "_in_backward_optimizers" in vars(parameter)


def forget_workers(loader: DataLoader) -> None:
    loader._iterator = None


def is_loader_iterator(candidate: object) -> bool:
    return isinstance(candidate, dataloader._BaseDataLoaderIter)


def has_workers(loader: DataLoader) -> bool:
    """Persistent ones, which will serve its next pass."""
    return loader._iterator is not None


def terminate_with(worker: Any, number: int) -> None:
    """torch ends a stuck worker with `terminate()`, and so does Python at its exit. Both then send this signal."""
    worker._popen.terminate = partial(type(worker._popen)._send_signal, weakref.proxy(worker._popen), number)


def has_drained_stream(iterator: Any) -> bool:
    """Whether a loader without workers has met the end of its `IterableDataset` while it filled its last batch."""
    is_alone = type(iterator) is dataloader._SingleProcessDataLoaderIter
    return is_alone and isinstance(iterator._dataset, IterableDataset) and iterator._dataset_fetcher.ended  # type: ignore[attr-defined]


def send_first_batch_to(iterator: Any, worker: int) -> None:
    """For an iterator whose sampler seemed empty when it was made. The other workers follow in their usual turns."""
    for _ in range(worker):
        next(iterator._worker_queue_idx_cycle)
    for _ in range(iterator._prefetch_factor * iterator._num_workers):
        iterator._try_put_index()


# Process groups

store_of = distributed_c10d._get_process_group_store
group_named = distributed_c10d._resolve_process_group
# Each operator's public name, and the position of the argument whose tensors must have the same sizes on all ranks.
C10D_OPERATORS = {
    "allgather_": ("all_gather", 0),
    "allgather_coalesced_": ("all_gather_coalesced", 0),
    "_allgather_base_": ("all_gather_into_tensor", 0),
    "allgather_into_tensor_coalesced_": ("all_gather_into_tensor", 0),
    "allreduce_": ("all_reduce", 0),
    "allreduce_coalesced_": ("all_reduce", 0),
    "alltoall_": ("all_to_all", None),
    "alltoall_base_": ("all_to_all_single", 1),
    "barrier": ("barrier", None),
    "monitored_barrier_": ("barrier", None),
    "broadcast_": ("broadcast", 0),
    "gather_": ("gather", 1),
    "reduce_": ("reduce", 0),
    "reduce_scatter_": ("reduce_scatter", 1),
    "_reduce_scatter_base_": ("reduce_scatter_tensor", 1),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter_tensor", 1),
    "scatter_": ("scatter", 0),
    "send": ("send", None),
    "recv_": ("recv", None),
    "recv_any_source_": ("recv", None),
}


ALL_GATHER_FLAT, REDUCE_SCATTER_FLAT = "_allgather_base", "_reduce_scatter_base"  # methods of a backend


def cuda_backend_of(group: dist.ProcessGroup) -> Any:
    """Calls on it do not pass the dispatcher, and it does not keep the group alive."""
    try:
        return group._get_backend(torch.device("cuda"))
    except RuntimeError:  # a group that is written in Python is its own backend
        return weakref.proxy(group)


def nccl_groups() -> list[dist.ProcessGroup]:
    """All that this process is a member of."""
    return [group for group in list(distributed_c10d._world.pg_map) if "nccl" in dist.get_backend_config(group)]


def abort_together(groups: list[dist.ProcessGroup]) -> None:
    """One by one, their aborts could wait for each other."""
    if len(groups) > 1:
        cuda_backend_of(groups[0])._group_start()
    for group in reversed(groups):
        group.abort()
    if len(groups) > 1:
        cuda_backend_of(groups[0])._group_end()


def new_gloo(
    store: dist.Store, rank: int, size: int, timeout: timedelta, address: str | None, threads: int
) -> "dist.ProcessGroupGloo":
    """A gloo backend that binds to `address`, or else where torch's would, and runs `threads` operations at a time."""
    gloo: Any = dist.ProcessGroupGloo
    interfaces = os.environ.get("GLOO_SOCKET_IFNAME", "")
    options = gloo._Options()
    if address is not None:
        options._devices = [gloo.create_device(hostname=address)]
    elif len(interfaces) > 1:
        options._devices = [gloo.create_device(interface=name) for name in interfaces.rstrip(",").split(",")]
    else:
        options._devices = [gloo.create_default_device()]
    options._timeout, options._threads = timeout, threads
    return gloo(store, rank, size, options)


def timeout_of(group: dist.ProcessGroup) -> float | None:
    """The seconds that the user gave torch, which only its gloo and NCCL backends tell."""
    try:
        backends: list[Any] = [group._get_backend(device) for device in group._device_types]
    except RuntimeError:  # a group that is written in Python has none
        return None
    for backend in backends:
        if type(backend).__name__ in ("ProcessGroupGloo", "ProcessGroupNCCL"):  # a CPU build lacks the second class
            return backend.options._timeout.total_seconds()
    return None


def count_collectives(group: dist.ProcessGroup) -> int:
    """How many of torch.distributed's collectives this rank has entered on `group`."""
    try:
        return group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    except RuntimeError:  # a backend that does not count
        return 0
