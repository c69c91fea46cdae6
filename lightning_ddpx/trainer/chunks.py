"""Encodes a batch in chunks, with the whole batch's gradient at the activation memory of one chunk."""

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from lightning_ddpx._torch import in_backward
from lightning_ddpx.comm.calls import Call, Filler, StandIn, do_nothing
from lightning_ddpx.comm.groups import find_team
from lightning_ddpx.data.rows import leading_size
from lightning_ddpx.run.lockstep import Lockstep
from lightning_ddpx.run.metric_search import MetricSearch
from lightning_ddpx.run.metrics import keeping_states
from lightning_ddpx.run.patches import assigned
from lightning_ddpx.sync.batchnorm import keeping_statistics
from lightning_ddpx.sync.heap import GrowthLimit, return_freed_memory
from lightning_ddpx.trainer.chunk_logs import ChunkLogs
from lightning_ddpx.trainer.views import join, refuse_repeated, tensors_in

# A filler encodes all its chunks, so the others must make as many calls.
_COUNT: Call[int] = Call("counting micro-batches", filler=Filler.COUNTS, idle=StandIn(do_nothing))


def encode_in_chunks(module: Any, chunks: Sequence[Any], check: bool) -> Any:
    """Backward encodes each chunk again, with the same random numbers (Gao et al., arXiv:2101.06983).

    With `check`, it raises unless that gives the same views, and other chunks give others.
    """
    team, logs = find_team(), ChunkLogs()
    # checkpoint replays the random state of its tensor arguments' devices, and does not look into dataclasses.
    on_device = torch.empty(0, device=next((one.device for one in module.parameters()), "cpu"))
    without_trace = partial(_without_trace, module, list(MetricSearch(lambda: [module]).find().values()))
    # In backward all of a chunk's activations would be faulted in again, so a large model may keep some freed memory.
    growth = GrowthLimit(4 * sum(one.nbytes for one in module.parameters()))  # what training with Adam takes

    def run(chunk: Any, is_padding: bool = False) -> Any:
        results: list[list[Tensor]] = []

        def forward(_: Tensor) -> Any:
            if on_device.is_cpu and in_backward():
                growth.begin_turn()
            elif on_device.is_cpu:  # each chunk's graph nodes lie between its freed activations
                return_freed_memory()
            with contextlib.ExitStack() as undo:
                if is_padding:
                    undo.enter_context(Lockstep.padding(team))
                    undo.enter_context(without_trace(synchronized_too=False))
                views = module.encode(chunk)
            if check:
                results.append([view.detach().clone() for view in tensors_in(views) if view.is_floating_point()])
                _check_same(results[0], results[-1])
            return views

        def contexts() -> tuple[Any, Any]:
            return contextlib.nullcontext(), _Replay(partial(without_trace, synchronized_too=True))

        with assigned(module, "log", logs.collector(leading_size(chunk) or 1)):
            if not torch.is_grad_enabled():
                return forward(on_device)
            with set_checkpoint_early_stop(not check):
                return checkpoint(forward, on_device, use_reentrant=False, context_fn=contexts)

    calls_before = team.control.joint_calls
    parts = [run(chunks[0])]
    count = len(chunks)
    if team.control.joint_calls != calls_before:  # the encoder communicates, so all must call it as often
        count = max(team.exchange(_COUNT, count).values())
    parts += [run(chunk) for chunk in chunks[1:]]
    if check and len(parts) > 1:
        refuse_repeated(parts[0], parts[1], leading_size(chunks[0]))
    parts += [run(chunks[-1], is_padding=True) for _ in range(count - len(chunks))]
    logs.write(module.log, module.training)
    return join(parts, len(chunks))


@contextlib.contextmanager
def _without_trace(module: nn.Module, metrics: list[Any], synchronized_too: bool) -> Iterator[None]:
    """For a chunk that has been counted before, in logs, metrics and running statistics."""
    with (
        assigned(module, "log", lambda *_, **__: None),
        keeping_states(metrics),
        keeping_statistics(module, synchronized_too),
    ):
        yield


class _Replay:
    """Repeats Python's and NumPy's random numbers, as checkpoint does torch's. Each backward enters it anew."""

    def __init__(self, without_trace: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self._without_trace, self._states = without_trace, (random.getstate(), np.random.get_state())

    def __enter__(self) -> None:
        self._undo = contextlib.ExitStack()
        self._undo.enter_context(self._without_trace())
        self._undo.callback(_set_random_states, random.getstate(), np.random.get_state())
        _set_random_states(*self._states)

    def __exit__(self, *_: Any) -> None:
        self._undo.close()


def _set_random_states(pythons: Any, numpys: Any) -> None:
    random.setstate(pythons)
    np.random.set_state(numpys)


def _check_same(firsts: list[Tensor], agains: list[Tensor]) -> None:
    for first, again in zip(firsts, agains, strict=True):
        allowed = max(1e-3, 4 * torch.finfo(first.dtype).eps)  # kernels need not repeat their rounding
        if (difference := (again - first).float().norm() / first.float().norm()) > allowed:
            raise RuntimeError(
                "micro_batch_size encodes each chunk again in backward, but the views then differed by "
                f"{difference:.1%}, so the gradient would be wrong. Only the global generators of torch, NumPy and "
                "Python are replayed. Move other randomness, and anything that changes state or the batch, out of "
                "encode."
            )
