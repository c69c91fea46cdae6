"""Pins every private name of Lightning, torch and torchmetrics that the source uses, so that an upgrade fails here.

The source is searched for such names, so none can be added without a pin, or outside the files that are meant for them.
"""

import ast
import functools
import importlib
import inspect
import re
from collections import defaultdict
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from lightning.fabric.utilities import data as fabric_data
from lightning.fabric.utilities import distributed as fabric_distributed
from lightning.fabric.utilities import optimizer as fabric_optimizer
from lightning.pytorch import loops
from lightning.pytorch.overrides import distributed as overrides
from lightning.pytorch.strategies import DDPStrategy, launchers
from lightning.pytorch.trainer import call, connectors
from lightning.pytorch.trainer.connectors.logger_connector import result
from lightning.pytorch.utilities import CombinedLoader, data
from torch import nn

import lightning_ddpx
from lightning_ddpx import _torch
from tests.ranks import TIMEOUT_SECONDS
from tests.trainer.jobs import Stream, trainer

SOURCE = Path(lightning_ddpx.__file__).parent
HOMES = ("_torch.py", "_torchmetrics.py", "trainer/private/", "fabric/private/")
DOCUMENTED = {
    "_exit",
    "_getframe",
    "_current_frames",
    "_replace",
    "_asdict",
    "_fields",
    "_generate_next_value_",
}  # Python's
KEY_SUFFIXES = {"_epoch", "_step"}  # of logged values

