"""What the ranks of these tests share. It works on real GPUs and on the simulator alike."""

import contextlib
import warnings
from pathlib import Path

import torch

from tests.ranks import rank


def gpu():
    torch.cuda.set_device(rank() % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def on_cpu(values):
    return {name: None if value is None else value.cpu() for name, value in values.items()}


@contextlib.contextmanager
def host_waits():
    """A list that gets the place of each wait for the GPU."""
    places = []

    def note(message, category, filename, line, *_):
        if "synchronizing CUDA operation" in str(message):
            places.append(f"{Path(filename).name}:{line}")

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield places
        finally:
            torch.cuda.set_sync_debug_mode("default")


class Through(torch.autograd.Function):
    """In backward, the gradient passes through `action`."""

    @staticmethod
    def forward(ctx, x, action):
        ctx.action = action
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.action(gradient), None
