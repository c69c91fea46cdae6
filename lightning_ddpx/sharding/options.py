"""Checks a table's `backend` and `gather_sms`, for which code written for cuGraph has values of its own."""

import warnings

import torch
import torch.distributed as dist

from lightning_ddpx.comm.groups import check_backend

_MAPPED_BACKENDS = ("vmm", "nvshmem", "chunked")


def check_table_backend(backend: str, device: torch.device) -> None:
    if backend in _MAPPED_BACKENDS:
        raise ValueError(
            f"backend={backend!r} is cuGraph's, and lets a GPU read other ranks' memory. Here rows are always sent. "
            "Use backend='auto', which is 'nccl' for a table on GPUs, and 'shm' or 'gloo' for one in host memory."
        )
    if not (backend == "nccl" and device.type == "cpu"):  # `backend_in_job` settles that, once the job is known
        check_backend(backend, device)


def backend_in_job(backend: str, device: torch.device) -> str:
    """A host table with "nccl" is cuGraph's default, and so also has to run in a job on CPUs."""
    if backend != "nccl" or device.type != "cpu" or "nccl" in dist.get_backend_config():
        return backend
    warnings.warn(
        "A DistEmbedding in host memory has backend='nccl', but the process group has no NCCL. "
        "Its rows travel as with backend='auto'.",
        stacklevel=2,
    )
    return "auto"


def check_gather_sms(gather_sms: int | None) -> None:
    if gather_sms is None or gather_sms == -1:
        return
    if type(gather_sms) is not int or gather_sms < 1:
        raise ValueError(f"gather_sms must be a number of multiprocessors, or -1 or None for all, not {gather_sms!r}.")
    warnings.warn(
        f"gather_sms={gather_sms} has no effect: a DistEmbedding gathers with torch's kernels, which take no such "
        "limit. The rows are the same.",
        stacklevel=2,
    )