# The path to each name from `owners()`. For a method that we call or override, its parameters.
PINS = {
    "trainer._accelerator_connector.use_distributed_sampler": None,
    "trainer._data_connector._prepare_dataloader": "dataloader shuffle mode",
    "trainer._signal_connector._sigterm_notifier_fn": "signum _",
    "trainer._signal_connector.received_sigterm": None,
    "trainer._signal_connector._original_handlers": None,
    "trainer._signal_connector._slurm_sigusr_handler_fn": "signum _",
    "trainer._signal_connector.register_signal_handlers": "",
    "trainer._checkpoint_connector._ckpt_path": None,
    "trainer._checkpoint_connector._loaded_checkpoint": None,
    "trainer._checkpoint_connector.restore_model": "",
    "trainer._checkpoint_connector.restore_callbacks": "",
    "trainer._checkpoint_connector.restore_training_state": "",
    "trainer._checkpoint_connector.restore_optimizers_and_schedulers": "",
    "trainer._logger_connector._callback_metrics": None,
    "trainer._logger_connector.reset_results": "",
    "trainer.fit_loop._can_stop_early": None,
    "trainer.fit_loop._combined_loader_states_to_load": None,
    "trainer.fit_loop._load_combined_loader_states": "",
    "trainer.fit_loop._should_reload_train_dl": None,
    "trainer.fit_loop.on_advance_start": "",
    "trainer.fit_loop.on_advance_end": "",
    "trainer.fit_loop.on_iteration_done": "",
    "trainer.fit_loop.setup_data": "",
    "trainer.validate_loop._last_val_dl_reload_epoch": None,
    "trainer.validate_loop._on_evaluation_end": "args kwargs",
    "trainer._logger_connector.on_batch_start": "batch dataloader_idx",
    "trainer._logger_connector._progress_bar_metrics": None,
    "trainer.fit_loop.total_batch_idx": None,
    "trainer._logger_connector.on_batch_end": "",
    "trainer._logger_connector.epoch_end_reached": "",
    "trainer._logger_connector.on_epoch_end": "",
    "trainer._logger_connector.update_eval_step_metrics": "step",
    "trainer._val_check_time_interval": None,
    "trainer._results": None,
    "trainer.fit_loop.is_resuming": None,
    "trainer.fit_loop.on_run_end": "",
    "trainer.fit_loop.epoch_progress.current.processed": None,
    "trainer.precision_plugin._after_closure": "model optimizer",
    "trainer.predict_loop._combined_loader": None,
    "trainer.predict_loop._data_fetcher": None,
    "trainer.predict_loop._predict_step": "batch batch_idx dataloader_idx dataloader_iter",
    "trainer.predict_loop.on_run_start": "",
    "trainer.validate_loop._data_fetcher": None,
    "trainer.validate_loop._evaluation_step": "batch batch_idx dataloader_idx dataloader_iter",
    "trainer.validate_loop._has_run": None,
    "trainer.validate_loop._seen_batches_per_dataloader": None,
    "trainer.validate_loop.on_run_start": "",
    "epochs.run": "data_fetcher",
    "epochs.advance": "data_fetcher",
    "epochs.on_run_start": "data_fetcher",
    "epochs.manual_optimization.run": "kwargs",
    "epochs.on_advance_end": "data_fetcher",
    "epochs.update_lr_schedulers": "interval update_plateau_schedulers",
    "epochs._batches_that_stepped": None,
    "epochs._num_ready_batches_reached": "",
    "epochs._should_accumulate": "",
    "epochs._skip_next_val": None,
    "epochs._broadcast_sigterm_tensor": "",
    "epochs._should_check_val_fx": "data_fetcher",
    "epochs.automatic_optimization.run": "optimizer batch_idx kwargs",
    "epochs.automatic_optimization._training_step": "kwargs",
    "epochs.automatic_optimization.output_result_cls": "closure_loss extra",
    "epochs._results.metrics": "on_step",
    "epochs._results.valid_items": "",
    "epochs._results._get_cache": "result_metric on_step",
    "epochs._results.dataloader_idx": None,
    "epochs._results.batch_size": None,
    "logged._forward_cache": None,
    "logged.cumulated_batch_size": None,
    "logged.has_reset": None,
    "logged.is_tensor": None,
    "logged.meta.is_mean_reduction": None,
    "fetcher._start_profiler": "",
    "fetcher._stop_profiler": "",
    "fetcher.done": None,
    "fetcher.batches": None,
    "fetcher.fetched": None,
    "fetcher.iterator": None,
    "fetcher.length": None,
    "combined._flattened": None,
    "combined._mode": None,
    "cycle._consumed": None,
    "combined._spec.flatten_up_to": None,
    "fabric_data._reinstantiate_wrapped_cls": "orig_object args explicit_cls kwargs",
    "fabric_optimizer._optimizer_to_device": "optimizer device",
    "data._get_dataloader_init_args_and_kwargs": "dataloader sampler mode",
    "strategy._configure_launcher": "",
    "strategy._get_process_group_backend": "",
    "strategy._launcher": None,
    "strategy._layer_sync": None,
    "strategy._start_method": None,
    "strategy._timeout": None,
    "script_launcher._call_children_scripts": "",
    "script_launcher.procs": None,
    "process_launcher._wrapping_function": "process_idx trainer function args kwargs return_queue global_states",
    "process_launcher._collect_rank_zero_results": "trainer results",
    "process_launcher._recover_results_in_main_process": "worker_output trainer",
    "fabric_distributed._init_dist_connection": (
        "cluster_environment torch_distributed_backend global_rank world_size kwargs"
    ),
    "fabric_distributed._set_num_threads_if_needed": "num_processes",
    "call._interrupt": "trainer exception",
    "trainer._teardown": "",
    "process_launcher._strategy": None,
    "process_launcher._start_method": None,
    "process_launcher.procs": None,
    "lightning_module._current_fx_name": None,
    "lightning_module._trainer": None,
    "call._call_strategy_hook": "trainer hook_name args kwargs",
    "connectors.data_connector._DataConnector": None,
    "connectors.logger_connector._LoggerConnector": None,
    "connectors.signal_connector._SignalConnector": None,
    "launchers._MultiProcessingLauncher": "strategy start_method",
    "launchers._SubprocessScriptLauncher": "cluster_environment num_processes num_nodes",
    "loops._AutomaticOptimization": None,
    "loops._EvaluationLoop._is_sequential": None,
    "loops._FitLoop": None,
    "loops._TrainingEpochLoop": None,
    "loops.fetchers._PrefetchDataFetcher": None,
    "overrides._IndexBatchSamplerWrapper": "batch_sampler",
    "result._ResultCollection": None,
    "L.pytorch.utilities.compile._check_mixed_imports": None,
    "L.pytorch.utilities.model_helpers._check_mixed_imports": None,
    # torchmetrics
    "metric._computed": None,
    "metric._defaults": None,
    "metric._enable_grad": None,
    "metric._reductions": None,
    "metric._sync_dist": "dist_sync_fn process_group",
    "metric._update_count": None,
    # torch
    "torch._C._current_autograd_node": None,
    "torch._C._current_graph_task_id": None,
    "torch._C._dispatch_has_kernel_for_dispatch_key": None,
    "torch._C._storage_Use_Count": None,
    "torch._C._will_engine_execute_node": None,
    "torch._C.DisableTorchFunctionSubclass": None,
    "torch._C.DisableTorchFunction": None,
    "torch._C._DisableFuncTorch": None,
    "torch._C._DisableTorchDispatch": None,
    "torch._assert_async": None,
    "torch._dynamo.callback_handler.register_start_callback": "callback",
    "torch._dynamo.callback_handler.start_callbacks": None,
    "torch._dynamo.convert_frame.input_codes.seen": None,
    "torch._foreach_copy_": None,
    "torch._foreach_mul_": None,
    "torch._foreach_zero_": None,
    "torch.ops.c10d._allgather_base_": None,
    "torch.ops.c10d._reduce_scatter_base_": None,
    "torch.Tensor._backward_hooks": None,
    "torch.Tensor._make_subclass": None,
    "torch.Tensor._post_accumulate_grad_hooks": None,
    "torch.Tensor._use_count": None,
    "torch.Tensor._values": None,
    "torch.Tensor._version": None,
    "torch.UntypedStorage._cdata": None,
    "torch.amp.GradScaler._unscale_grads_": "self optimizer inv_scale found_inf allow_fp16",
    "torch.amp.grad_scaler._MultiDeviceReplicator.get": "self device",
    "stream_iterator._dataset": None,
    "stream_iterator._dataset_fetcher.ended": None,
    "torch.utils.data.dataloader._SingleProcessDataLoaderIter": None,
    "workers_process._popen._send_signal": "sig",
    "workers_iterator._num_workers": None,
    "workers_iterator._prefetch_factor": None,
    "workers_iterator._try_put_index": "",
    "workers_iterator._worker_queue_idx_cycle": None,
    "module._non_persistent_buffers_set": None,
    "replicator._per_device_tensors": None,
    "node._sequence_nr": None,
    "bag_node._raw_saved_indices.unpack_hook": None,
    "bag_node._saved_indices": None,
    "torch.autograd.Function._backward_cls": None,
    "torch.autograd.Variable._execution_engine.queue_callback": None,
    "torch.autograd._profiler_enabled": None,
    "torch.distributed.ProcessGroup._device_types": None,
    "torch.distributed.ProcessGroup._get_backend": None,
    "torch.distributed.ProcessGroup._get_sequence_number_for_group": None,
    "torch.distributed.ProcessGroupGloo._Options._devices": None,
    "torch.distributed.ProcessGroupGloo._Options._threads": None,
    "torch.distributed.ProcessGroupGloo._Options._timeout": None,
    "torch.distributed.ProcessGroupGloo._allgather_base": None,
    "torch.distributed.ProcessGroupGloo._reduce_scatter_base": None,
    "torch.distributed.distributed_c10d._world.pg_map": None,
    "torch.distributed.distributed_c10d._get_process_group_store": "pg",
    "torch.distributed.distributed_c10d._resolve_process_group": None,
    "torch.nn.modules.batchnorm._BatchNorm._check_input_dim": "self input",
    "torch.nn.modules.batchnorm._NormBase": None,
    "torch.nn.modules.dropout._DropoutNd": None,
    "torch.nn.parallel.DistributedDataParallel._get_active_ddp_module": "",
    "torch.nn.parallel.DistributedDataParallel._active_ddp_module": None,
    "torch.utils._pytree.tree_leaves": None,
    "torch.utils._pytree.tree_map_only": None,
    "module._apply": "fn recurse",
    "module._buffers": None,
    "module._modules": None,
    "module._parameters": None,
    "module._save_to_state_dict": "destination prefix keep_vars",
    "module._load_from_state_dict": "state_dict prefix local_metadata strict missing_keys unexpected_keys error_msgs",
    "optimizer._optimizer_step_post_hooks": None,
    "loader._iterator": None,
    "torch.utils.data.dataloader._BaseDataLoaderIter": None,
}
PINNED_ON_RANKS = {"_module_parameters", "_ddp_params_and_buffers_to_ignore", "_in_backward_optimizers"}
PINNED_IN_SOURCE = {"_group_start", "_group_end"}  # of NCCL's backend, which a CPU build lacks


