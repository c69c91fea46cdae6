"""The arguments of torch's wrapper. Each is honoured, accepted as needless, or refused with what to use."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lightning_ddpx.sync.plan import bucket_bytes

DEFAULT_BUCKET_SIZE_MB = 25
# Any graph works, nothing is cached about it, and gradients are stored once and packed together.
NEEDLESS_FLAGS = (
    "find_unused_parameters",
    "static_graph",
    "gradient_as_bucket_view",
    "check_reduction",
    "skip_all_reduce_unused_params",
    "batched_grad_copy",
)
_HONOURED = ("bucket_cap_mb", "bucket_cap_mb_list", "forward_sync_buffers", "init_sync", "output_device", "dim")
_DELAYING = "buckets leave in one order on all ranks. To send them all after backward, set grad_sync='synchronous'."
_ALL_RANKS = "a strategy spans all ranks. For some of them, build lightning_ddpx.DistributedDataParallel yourself."
_REFUSED = {
    "delay_all_reduce_named_params": _DELAYING,
    "param_to_hook_all_reduce": _DELAYING,
    "mixed_precision": (
        "the wrapper casts no weights. Use Lightning's precision= or torch.autocast, and to send fewer bytes, "
        "fp16_compress_hook or bf16_compress_hook."
    ),
    # The wrapper takes these three itself.
    "device_ids": "a strategy gives each rank its device. Use Lightning's devices=.",
    "process_group": _ALL_RANKS,
    "device_mesh": _ALL_RANKS,
}


@dataclass(frozen=True)
class Arguments:
    """What they come to."""

    bucket_size_mb: float
    broadcast_buffers: bool
    forward_sync_buffers: bool | None  # if it was given, buffers are copied at the start whatever it says
    init_sync: bool
    output_device: Any


def resolve(owner: str, bucket_size_mb: float, broadcast_buffers: Any, torchs: Mapping[str, Any]) -> Arguments:
    """An argument that is None counts as not given."""
    if unknown := [name for name in torchs if name not in (*NEEDLESS_FLAGS, *_HONOURED, *_REFUSED)]:
        raise TypeError(f"{owner} does not support the argument {', '.join(unknown)}.")
    given = {name: value for name, value in torchs.items() if value is not None}
    for name, value in given.items():
        if name in _REFUSED:
            raise TypeError(f"{owner} does not support the argument {name}: {_REFUSED[name]}")
        if name in (*NEEDLESS_FLAGS, "forward_sync_buffers", "init_sync"):
            check_flag(name, value)
    if type(given.get("dim", 0)) is not int:  # torch would scatter along it, if a process had several devices
        raise ValueError(f"dim must be an integer, not {given['dim']!r}.")

    each_forward = given.get("forward_sync_buffers")
    broadcasts = broadcast_buffers is None or check_flag("broadcast_buffers", broadcast_buffers)
    if each_forward and not broadcasts:
        raise ValueError("broadcast_buffers=False contradicts forward_sync_buffers=True. Give one.")
    return Arguments(
        _bucket_size(bucket_size_mb, given),
        broadcasts if each_forward is None else each_forward,
        each_forward,
        given.get("init_sync", True),
        given.get("output_device"),
    )


def check_flag(name: str, value: Any) -> bool:
    if not (isinstance(value, int) and value in (0, 1)):
        raise ValueError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def _bucket_size(bucket_size_mb: float, given: Mapping[str, Any]) -> float:
    sizes = {} if bucket_size_mb == DEFAULT_BUCKET_SIZE_MB else {"bucket_size_mb": bucket_size_mb}
    if "bucket_cap_mb" in given:
        sizes["bucket_cap_mb"] = given["bucket_cap_mb"]
    if caps := given.get("bucket_cap_mb_list"):
        if isinstance(caps, int | float) or len(set(caps)) > 1:
            raise ValueError(
                f"bucket_cap_mb_list={caps} is not supported unless it lists one size: buckets are fitted to the link "
                "and to the order of the gradients. Set the largest size with bucket_size_mb."
            )
        sizes["bucket_cap_mb_list"] = caps[0]
    for size in sizes.values():
        bucket_bytes(size)
    if len(set(sizes.values())) > 1:
        raise ValueError(" contradicts ".join(f"{name}={size}" for name, size in sizes.items()) + ". Give one.")
    return next(iter(sizes.values()), bucket_size_mb)
