"""A flat buffer, and the gradients that live in it."""

import sys
from collections.abc import Container, Mapping, Sequence
from itertools import accumulate, groupby
from operator import attrgetter

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from lightning_ddpx._torch import copy_each, count_aliases, count_holders, zero_each
from lightning_ddpx.comm.transports.base import FlatBuffer, LentBuffer, Transport

# Copying a large gradient and freeing it at once costs a pass over memory, and leaves holes in glibc's heap that the
# next gradient does not fit, so every step would fault in fresh pages. A GPU's allocator has no such trouble.
LONE_BYTES = 4 * 2**20
# A GPU's vectorised kernels, such as those of fused optimizers, need this. They take a slower path otherwise.
ALIGNMENT_BYTES = 16
_REQUIRES_GRAD = attrgetter("requires_grad")


def travels_alone(parameter: Tensor) -> bool:
    return parameter.is_cpu and parameter.nbytes >= LONE_BYTES


class Bucket:
    """After a sync, each parameter's `grad` is a view of the buffer, so gradients are stored once.

    Users may keep a gradient past `zero_grad`, as gradient surgery and sharpness-aware optimizers do. The bucket then
    moves to new memory, and never overwrites what they hold.
    """

    def __init__(
        self, indices: Sequence[int], parameters: Sequence[Tensor], transport: Transport, is_aligned: bool = False
    ) -> None:
        self.indices = list(indices)
        self.parameters = list(parameters)
        self.awaited = 0  # gradients still to arrive before it can leave
        self.absent: list[int] = []  # the indices that had no dense gradient when it was last packed
        self._spans: tuple[tuple[int, int, int | None], ...] | None = None
        self._owners_known = 0
        self.views: list[Tensor] = []
        first = parameters[0]
        step = max(ALIGNMENT_BYTES // first.element_size(), 1) if is_aligned else 1
        self._rooms = [-(-parameter.numel() // step) * step for parameter in parameters]  # the gaps stay zero
        self._allocate(transport, sum(self._rooms), first.dtype, first.device)

    def start_counting(self) -> None:
        """If all its parameters are frozen, the count never reaches zero, and the bucket waits for the sync."""
        self.awaited = sum(map(_REQUIRES_GRAD, self.parameters)) or -1

    def adopt(self, slot: int) -> None:
        """Move one gradient in now, which frees it while it is still in the cache."""
        parameter = self.parameters[slot]
        gradient = parameter.grad
        if gradient is not None and gradient is not self.views[slot] and not gradient.is_sparse:
            self._reclaim([slot])
            parameter.grad = self.views[slot].copy_(gradient.detach())

    @torch.no_grad()
    def pack(self) -> None:
        """Move every dense gradient in, and zero the places of the others."""
        gradients = [parameter.grad for parameter in self.parameters]
        slots = [slot for slot, gradient in enumerate(gradients) if gradient is not self.views[slot]]
        if slots and self._reclaim(slots):
            slots = list(range(len(gradients)))
        dense = {slot: found for slot in slots if (found := gradients[slot]) is not None and not found.is_sparse}
        empty = [slot for slot in slots if slot not in dense]
        if empty:
            zero_each([self.views[slot] for slot in empty])
        if dense:
            copy_each([self.views[slot] for slot in dense], list(dense.values()))
        for slot in dense:
            self.parameters[slot].grad = self.views[slot]
        self.absent = [self.indices[slot] for slot in empty]

    def address_to(self, owners: Mapping[int, int] | None) -> None:
        """With `owners`, by the id of the parameter, the next average of a gradient need only reach its owner."""
        if owners is not None and len(owners) != self._owners_known:  # owners are only ever added
            spans, start = [], 0
            places = zip(self.parameters, self._rooms, strict=True)
            for owner, run in groupby(places, lambda place: owners.get(id(place[0]))):
                stop = start + sum(room for _, room in run)
                spans.append((start, stop, owner))
                start = stop
            self._spans, self._owners_known = tuple(spans), len(owners)
        self.buffer.owners = None if owners is None else self._spans

    def take_gradients(self) -> None:
        """While the bucket is in flight, a gradient that arrives late must go elsewhere."""
        for parameter, view in zip(self.parameters, self.views, strict=True):
            if parameter.grad is view:
                parameter.grad = None

    def give_gradients(self, except_for: Container[int]) -> None:
        for index, parameter, view in zip(self.indices, self.parameters, self.views, strict=True):
            if index not in except_for and parameter.grad is not view:
                parameter.grad = view

    def release(self) -> None:
        """Give each gradient memory of its own."""
        for parameter, view in zip(self.parameters, self.views, strict=True):
            if parameter.grad is view:
                parameter.grad = view.clone()

    def _allocate(self, transport: Transport, numel: int, dtype: torch.dtype, device: torch.device) -> None:
        self.buffer: FlatBuffer = transport.buffer(numel, dtype, device)
        self._cut_views()

    def _cut_views(self) -> None:
        self.views = [
            self.buffer.tensor.as_strided(parameter.shape, _strides(parameter), offset)
            for parameter, offset in zip(self.parameters, accumulate(self._rooms, initial=0), strict=False)
        ]
        self._own_references, self._own_aliases = self._references([0]), count_aliases(self.buffer.tensor)

    def _reclaim(self, slots: Sequence[int]) -> bool:
        """Move to new memory if writing to these slots could change a tensor that someone else holds."""
        is_held = self._references(slots) > self._own_references
        if not is_held and count_aliases(self.buffer.tensor) <= self._own_aliases:
            return False
        self.buffer.renew()
        self._cut_views()
        return True

    def _references(self, slots: Sequence[int]) -> int:
        views = list(map(self.views.__getitem__, slots))
        return max(map(sys.getrefcount, views)) + max(map(count_holders, views))


class LoneBucket(Bucket):
    """One large gradient, which is averaged where it lies."""

    @torch.no_grad()
    def pack(self) -> None:
        (parameter,) = self.parameters
        self.release()
        if (gradient := parameter.grad) is None or gradient.is_sparse:
            gradient, self.absent = torch.zeros_like(parameter), self.indices
        else:
            # Autograd may give two parameters views of one tensor, which must not be averaged twice.
            is_own = count_aliases(gradient) <= count_aliases(gradient.new_empty(1)) and not gradient.requires_grad
            if not is_own or gradient.is_conj() or gradient.stride() != self._strides:
                gradient = parameter.grad = torch.empty_like(parameter).copy_(gradient)
            increment_version(gradient)  # a collective's write is not counted, and `Lookups` must see it
            self.absent = []
        self.views, self.buffer.tensor = [gradient], gradient.as_strided((gradient.numel(),), (1,))

    def give_gradients(self, except_for: Container[int]) -> None:
        super().give_gradients(except_for)
        self.release()

    def release(self) -> None:
        self.views = []
        self.buffer.renew()

    def _allocate(self, transport: Transport, numel: int, dtype: torch.dtype, device: torch.device) -> None:
        self.buffer, self._strides = LentBuffer(numel, dtype, device), _strides(self.parameters[0])


def _strides(parameter: Tensor) -> tuple[int, ...]:
    """Autograd and fused optimizers expect a gradient to be laid out like its parameter."""
    return torch.empty_like(parameter, device="meta").stride()