@functools.cache
def owners():
    job, module = trainer(DDPStrategy()), nn.Linear(1, 1)
    workers = iter(torch.utils.data.DataLoader([], num_workers=1, multiprocessing_context="fork"))
    next(workers, None)  # which ends its worker
    return SimpleNamespace(
        trainer=job,
        epochs=job.fit_loop.epoch_loop,
        strategy=job.strategy,
        script_launcher=job.strategy.launcher,
        process_launcher=launchers._MultiProcessingLauncher(job.strategy),
        logged=result._ResultMetric(result._Metadata("hook", "name"), is_tensor=True),
        fetcher=loops.fetchers._PrefetchDataFetcher(),
        combined=CombinedLoader([]),
        cycle=iter(CombinedLoader([], "max_size_cycle"))._iterator,
        stream_iterator=iter(torch.utils.data.DataLoader(Stream([]))),
        workers_iterator=workers,
        workers_process=workers._workers[0],
        lightning_module=L.LightningModule(),
        metric=torchmetrics.SumMetric(),
        module=module,
        node=module(torch.ones(1)).grad_fn,
        bag_node=nn.EmbeddingBag(1, 1)(torch.tensor([[0]])).grad_fn,
        replicator=torch.amp.grad_scaler._MultiDeviceReplicator(torch.ones(1)),
        fabric_optimizer=fabric_optimizer,
        optimizer=torch.optim.SGD(module.parameters()),
        loader=torch.utils.data.DataLoader([]),
        L=L,
        call=call,
        data=data,
        fabric_data=fabric_data,
        fabric_distributed=fabric_distributed,
        connectors=connectors,
        launchers=launchers,
        loops=loops,
        overrides=overrides,
        result=result,
        torch=torch,
    )


