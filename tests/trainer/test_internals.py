"""Pins what trainer/internals.py assumes of Lightning, so that an upgrade fails here with a name."""

import inspect
import pickle
from operator import attrgetter

import pytest
import torch
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher
from lightning.pytorch.trainer.connectors.logger_connector.result import _Metadata, _ResultMetric
from torch.utils.data import DataLoader

from tests.trainer.jobs import Validated, trainer

EPOCHS = "fit_loop.epoch_loop"
METHODS = {
    "_data_connector._prepare_dataloader": "dataloader shuffle mode",
    "_signal_connector._sigterm_notifier_fn": "signum _",
    "_logger_connector.on_batch_start": "batch dataloader_idx",
    "_logger_connector.on_batch_end": "",
    "_logger_connector.epoch_end_reached": "",
    "_logger_connector.on_epoch_end": "",
    "_logger_connector.update_eval_step_metrics": "step",
    f"{EPOCHS}.run": "data_fetcher",
    f"{EPOCHS}.advance": "data_fetcher",
    f"{EPOCHS}._broadcast_sigterm_tensor": "",
    f"{EPOCHS}._on_before_fetch": "",
    f"{EPOCHS}._on_after_fetch": "",
    f"{EPOCHS}._should_check_val_fx": "data_fetcher",
    f"{EPOCHS}.automatic_optimization.run": "optimizer batch_idx kwargs",
    f"{EPOCHS}.automatic_optimization._training_step": "kwargs",
    f"{EPOCHS}.manual_optimization.run": "kwargs",
    "validate_loop.reset": "",
    "validate_loop._evaluation_step": "batch batch_idx dataloader_idx dataloader_iter",
    "validate_loop._results.metrics": "on_step",
    "validate_loop._results._get_cache": "result_metric on_step",
    "predict_loop._predict_step": "batch batch_idx dataloader_idx dataloader_iter",
    "strategy._configure_launcher": "",
    "strategy.launcher._call_children_scripts": "",
    "precision_plugin._after_closure": "model optimizer",
}
ATTRIBUTES = [
    "_accelerator_connector.use_distributed_sampler",
    "_signal_connector.received_sigterm",
    "_val_check_time_interval",
    "_results",
    "fit_loop._combined_loader",
    "fit_loop.epoch_progress.current.processed",
    "predict_loop._combined_loader",
    "strategy._layer_sync",
    "strategy._start_method",
    "strategy.launcher.procs",
    "validate_loop._data_fetcher",
    "validate_loop._has_run",
    "validate_loop._seen_batches_per_dataloader",
    "validate_loop._results.dataloader_idx",
]


@pytest.mark.parametrize("path", METHODS)
def test_a_method_has_the_parameters_that_we_pass(path):
    assert list(inspect.signature(attrgetter(path)(trainer())).parameters) == METHODS[path].split()


@pytest.mark.parametrize("path", ATTRIBUTES)
def test_an_attribute_exists(path):
    owner, _, name = path.rpartition(".")
    assert hasattr(attrgetter(owner)(trainer()) if owner else trainer(), name)


def test_the_launcher_and_the_scaler_have_the_methods_that_we_extend():
    def names(method):
        return list(inspect.signature(method).parameters)

    launcher = _MultiProcessingLauncher
    assert names(launcher._wrapping_function)[:6] == ["self", "process_idx", "trainer", "function", "args", "kwargs"]
    assert names(launcher._collect_rank_zero_results) == ["self", "trainer", "results"]
    assert names(torch.amp.GradScaler._unscale_grads_)[:2] == ["self", "optimizer"]


def test_a_logged_value_has_the_fields_that_we_use():
    item = _ResultMetric(_Metadata("hook", "name"), is_tensor=True)
    assert {"_forward_cache", "value", "cumulated_batch_size", "has_reset", "is_tensor"} <= set(vars(item))


def replaced_after_a_run():
    job = trainer()
    job.fit(Validated(), DataLoader(range(5)), DataLoader(range(5)))
    pickle.dumps(job.strategy)
    paths = [path.rpartition(".") for path in METHODS]
    return [name for owner, _, name in paths if name in vars(attrgetter(owner)(job))]


def test_a_run_puts_everything_back(ranks):
    assert ranks(2).run(replaced_after_a_run) == [[], []]
