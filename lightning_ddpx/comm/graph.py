"""Reads autograd's graph, and keeps a backward that communicates on one thread."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor


def walk_back(tensors: Iterable[Tensor]) -> Iterator[tuple[Any, tuple[tuple[Any, int], ...]]]:
    """Each node behind `tensors`, the nearest first, with its `next_functions`."""
    todo: list[Any] = list(dict.fromkeys(tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None))
    seen = {None, *todo}
    for node in todo:
        edges = node.next_functions
        for earlier, _ in edges:
            if earlier not in seen:
                seen.add(earlier)
                todo.append(earlier)
        yield node, edges


@functools.cache
def has_gpus() -> bool:
    """Unlike `is_available`, counting them leaves a process free to fork ranks that use CUDA."""
    return torch.cuda.device_count() > 0


def keep_backward_on_one_thread() -> None:
    """For a graph that communicates from host tensors. It holds for this thread, until the run ends if there is one.

    Autograd runs the host's nodes beside each GPU's, so their calls would interleave differently on each rank.
    """
    if torch.autograd.is_multithreading_enabled() and has_gpus():
        torch.autograd.set_multithreading_enabled(False)