@pytest.mark.parametrize("path", PINS)
def test_the_name_exists_with_the_parameters_that_we_pass(path):
    found = attrgetter(path)(owners())
    if PINS[path] is not None:
        assert list(inspect.signature(found).parameters) == PINS[path].split()


def use_torchs_wrapper():
    model, seen = nn.Linear(1, 1), []
    setattr(model, _torch.IGNORED_BY_DDP, ["bias"])
    model.register_forward_hook(lambda *_: seen.extend(map(_torch.is_in_torchs_ddp, (model.weight, model.bias))))
    nn.parallel.DistributedDataParallel(model)(torch.ones(1))
    before = _torch.count_collectives(dist.group.WORLD)
    dist.all_reduce(torch.ones(1))
    return seen, _torch.count_collectives(dist.group.WORLD) - before, _torch.timeout_of(dist.group.WORLD)


def test_the_names_that_need_a_process_group(ranks):
    assert ranks(2).run(use_torchs_wrapper) == [([True, False], 1, TIMEOUT_SECONDS)] * 2


def test_torch_aborts_its_groups_with_the_names_that_we_use():
    source = inspect.getsource(dist.distributed_c10d._abort_process_group)
    assert all(f"backend.{name}()" in source for name in PINNED_IN_SOURCE)


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


