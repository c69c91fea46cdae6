"""What a fit does to its model that no state dict shows: gradients that wait for a step, thawing, swapped weights."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from lightning_ddpx.run.patches import wrapped

_SAMPLED_PARAMETERS, _SAMPLED_VALUES = 8, 64


class ManualSteps:
    """In manual optimization, which gradients are still to be used is known only by which optimizers have stepped."""

    def __init__(self, module: nn.Module) -> None:
        self.stepped: list[Optimizer] = []  # in the last batch, since its last backward
        self._module = module

    @contextlib.contextmanager
    def watching(self, strategy: object) -> Iterator[None]:
        def backward(plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self.stepped.clear()
            return plain(*args, **kwargs)

        stepping = register_optimizer_step_post_hook(lambda optimizer, *_: self.stepped.append(optimizer))
        with stepping, wrapped(strategy, "backward", backward):
            yield

    def waiting_gradients(self) -> dict[str, Tensor]:
        used = {id(one) for optimizer in self.stepped for group in optimizer.param_groups for one in group["params"]}
        parameters = self._module.named_parameters()
        return {name: one.grad for name, one in parameters if one.grad is not None and id(one) not in used}


def restore_gradients(module: nn.Module, gradients: Mapping[str, Tensor]) -> None:
    for name, parameter in module.named_parameters():
        if name in gradients and gradients[name].shape == parameter.shape:
            parameter.grad = gradients[name].to(parameter, copy=True)


def switches_of(module: nn.Module) -> dict[tuple[str, str], bool]:
    """Those that fine-tuning turns on as it goes."""
    return {key: getattr(owner, key[1]) for key, owner in _switches(module).items()}


def set_switches(module: nn.Module, values: Mapping[tuple[str, str], bool]) -> None:
    for key, owner in _switches(module).items():
        if key in values:
            setattr(owner, key[1], values[key])


def _switches(module: nn.Module) -> dict[tuple[str, str], object]:
    norms = {
        (name, "track_running_stats"): one for name, one in module.named_modules() if "track_running_stats" in vars(one)
    }
    return {**norms, **{(name, "requires_grad"): one for name, one in module.named_parameters()}}


class WeightSample:
    """Tells whether a hook has swapped the weights for others, as for validating their average."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._values = self._take()

    def has_changed(self) -> bool:
        return not all(map(_is_same, self._values, self._take()))

    def _take(self) -> list[Tensor]:
        trained = [one for one in self._module.parameters() if one.requires_grad and not nn.parameter.is_lazy(one)]
        smallest = sorted((one for one in trained if one.layout == torch.strided), key=Tensor.numel)
        return [one.detach().flatten()[:_SAMPLED_VALUES].clone() for one in smallest[:_SAMPLED_PARAMETERS]]


def _is_same(before: Tensor, now: Tensor) -> bool:
    return before.shape == now.shape and torch.equal(before.nan_to_num(), now.to(before).nan_to_num())
