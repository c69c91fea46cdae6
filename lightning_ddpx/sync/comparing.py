"""Checks that the ranks hold the same settings and model, and the same values in it."""

import hashlib
import warnings
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from operator import itemgetter, methodcaller
from typing import Any

import torch
from torch import Tensor

from lightning_ddpx.comm.agree import first_difference
from lightning_ddpx.comm.calls import Call, Filler, Idle
from lightning_ddpx.comm.reports import RankError
from lightning_ddpx.comm.team import Team
from lightning_ddpx.comm.transports.base import as_bytes

_DIGESTS: Call[bytes] = Call("comparing models", filler=Filler.COUNTS, idle=Idle.MUST_CALL)
_DESCRIPTIONS: Call[list[str]] = Call("describing models", filler=Filler.COUNTS, idle=Idle.MUST_CALL)
_SETTINGS: Call[Any] = Call("comparing settings", filler=Filler.COUNTS, idle=Idle.MUST_CALL)
_CHECKSUMS: Call[dict[str, int]] = Call("the check of replicas", filler=Filler.COUNTS, idle=Idle.MUST_CALL)
_USE_ONE = "Give every rank the same."
_WORDS = {2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}


def check_same_tensors(team: Team, tensors: Mapping[str, Tensor], what: str, with_layout: bool = False) -> None:
    """Raise on every rank, naming the first difference, unless all have the same names, shapes and dtypes."""
    facts: list[tuple] = [
        (name, tuple(tensor.shape), tensor.dtype, tensor.device.type, _layout(tensor) if with_layout else ())
        for name, tensor in tensors.items()
    ]
    digest = hashlib.blake2b(repr(facts).encode(), digest_size=8).digest()
    if not first_difference(team.exchange(_DIGESTS, digest, what).facts):
        return
    descriptions = team.exchange(_DESCRIPTIONS, [_describe(*fact) for fact in facts]).facts
    if difference := first_difference(descriptions):
        pairs = zip_longest(difference.first, difference.other, fillvalue="nothing more")
        expected, found = next((one, other) for one, other in pairs if one != other)
        raise RankError(
            f"The ranks hold different models: rank 0 has {expected} where rank {difference.rank} has {found}."
        )


def check_same_settings(team: Team, settings: Mapping[str, Any], what: str, advice: str = _USE_ONE) -> None:
    """Raise on every rank, naming the first setting that differs. They are compared as they print."""
    shown = {name: repr(float(value) if type(value) is int else value) for name, value in settings.items()}
    digest = hashlib.blake2b(repr(sorted(shown.items())).encode(), digest_size=8).digest()
    if not first_difference(team.exchange(_SETTINGS, digest, what).facts):
        return
    everyones = team.exchange(_SETTINGS, {name: (shown[name], repr(settings[name])) for name in shown}, what).facts
    for name in dict.fromkeys(name for theirs in everyones.values() for name in theirs):
        values = {rank: theirs.get(name, (None, "missing")) for rank, theirs in everyones.items()}
        if difference := first_difference(values, key=itemgetter(0)):
            raise ValueError(
                f"The ranks' {what} differ: {name} is {difference.first[1]} on rank {difference.first_rank} but "
                f"{difference.other[1]} on rank {difference.rank}. {advice}"
            )


def check_identical(team: Team, sums: Mapping[str, int], advice: str) -> None:
    """Raise on every rank, naming the first parameter whose bits differ between ranks."""
    if difference := _first_unlike(team, sums):
        raise RankError(f"The replicas have drifted apart: {difference}. {advice}")


def warn_unless_identical(team: Team, sums: Mapping[str, int], advice: str) -> None:
    if (difference := _first_unlike(team, sums)) and team.rank == 0:
        warnings.warn(f"The replicas are not the same: {difference}. {advice}", stacklevel=2)


def _first_unlike(team: Team, sums: Mapping[str, int]) -> str | None:
    everyones = team.exchange(_CHECKSUMS, dict(sums)).facts
    for name in dict.fromkeys(name for theirs in everyones.values() for name in theirs):
        if difference := first_difference(everyones, key=methodcaller("get", name)):
            return f"{name} on rank {difference.rank} differs from rank 0's"
    return None


def checksums_of(parameters: Mapping[str, Tensor]) -> dict[str, int]:
    return dict(zip(parameters, checksums(list(parameters.values())), strict=True))


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """Sums of the bits read as integers: one pass, exact, and independent of the order of summation."""
    sums = []
    for tensor in tensors:
        bits = as_bytes(tensor.detach().contiguous()).view(_WORDS.get(tensor.element_size(), torch.uint8))
        sums.append(bits.sum(dtype=bits.dtype if bits.element_size() >= 4 else torch.int64).long())
    return torch.stack([total.to(sums[0].device) for total in sums]).tolist() if sums else []


def _layout(parameter: Tensor) -> tuple[str, ...]:
    # Buckets hold gradients in memory order, so that order must agree.
    order = () if parameter.is_contiguous() else (f"strides {parameter.stride()}",)
    return order if parameter.requires_grad else (*order, "frozen")


def _describe(name: str, shape: tuple[int, ...], dtype: torch.dtype, device: str, notes: tuple[str, ...]) -> str:
    return f"{name} of shape {shape} ({', '.join([str(dtype), device, *notes])})"