@functools.cache
def sources():
    return {str(path.relative_to(SOURCE)): ast.parse(path.read_text()) for path in sorted(SOURCE.rglob("*.py"))}


def package_of(file):
    return file.partition("/")[0]


def members_used(tree, with_strings):
    """The private attributes that a file touches, the private methods that it defines, and its private imports."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            names.add(node.attr)
        elif isinstance(node, ast.ClassDef):
            names.update(part.name for part in node.body if isinstance(part, ast.FunctionDef))
        elif isinstance(node, ast.ImportFrom):
            names.update(node.module.split("."), (alias.name for alias in node.names))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and with_strings:
            names.update({node.value} - KEY_SUFFIXES)
    return set(filter(is_private, names)) - DOCUMENTED - {"_lightning", "_torch", "_torchmetrics"}


def members_defined(tree):
    names = set()
    for owner in (node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)):
        for node in ast.walk(owner):
            if isinstance(node, ast.FunctionDef):
                names.add(node.name)
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                names.add(node.attr if ast.unparse(node.value) == "self" else None)
            elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
                names.add(node.target.id)
    return names


def pinned_names():
    return {name for path in PINS for name in path.split(".")} | PINNED_ON_RANKS | PINNED_IN_SOURCE


def test_every_private_name_in_the_files_for_them_is_pinned():
    homes = {file: tree for file, tree in sources().items() if file.startswith(HOMES)}
    unpinned = {file: members_used(tree, with_strings=True) - pinned_names() for file, tree in homes.items()}
    assert len(homes) > len(HOMES) and not any(unpinned.values()), unpinned


def test_all_other_files_use_only_their_own_packages_private_members():
    others = {file: tree for file, tree in sources().items() if not file.startswith(HOMES)}
    defined = defaultdict(set)
    for file, tree in others.items():
        defined[package_of(file)] |= members_defined(tree)
    foreign = {file: members_used(tree, False) - defined[package_of(file)] for file, tree in others.items()}
    assert not {file: names for file, names in foreign.items() if names}


def test_every_private_method_that_we_override_is_pinned():
    overridden = set()
    for file in sources().keys() - {"__main__.py"}:
        module = importlib.import_module("lightning_ddpx." + file.removesuffix(".py").replace("/", "."))
        for _, kind in inspect.getmembers(module, inspect.isclass):
            if kind.__module__ == module.__name__:
                bases = [base for base in kind.__mro__ if not base.__module__.startswith("lightning_ddpx")]
                methods = [name for name, value in vars(kind).items() if inspect.isfunction(value) and is_private(name)]
                overridden |= {name for name in methods if any(hasattr(base, name) for base in bases)}
    assert "_apply" in overridden and not overridden - pinned_names() - DOCUMENTED


def test_no_handler_or_default_hides_a_rename():
    for file, tree in sources().items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ExceptHandler):
                assert "AttributeError" not in ast.unparse(node.type), file
            elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "contextlib.suppress"):
                words = [one.value for one in node.args if isinstance(one, ast.Constant) and isinstance(one.value, str)]
                assert not set(filter(is_private, words)) - DOCUMENTED, file
                assert "AttributeError" not in ast.unparse(node), file


def test_only_the_team_assigns_to_its_fields():
    for file, tree in sources().items():
        stores = [
            node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        ]
        through_a_team = [ast.unparse(node) for node in stores if re.search(r"team\b", ast.unparse(node.value))]
        assert file == "comm/team.py" or not through_a_team, file
