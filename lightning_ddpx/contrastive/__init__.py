"""Contrastive losses and retrieval metrics over the rows of all ranks."""

from lightning_ddpx.contrastive.clip import ClipLoss
from lightning_ddpx.contrastive.corpus import CorpusRetrieval
from lightning_ddpx.contrastive.infonce import InfoNCELoss
from lightning_ddpx.contrastive.matryoshka import MatryoshkaLoss
from lightning_ddpx.contrastive.ntxent import NTXentLoss
from lightning_ddpx.contrastive.retrieval import RetrievalMetrics
from lightning_ddpx.contrastive.siglip import SigLipLoss
from lightning_ddpx.contrastive.supcon import SupConLoss

__all__ = [
    "ClipLoss",
    "CorpusRetrieval",
    "InfoNCELoss",
    "MatryoshkaLoss",
    "NTXentLoss",
    "RetrievalMetrics",
    "SigLipLoss",
    "SupConLoss",
]
