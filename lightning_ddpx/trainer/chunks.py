"""Encodes a batch in chunks, with the whole batch's gradient at the activation memory of one chunk."""

import contextlib
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from lightning_ddpx.comm.calls import Call, Filler, StandIn, do_nothing
from lightning_ddpx.comm.groups import find_team
from lightning_ddpx.run.lockstep import Lockstep
from lightning_ddpx.sync.batchnorm import keeping_statistics
from lightning_ddpx.sync.heap import return_freed_memory

Views = tuple[Tensor, Tensor]
# A filler encodes all its chunks, so the others must make as many calls.
_COUNT: Call[int] = Call("counting micro-batches", filler=Filler.COUNTS, idle=StandIn(do_nothing))


def encode_in_chunks(module: nn.Module, encode: Callable[[Any], Views], chunks: Sequence[Any], check: bool) -> Views:
    """Backward encodes each chunk again, with the same random numbers (Gao et al., arXiv:2101.06983).

    With `check`, it raises unless that gives the same views.
    """
    team = find_team()
    # checkpoint replays the random state of its tensor arguments' devices, and does not look into dataclasses.
    on_device = torch.empty(0, device=next((one.device for one in module.parameters()), "cpu"))

    def run(chunk: Any, is_padding: bool = False) -> Views:
        results: list[Tensor] = []

        def forward(_: Tensor) -> Views:
            if on_device.is_cpu:  # each chunk's graph nodes lie between its freed activations, so the heap would grow
                return_freed_memory()
            with contextlib.ExitStack() as undo:
                if is_padding:
                    undo.enter_context(Lockstep.padding(team))
                    undo.enter_context(keeping_statistics(module))
                views = encode(chunk)
            if check:
                results.append(torch.cat([view.detach().flatten() for view in views]))
                _check_same(results[0], results[-1])
            return views

        if not torch.is_grad_enabled():
            return forward(on_device)
        with set_checkpoint_early_stop(not check):
            return checkpoint(forward, on_device, use_reentrant=False, context_fn=partial(_contexts, module))

    calls_before = team.control.joint_calls
    parts = [run(chunks[0])]
    count = len(chunks)
    if team.control.joint_calls != calls_before:  # the encoder communicates, so all must call it as often
        count = max(team.exchange(_COUNT, count).values())
    parts += [run(chunk) for chunk in chunks[1:]]
    for _ in range(count - len(chunks)):
        a, b = run(chunks[-1], is_padding=True)
        parts.append((a[:0], b[:0]))
    return torch.cat([a for a, _ in parts]), torch.cat([b for _, b in parts])


def _contexts(module: nn.Module) -> tuple[Any, Any]:
    return contextlib.nullcontext(), _Replay(module)


class _Replay:
    """Repeats Python's and NumPy's random numbers, as checkpoint does torch's, and spares running statistics."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._states = module, (random.getstate(), np.random.get_state())

    def __enter__(self) -> None:
        self._undo = contextlib.ExitStack()
        self._undo.enter_context(keeping_statistics(self._module, synchronized_too=True))
        self._undo.callback(_set_random_states, random.getstate(), np.random.get_state())
        _set_random_states(*self._states)

    def __exit__(self, *_: Any) -> None:
        self._undo.close()


def _set_random_states(pythons: Any, numpys: Any) -> None:
    random.setstate(pythons)
    np.random.set_state(numpys)


def _check_same(first: Tensor, again: Tensor) -> None:
    allowed = max(1e-3, 4 * torch.finfo(first.dtype).eps)  # kernels need not repeat their rounding
    if (difference := (again - first).float().norm() / first.float().norm()) > allowed:
        raise RuntimeError(
            f"micro_batch_size encodes each chunk again in backward, but the views then differed by {difference:.1%}, "
            "so the gradient would be wrong. Only the global generators of torch, NumPy and Python are replayed. Move "
            "other randomness, and anything that changes state or the batch, out of encode."
        )
