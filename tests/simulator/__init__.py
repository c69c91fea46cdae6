"""Gives a CPU build of torch a `cuda` device and an `nccl` backend that enforce the real ones' rules.

Import `tests.simulator.boot` before torch. Tests get ranks that have done so from the `gpus` fixture.

Tensors hold real values, and autograd's device threads, autocast and `GradScaler` are torch's own. Mixing devices
raises, memory that has not arrived is NaN, `set_sync_debug_mode` sees the host's waits, and collectives that differ in
order between ranks raise. It is a model of the rules in torch's and NCCL's sources, and no GPU: it shows no speed, no
race between streams and no sparse tensor.
"""

import hashlib
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

TORCH_VERSION = "2.13."  # device.cpp implements interfaces that change between releases
SOURCE = Path(__file__).with_name("device.cpp")


def why_unavailable():
    import torch

    if sys.platform != "linux":
        return "the simulator needs Linux"
    if not torch.__version__.startswith(TORCH_VERSION) or torch.backends.cuda.is_built():
        return f"the simulator needs a CPU build of torch {TORCH_VERSION}x, and this is {torch.__version__}"
    if shutil.which("g++") is None:
        return "the simulator needs the compiler g++"
    return None


def build():
    """The path of the compiled device. The first call takes about half a minute."""
    torch_home = Path(importlib.util.find_spec("torch").origin).parent
    inputs = SOURCE.read_bytes() + bytes(torch_home) + (torch_home / "version.py").read_bytes()
    library = SOURCE.parent / "__pycache__" / f"device-{hashlib.sha256(inputs).hexdigest()[:16]}.so"
    library.parent.mkdir(exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            unfinished = library.with_suffix(".part")
            compiling = ["-std=c++20", "-O0", "-w", "-fPIC", f"-I{torch_home}/include"]
            linking = ["-shared", f"-L{torch_home}/lib", f"-Wl,-rpath,{torch_home}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run(["g++", *compiling, SOURCE, "-o", unfinished, *linking], check=True)
            unfinished.replace(library)
    return library
