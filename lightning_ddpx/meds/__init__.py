"""Contrastive pre-training on event streams in the Medical Event Data Standard (MEDS)."""

# ruff: noqa: E402
from lightning_ddpx.dependencies import require

require(__name__, "polars")

from lightning_ddpx.meds.around import AroundCode
from lightning_ddpx.meds.batch import EventBatch
from lightning_ddpx.meds.checkpoint import load_encoder
from lightning_ddpx.meds.datamodule import MEDSDataModule
from lightning_ddpx.meds.module import MEDSContrastiveModule
from lightning_ddpx.meds.pooled import PooledEncoder
from lightning_ddpx.meds.schedule import warmup_cosine
from lightning_ddpx.meds.synthetic import write_synthetic_cohort
from lightning_ddpx.meds.transformer import TripletTransformer
from lightning_ddpx.meds.views import RandomCut, RandomSubsets
from lightning_ddpx.meds.vocabulary import Vocabulary
from lightning_ddpx.meds.windows import LabelWindows

__all__ = [
    "AroundCode",
    "EventBatch",
    "LabelWindows",
    "MEDSContrastiveModule",
    "MEDSDataModule",
    "PooledEncoder",
    "RandomCut",
    "RandomSubsets",
    "TripletTransformer",
    "Vocabulary",
    "load_encoder",
    "warmup_cosine",
    "write_synthetic_cohort",
]
