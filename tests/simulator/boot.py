"""Importing this, before torch, turns the simulator on for the process."""

import ctypes
import sys

from tests.simulator import build

if "torch" in sys.modules:
    raise RuntimeError("The simulator must be loaded before torch, which looks for CUDA only once.")
library = ctypes.CDLL(build(), ctypes.RTLD_GLOBAL)

from tests.simulator import batchnorm, cuda, nccl, products  # noqa: E402

cuda.install(library, wait_for_kernels=nccl.wait_for_all)
nccl.install()
batchnorm.install()
products.install()
