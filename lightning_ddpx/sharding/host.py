"""What a table in host memory needs beside a model on a GPU."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_ddpx._torch import make_scalers_wait_for_host_copies
from lightning_ddpx.comm.graph import has_gpus


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """Through pinned memory, so that a copy runs at the bus's speed, and the host does not wait for one to a GPU."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    if tensor.is_cuda and device.type == "cpu":
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True).copy_(tensor)
    return tensor.to(device)


@functools.cache
def guard_loss_scale() -> None:
    """torch copies a GPU's loss scale to each gradient's device without waiting, which is wrong for the host.

    Called when a host table is first used, so that a process without one is left as it is.
    """
    if has_gpus():
        make_scalers_wait_for_host_copies()
        register_optimizer_step_pre_hook(torch.compiler.disable(_fetch_scale))


def _fetch_scale(optimizer: Optimizer, *_: Any) -> None:
    """A scaler leaves these on a fused optimizer, which unscales for itself."""
    attributes = vars(optimizer)
    if "found_inf" in attributes and any(one.is_cpu for group in optimizer.param_groups for one in group["params"]):
        # It has added up the devices' flags, and the kernels skip a step only if that is exactly 1.
        attributes["found_inf"] = torch.as_tensor(attributes["found_inf"]).cpu().clamp(max=1)
        if attributes.get("grad_scale") is not None:
            attributes["grad_scale"] = attributes["grad_scale"].cpu()
