"""Batch norm's forward and backward across ranks: one small transfer each, which repeats from step to step."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_ddpx.comm.agree import first_difference
from lightning_ddpx.comm.calls import Answers, Call, Filler, StandIn
from lightning_ddpx.comm.gather import add_up, anchor_if, enter_backward, marked
from lightning_ddpx.comm.team import Team
from lightning_ddpx.sync.norm_kernels import Plain, centred, channel_sums, dense, kernels_for, statistics_dtype


class _Layer(NamedTuple):
    """What a rank says. Its number of rows travels with its moments, so this is the same in every step."""

    name: str
    channels: int
    dtype: str
    device: str
    needs_grad: bool

    def zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=getattr(torch, self.dtype), device=self.device)


class Statistics(NamedTuple):
    """Of all ranks' rows. They stay on the device."""

    mean: Tensor
    variance: Tensor
    total: Tensor  # the values in one channel


def normalize(
    team: Team, name: str, input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Statistics]:
    input, dtype = dense(input, input), statistics_dtype(input)
    layer = _Layer(name, input.shape[1], str(dtype).removeprefix("torch."), input.device.type, _needs_grad(team, input))
    is_counted = team.step.counts_own_rows

    with torch.no_grad():
        mine = None
        if is_counted and input.numel():
            mean, variance = kernels_for(input).moments(input, eps)
            mine = torch.cat([mean, variance, mean.new_full((1,), input.numel() // layer.channels)])[None]
        layers = team.exchange(_FORWARD, layer, f"in the batch norm {name}")
        means, variances, counts = _gather_moments(team, layers, mine).split(layer.channels, dim=1)
        statistics = _combine(means, variances, counts)
        invstd = torch.rsqrt(statistics.variance + eps)

    layer = layer._replace(needs_grad=any(one.needs_grad for one in layers.values()))
    weight, bias = (None if one is None else one.to(dtype) for one in (weight, bias))
    facts = _Facts(team, layer, is_counted, eps)
    output = _Normalize.apply(facts, anchor_if(layer.needs_grad), input, weight, bias, statistics.mean, invstd, counts)
    return marked(team, output) if layer.needs_grad else output, statistics


def _needs_grad(team: Team, input: Tensor) -> bool:
    """A rank without rows often passes a fresh empty tensor, and then says what the others are expected to."""
    if not input.numel() and (expected := team.control.expected_facts(_FORWARD)) is not None:
        return torch.is_grad_enabled() and expected.needs_grad
    return torch.is_grad_enabled() and input.requires_grad


def _combine(means: Tensor, variances: Tensor, counts: Tensor) -> Statistics:
    """From [ranks, channels]. With centred moments, since E[x^2] - E[x]^2 cancels when the mean is large."""
    total = counts.sum()
    shares = counts / total.clamp(min=1)
    mean = (shares * means).sum(0)
    offsets = means - mean
    return Statistics(mean, (shares * variances.addcmul(offsets, offsets)).sum(0), total)


def _gather_moments(team: Team, layers: Answers[_Layer], mine: Tensor | None = None) -> Tensor:
    """For each rank its means, its variances and its count. A rank without rows that count sends zeros."""
    if difference := first_difference(layers.facts, key=lambda layer: (layer.channels, layer.dtype, layer.device)):
        one, other = difference.first, difference.other
        raise ValueError(
            f"The batch norm {one.name} has {one.channels} channels of torch.{one.dtype} on {one.device} on rank "
            f"{difference.first_rank}, but {other.channels} of torch.{other.dtype} on {other.device} on rank "
            f"{difference.rank}."
        )
    if mine is None:
        mine = layers.first.zeros(1, 2 * layers.first.channels + 1)
    return team.transport(mine.device).gather(mine, [1] * team.size)


def _add_sums(team: Team, layers: Answers[_Layer], sums: Tensor | None = None) -> None:
    if sums is None:
        sums = layers.first.zeros(2, layers.first.channels)
    team.transport(sums.device).reduce(sums, "sum")


# A filler leaves its own rows out, so that it says the same as any rank.
_FORWARD = Call("sync_batchnorm", filler=Filler.COUNTS, idle=StandIn(_gather_moments), facts=_Layer, repeats=True)
_BACKWARD = Call(
    f"the backward of {_FORWARD.name}", filler=Filler.COUNTS, idle=StandIn(_add_sums), facts=_Layer, repeats=True
)


class _Facts(NamedTuple):
    team: Team
    layer: _Layer  # which needs a gradient if any rank's input does
    is_counted: bool
    eps: float


class _Normalize(torch.autograd.Function):
    """Its backward includes the way through the statistics."""

    @staticmethod
    def forward(
        ctx: Any,
        facts: _Facts,
        anchor: Tensor | None,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        invstd: Tensor,
        counts: Tensor,
    ) -> Tensor:
        ctx.team, ctx.facts, ctx.has_bias = facts.team, facts, bias is not None
        ctx.save_for_backward(input, weight, mean, invstd, counts)
        return kernels_for(input).normalize(input, weight, bias, mean, invstd)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        team, layer, is_counted, eps = ctx.facts
        detail = enter_backward(ctx) if layer.needs_grad else None
        whole, weight, mean, invstd, counts = ctx.saved_tensors
        input, gradient = (whole, dense(gradient, whole)) if is_counted else (whole[:0], gradient[:0])
        kernels = kernels_for(input)

        has_graph = torch.is_grad_enabled()  # as for a gradient penalty, which depends on the statistics in turn
        if has_graph:
            kernels = Plain
        if has_graph and layer.needs_grad:
            mean, invstd = _with_graph(team, input, counts, eps)

        plain, projected = kernels.sums(gradient, input, mean, invstd)
        to_input = None
        if layer.needs_grad:
            sums = torch.stack([plain, projected])
            if has_graph:
                sums = add_up(team, sums)
            else:
                _add_sums(team, team.exchange(_BACKWARD, layer, detail), sums)
            to_input = kernels.input_gradient(gradient, input, weight, mean, invstd, sums, counts.flatten())
            if not is_counted:
                to_input = torch.cat([to_input, torch.zeros_like(whole)])
        to_weight = None if weight is None else projected * invstd
        return None, None, to_input, to_weight, plain if ctx.has_bias else None, None, None, None


def _with_graph(team: Team, input: Tensor, counts: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The mean and the inverse standard deviation again, as functions of every rank's input."""
    total = counts.sum().clamp(min=1)
    mean = add_up(team, channel_sums(input)) / total
    variance = add_up(team, channel_sums(centred(input, mean).square())) / total
    return mean, torch.rsqrt(variance + eps)
