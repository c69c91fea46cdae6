"""The ways in which a user can let torch round the operands of float32 products."""

import contextlib

import pytest
import torch

_HAS_NEWER = hasattr(torch.backends, "fp32_precision")
_SETTERS = {
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "allow_tf32": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    "newer, for products": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    "newer, for all": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    "newer, for the CPU": lambda: setattr(torch.backends.mkldnn.matmul, "fp32_precision", "bf16"),
}


def named(*names):
    lacking = pytest.mark.skipif(not _HAS_NEWER, reason="needs torch 2.9")
    return [pytest.param(name, marks=[lacking] if name.startswith("newer") else []) for name in names]


@contextlib.contextmanager
def rounding(name):
    """Also checks that the block leaves the settings alone."""
    _SETTERS[name]()
    try:
        before = _read()
        yield
        assert _read() == before
    finally:
        torch.set_float32_matmul_precision("highest")
        for holder in _holders():
            holder.fp32_precision = "none"


def _holders():
    return [torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul] if _HAS_NEWER else []


def _read():
    older = None
    with contextlib.suppress(RuntimeError):  # after a newer setting
        older = torch.get_float32_matmul_precision()
    return older, [holder.fp32_precision for holder in _holders()]
