"""Runs torch's DDP communication hooks, such as fp16 compression and PowerSGD, on our buckets."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_ddpx.comm.foreign import unwatched
from lightning_ddpx.comm.transports.base import Wait
from lightning_ddpx.sync.bucket import Bucket


def check_hook(hook: Any) -> None:
    """As torch does, but annotations that are still strings, and another name for the bucket, are let through."""
    if not callable(hook):
        raise TypeError(f"Communication hook must be callable, but it is {hook!r}.")
    signature = inspect.signature(hook)
    try:
        signature.bind("state", "bucket")
    except TypeError as error:
        raise TypeError(f"Communication hook must take (state, bucket), but it takes {signature}.") from error
    bucket = signature.parameters.get("bucket")
    if bucket is not None and not _fits(bucket.annotation, dist.GradBucket):
        raise ValueError("Communication hook: bucket annotation should be dist.GradBucket.")
    if not _fits(signature.return_annotation, torch.futures.Future[Tensor]):
        raise ValueError("Communication hook: return annotation should be torch.futures.Future[torch.Tensor].")


def _fits(annotation: Any, wanted: Any) -> bool:
    return isinstance(annotation, str) or annotation in (inspect.Signature.empty, wanted)


class CommHook:
    def __init__(self, state: Any, hook: Callable[[Any, Any], torch.futures.Future]) -> None:
        check_hook(hook)
        self._state, self._hook = state, hook
        self._wait_for_previous: Wait = lambda: None

    def start(self, bucket: Bucket, index: int, is_last: bool) -> Wait:
        # PowerSGD issues collectives from callbacks, which gloo would order differently on each rank.
        self._wait_for_previous()
        with unwatched():
            future: torch.futures.Future | None = self._hook(self._state, _GradBucket(bucket, index, is_last))

        def wait() -> None:
            nonlocal future
            if future is not None:
                result, future = future.wait(), None
                bucket.buffer.tensor.copy_(result if isinstance(result, Tensor) else result[0])

        if bucket.buffer.device.type == "cpu":
            self._wait_for_previous = wait
        return wait


class _GradBucket:
    """Has the methods of `torch.distributed.GradBucket`, which cannot be made from Python."""

    def __init__(self, bucket: Bucket, index: int, is_last: bool) -> None:
        self._parameters, self._index, self._is_last = bucket.parameters, index, is_last
        self._buffer = bucket.buffer.tensor

    def index(self) -> int:
        return self._index

    def is_last(self) -> bool:
        return self._is_last

    def buffer(self) -> Tensor:
        return self._buffer

    def set_buffer(self, buffer: Tensor) -> None:
        self._buffer = buffer

    def parameters(self) -> list[Tensor]:
        return self._parameters

    def gradients(self) -> list[Tensor]:
        parts = self._buffer.split([parameter.numel() for parameter in self._parameters])
        return [part.view(parameter.shape) for part, parameter in zip(parts, self._parameters, strict=True)]
