"""Contrastive losses and retrieval metrics over the rows of all ranks."""

from lightning_ddpx.contrastive.clip import ClipLoss
from lightning_ddpx.contrastive.ntxent import NTXentLoss
from lightning_ddpx.contrastive.retrieval import RetrievalMetrics
from lightning_ddpx.contrastive.siglip import SigLipLoss

__all__ = ["ClipLoss", "NTXentLoss", "RetrievalMetrics", "SigLipLoss"]
