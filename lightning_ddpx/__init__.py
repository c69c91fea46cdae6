"""Exact data-parallel and contrastive training for PyTorch Lightning. Importing this registers `strategy="ddpx"`."""

import importlib
from importlib.metadata import PackageNotFoundError, version
from types import ModuleType

from lightning_ddpx import _lightning, fabric, functional, registry  # noqa: F401  # in this order
from lightning_ddpx.comm.gather import GatherLayer, all_gather_with_grad, all_reduce_with_grad, local_rows
from lightning_ddpx.comm.reports import RankError
from lightning_ddpx.contrastive import (
    ClipLoss,
    CorpusRetrieval,
    InfoNCELoss,
    MatryoshkaLoss,
    NTXentLoss,
    RetrievalMetrics,
    SigLipLoss,
    SupConLoss,
)
from lightning_ddpx.sharding.embedding import DistEmbedding
from lightning_ddpx.sync.synchronizer import GradientSynchronizer, GradSyncStrategy
from lightning_ddpx.sync.wrapper import DistributedDataParallel
from lightning_ddpx.trainer.mixin import GatherMixin
from lightning_ddpx.trainer.module import ContrastiveModule
from lightning_ddpx.trainer.predictions import predict_in_order
from lightning_ddpx.trainer.profiler import StepProfiler
from lightning_ddpx.trainer.strategy import DDPXStrategy

try:
    __version__ = version("lightning-ddpx")
except PackageNotFoundError:  # a checkout that is not installed
    __version__ = "unknown"

__all__ = [
    "ClipLoss",
    "ContrastiveModule",
    "CorpusRetrieval",
    "DDPXStrategy",
    "DistEmbedding",
    "DistributedDataParallel",
    "GatherLayer",
    "GatherMixin",
    "GradSyncStrategy",
    "GradientSynchronizer",
    "InfoNCELoss",
    "MatryoshkaLoss",
    "NTXentLoss",
    "RankError",
    "RetrievalMetrics",
    "SigLipLoss",
    "StepProfiler",
    "SupConLoss",
    "all_gather_with_grad",
    "all_reduce_with_grad",
    "functional",
    "local_rows",
    "predict_in_order",
]

registry.register()


def __getattr__(name: str) -> ModuleType:
    if name != "pytorch_lightning":  # imported only for those who use that package
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
