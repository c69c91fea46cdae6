"""What a rank passes to a loss or metric, what it tells the others of that, and the errors that follow on all."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_ddpx.comm.agree import Problem, first_apart, first_difference, raise_first
from lightning_ddpx.contrastive.order import Place

NO_SHAPE = (0, 0)  # of a metric that saw nothing on its rank


class Arguments(NamedTuple):
    """As the user gave them, and so of any type."""

    a: Any
    b: Any
    groups: Any = None
    negatives: Any = None
    shared_negatives: Any = None
    labels: Any = None
    problem: str | None = None  # one that the caller has found


class _Fingerprint(NamedTuple):
    sums: tuple[float, ...]
    rounding: float  # how far those of equal tensors may lie apart


class Views(NamedTuple):
    """What a rank says about its arguments."""

    problem: Problem | None
    place: Place
    shape: tuple[int, ...] = NO_SHAPE
    is_double: bool = False
    has_groups: bool = False
    negatives: int | None = None  # how many
    shared_negatives: int = 0
    fingerprint: _Fingerprint | None = None  # of those
    kinds: tuple[Any, ...] = ()  # the device, and which tensors need a gradient


def find_problem(arguments: Arguments) -> str | None:
    a, b, groups = arguments.a, arguments.b, arguments.groups
    if arguments.problem:
        return arguments.problem
    if not (holds_floats(a) and holds_floats(b)):
        return f"views of type {type_of(a)} and {type_of(b)}, but floating-point tensors are needed"
    if a.dim() != 2 or a.shape != b.shape:
        return f"views of shape {tuple(a.shape)} and {tuple(b.shape)}, but both must be (rows, width) alike"
    if groups is not None:
        if not holds_integers(groups):
            return f"groups of type {type_of(groups)}, but a tensor of integers is needed"
        if groups.shape != (len(a),):
            return f"groups of shape {tuple(groups.shape)} for views of shape {tuple(a.shape)}; it needs one id a row"
    for name, more in (("negatives", arguments.negatives), ("shared_negatives", arguments.shared_negatives)):
        if more is None:
            continue
        if not holds_floats(more):
            return f"{name} of type {type_of(more)}, but a floating-point tensor is needed"
        if more.dim() < 2 or more.shape[-1] != a.shape[1]:
            return f"{name} of shape {tuple(more.shape)} for views of shape {tuple(a.shape)}; widths must match"
    return None


def describe(who: str, arguments: Arguments, scalars: Sequence[Tensor], place: Place, compares: bool) -> Views:
    """`compares` asks for a fingerprint of the shared negatives, for which the host waits."""
    if problem := find_problem(arguments):
        return Views(Problem(ValueError, f"{who} passed {problem}."), place)
    a, b, negatives, shared = arguments.a, arguments.b, arguments.negatives, arguments.shared_negatives
    tensors = [one for one in (a, b, negatives, *scalars) if one is not None]
    return Views(
        problem=None,
        place=place,
        shape=tuple(a.shape),
        is_double=torch.float64 in (a.dtype, b.dtype),
        has_groups=arguments.groups is not None,
        negatives=None if negatives is None else negatives.shape[:-1].numel(),
        shared_negatives=0 if shared is None else shared.shape[:-1].numel(),
        fingerprint=_fingerprint(shared) if compares and shared is not None else None,
        kinds=(torch.is_grad_enabled(), *((one.device.type, one.requires_grad) for one in tensors)),
    )


def check(name: str, everyones: Mapping[int, Views]) -> None:
    raise_first(views.problem for views in everyones.values())
    shapes = {rank: views.shape for rank, views in everyones.items() if views.shape != NO_SHAPE}
    if difference := first_difference(shapes, key=lambda shape: shape[1]):
        raise ValueError(
            f"{name}: rank {difference.first_rank} has views of shape {difference.first} but rank {difference.rank} "
            f"has {difference.other}. Only the number of rows may differ."
        )
    grouped = [rank for rank, views in everyones.items() if views.has_groups]
    ungrouped = [rank for rank, views in everyones.items() if views.shape[0] and not views.has_groups]
    if grouped and ungrouped:
        raise ValueError(f"{name}: rank {grouped[0]} passed groups but rank {ungrouped[0]} did not.")
    _check_shared(name, {rank: views for rank, views in everyones.items() if views.shape[0]})


def holds_floats(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def holds_integers(value: Any) -> bool:
    return isinstance(value, Tensor) and not (value.is_floating_point() or value.is_complex())


def type_of(value: Any) -> str:
    return str(value.dtype) if isinstance(value, Tensor) else type(value).__name__


def _fingerprint(shared: Tensor) -> _Fingerprint:
    """The order of the rows is left out, as it is of the loss."""
    rows = shared.detach().flatten(0, -2).float()
    sums = [part.sum() for part in rows.sum(0).tensor_split(8)]
    size, *values = torch.stack([rows.norm(), *sums]).tolist()
    return _Fingerprint(tuple(values), size * max(1e-4, torch.finfo(shared.dtype).eps))


def _check_shared(name: str, everyones: Mapping[int, Views]) -> None:
    rule = "They must be the same on all ranks: fill a queue from gathered rows, and pass a rank's own as negatives."
    if difference := first_difference({rank: views.shared_negatives for rank, views in everyones.items()}):
        raise ValueError(
            f"{name}: rank {difference.first_rank} passed {difference.first} shared_negatives but rank "
            f"{difference.rank} passed {difference.other}. {rule}"
        )
    fingerprints = {rank: views.fingerprint for rank, views in everyones.items()}
    if apart := first_apart(fingerprints, lambda first, other: math.dist(first.sums, other.sums) > other.rounding):
        raise ValueError(
            f"{name}: rank {apart.first_rank} and rank {apart.rank} passed different shared_negatives. {rule}"
        )
