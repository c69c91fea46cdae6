"""The part of `torch.cuda` that a CPU build lacks."""

import contextlib
import ctypes
import os
import types
import warnings

import torch
import torch._dynamo  # it would ask the device for more than the simulator has

pageable_copies = []  # the bytes of each copy between the device and host memory that is not pinned
_state = types.SimpleNamespace(library=None, debug_mode="default")


@contextlib.contextmanager
def unseen():
    """For the simulator's own copies between the host and the device."""
    _state.library.change_unseen_depth(1)
    try:
        yield
    finally:
        _state.library.change_unseen_depth(-1)


def install(library, wait_for_kernels):
    _state.library = library
    library.set_reporters(_on_wait, _on_pageable_copy)

    def wait_for_stream():
        torch.empty(1, device="cuda").item()

    def wait_for_device(*_):
        wait_for_kernels()
        wait_for_stream()

    def exchange_device(index):
        before = library.get_device()
        if index >= 0:
            library.set_device(index)
        return before

    def set_device(device):
        library.set_device(device if isinstance(device, int) else torch.device(device).index)

    vars(torch.cuda).update(
        _lazy_init=lambda: None,
        is_available=lambda: True,
        is_bf16_supported=lambda **_: True,
        is_current_stream_capturing=lambda: False,
        get_device_capability=lambda device=None: (9, 0),
        get_device_name=lambda device=None: "simulated GPU",
        device_count=lambda: library.device_count(),
        current_device=lambda: library.get_device(),
        set_device=set_device,
        _exchange_device=exchange_device,
        _maybe_exchange_device=lambda index: exchange_device(index),  # the compiler tells them apart
        synchronize=wait_for_device,
        empty_cache=wait_for_device,  # as cudaFree does
        set_sync_debug_mode=lambda mode: setattr(_state, "debug_mode", mode),
        Stream=type("Stream", (), {"__init__": lambda *_, **__: None}),
        stream=lambda stream: contextlib.nullcontext(),
        current_stream=lambda device=None: types.SimpleNamespace(synchronize=wait_for_stream),
        # Kernels run on the CPU, and draw from its generator.
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        get_rng_state_all=list,
        set_rng_state_all=lambda states: None,
    )
    torch.cuda.amp.common.amp_definitely_not_available = lambda: False
    torch.backends.cudnn.enabled = False
    torch.UntypedStorage.clone = _clone_storage
    os.environ["PYTORCH_DDP_USE_SIDE_STREAM"] = "0"


@ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_char_p)
def _on_wait(reason):
    if _state.debug_mode == "warn":
        warnings.warn(f"called a synchronizing CUDA operation: {reason.decode()}", stacklevel=2)
    return _state.debug_mode == "error"


@ctypes.CFUNCTYPE(None, ctypes.c_size_t)
def _on_pageable_copy(nbytes):
    pageable_copies.append(nbytes)


def _clone_storage(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()
