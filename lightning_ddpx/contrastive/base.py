"""What the losses share: a bounded temperature, and the way from this rank's rows to the global mean."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ddpx.comm.groups import find_team
from lightning_ddpx.contrastive.arguments import Arguments
from lightning_ddpx.contrastive.order import new_serial, order_of
from lightning_ddpx.contrastive.pairs import Pairs

LOWEST_LEARNED_TEMPERATURE = 0.01


class PairLoss(nn.Module):
    logit_scale: Tensor
    path_in_run: str | None = None

    def __init__(self, temperature: float, learn_temperature: bool) -> None:
        super().__init__()
        if not (is_number(temperature) and 0 < temperature < math.inf):
            raise ValueError(f"temperature must be a positive number, not {temperature!r}.")
        if not isinstance(learn_temperature, bool):
            raise ValueError(f"learn_temperature must be True or False, not {learn_temperature!r}.")
        logit_scale = torch.tensor(math.log(1 / temperature))
        if learn_temperature:
            self.logit_scale = nn.Parameter(logit_scale)
        else:
            self.register_buffer("logit_scale", logit_scale)
        self._limit = math.log(1 / min(temperature, LOWEST_LEARNED_TEMPERATURE)) if learn_temperature else math.inf
        self._serial, self._calls = new_serial(), 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name != "path_in_run"})
        self._serial, self._calls = new_serial(), 0  # a copy is a loss of its own

    @torch.compiler.disable
    def _mean(
        self,
        local_sum: Callable[..., Tensor],
        arguments: Arguments,
        *scalars: Tensor,
        has_log_sum: bool = False,
        settings: str = "",
    ) -> Tensor:
        """Calls `local_sum(pairs, scale, *scalars)`, and divides its sum over the ranks by the number of pairs.

        Args:
            has_log_sum: Whether `local_sum` calls `pairs.log_sum`.
            settings: Those that the ranks must agree on, as they read after the name of the loss.
        """
        pairs = self._join_ranks(type(self).__name__ + settings, arguments, scalars)
        device = pairs.a.device
        # Half precision cannot hold logits of 100 to better than 0.25, so autocast is off. `pairs` has noted it.
        with torch.autocast(device.type, enabled=False), pairs.answering_for_errors(has_log_sum):
            own = torch.stack(
                [one.to(device, pairs.dtype) for one in (_Bounded.apply(self.logit_scale, self._limit), *scalars)]
            )
            logit_scale, *others = pairs.replicated(own)
            return pairs.sum(local_sum(pairs, logit_scale.exp(), *others)) / max(pairs.total, 1)

    def _join_ranks(self, name: str, arguments: Arguments, scalars: tuple[Tensor, ...]) -> Pairs:
        team = find_team()
        order = order_of(team)
        self._calls += 1
        may_read = self._calls.bit_count() == 1  # in calls 1, 2, 4, 8 and so on
        logit_scale = self.logit_scale.item() if self.logit_scale.is_cpu else None
        place = order.place_of(self._serial)._replace(path=self.path_in_run, logit_scale=logit_scale)
        pairs = Pairs(name, team, arguments, place, (self.logit_scale, *scalars), may_read)
        if pairs.is_called_by_all:
            order.add(self._serial)
        return pairs


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


class _Bounded(torch.autograd.Function):
    """A clamp that lets through the gradient that leads back inside. A plain one would hold the value for ever."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, limit: float) -> Tensor:
        beyond = value > limit + 1e-6  # a value that started at the limit may have been rounded up
        ctx.save_for_backward(beyond)
        return value.masked_fill(beyond, limit)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        (beyond,) = ctx.saved_tensors
        return gradient.masked_fill(beyond & (gradient < 0), 0), None
