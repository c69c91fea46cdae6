"""The one of Lightning's two packages on which the Trainer's tests run. `pytest --package` chooses it."""

import importlib
import os

import pytest

import lightning_ddpx
from lightning_ddpx.trainer.private import versions
from tests.programs import PACKAGE

NAME = os.environ.get(PACKAGE, "lightning.pytorch")
L = importlib.import_module(NAME)
fabric = importlib.import_module("lightning.fabric" if NAME == "lightning.pytorch" else "lightning_fabric")
ours = lightning_ddpx if NAME == "lightning.pytorch" else lightning_ddpx.pytorch_lightning

ContrastiveModule = ours.ContrastiveModule
DDPXStrategy = ours.DDPXStrategy
StepProfiler = ours.StepProfiler

BasePredictionWriter = L.callbacks.BasePredictionWriter
Callback = L.Callback
Checkpoint = L.callbacks.Checkpoint
CombinedLoader = L.utilities.CombinedLoader
DDPStrategy = L.strategies.DDPStrategy
DistributedSamplerWrapper = fabric.utilities.distributed.DistributedSamplerWrapper
EarlyStopping = L.callbacks.EarlyStopping
LambdaCallback = L.callbacks.LambdaCallback
MixedPrecision = L.plugins.MixedPrecision
ModelCheckpoint = L.callbacks.ModelCheckpoint
ModelPruning = L.callbacks.ModelPruning
OnExceptionCheckpoint = L.callbacks.OnExceptionCheckpoint
Precision = L.plugins.Precision
SIGTERMException = L.utilities.exceptions.SIGTERMException
SLURMEnvironment = fabric.plugins.environments.SLURMEnvironment
StochasticWeightAveraging = L.callbacks.StochasticWeightAveraging
Tuner = L.tuner.Tuner
seed_everything = L.seed_everything

VERSION = versions.parse(L.__version__)
WEIGHTS_ONLY = {"weights_only": True} if VERSION >= versions.WEIGHTS_ONLY else {}  # for `Trainer.fit`
needs_save_on_exception = pytest.mark.skipif(
    VERSION < versions.SAVE_ON_EXCEPTION, reason="ModelCheckpoint's save_on_exception came in 2.5.3"
)
needs_weight_averaging = pytest.mark.skipif(VERSION < versions.WEIGHT_AVERAGING, reason="WeightAveraging came in 2.6")
