"""All that we count on in Lightning beyond its documented interface. tests/test_private_names.py keeps it complete."""

from lightning_ddpx.trainer.private.pinning import Called, Code, Hook, Imported, Name, names
from lightning_ddpx.trainer.private.versions import (
    IS_RESUMING,
    LOADER_IN_KEYS,
    RESTART_STAGES,
    SIGTERM_BROADCAST,
    STOPPING_REASON,
    TIMED_VALIDATION,
    WEIGHT_AVERAGING,
    WEIGHTS_ONLY,
)

trainer = "pytorch.Trainer"
connectors = "pytorch.trainer.connectors"
checkpoints = f"{connectors}.checkpoint_connector._CheckpointConnector"
data = f"{connectors}.data_connector"
signals = f"{connectors}.signal_connector._SignalConnector"
logs = f"{connectors}.logger_connector.logger_connector._LoggerConnector"
results = f"{connectors}.logger_connector.result"
book = f"{results}._ResultCollection"
fit = "pytorch.loops.fit_loop._FitLoop"
epochs = "pytorch.loops.training_epoch_loop._TrainingEpochLoop"
automatic = "pytorch.loops.optimization.automatic._AutomaticOptimization"
manual = "pytorch.loops.optimization.manual._ManualOptimization"
evaluation = "pytorch.loops.evaluation_loop._EvaluationLoop"
prediction = "pytorch.loops.prediction_loop._PredictionLoop"
fetcher = "pytorch.loops.fetchers._PrefetchDataFetcher"
combined = "pytorch.utilities.CombinedLoader"
strategy = "pytorch.strategies.DDPStrategy"
scripts = "pytorch.strategies.launchers._SubprocessScriptLauncher"
processes = "pytorch.strategies.launchers._MultiProcessingLauncher"
precision = "pytorch.plugins.Precision"
fabric = "fabric.Fabric"
ddp = "fabric.strategies.DDPStrategy"
fabrics_scripts = "fabric.strategies.launchers._SubprocessScriptLauncher"
fabrics_processes = "fabric.strategies.launchers._MultiProcessingLauncher"
step = "batch batch_idx dataloader_idx dataloader_iter"
anything = "*args **kwargs"
on_strategy = "strategy.{}("
on_fabrics = "_strategy.{}("
by_name = "call._call_strategy_hook(trainer, '{}'"

# What our modules import from `lightning`, whichever package they serve.
IMPORTED = (
    Imported("fabric.strategies.DDPStrategy"),
    *names("pytorch", "Callback LightningDataModule LightningModule Trainer seed_everything", Imported),
    *names("pytorch.callbacks", "Checkpoint ProgressBar", Imported),
    *names("pytorch.plugins", "LayerSync Precision", Imported),
    *names("pytorch.plugins.environments", "SLURMEnvironment TorchElasticEnvironment", Imported),
    *names("pytorch.strategies", "DDPStrategy Strategy", Imported),
    *names("pytorch.trainer.states", "RunningStage TrainerFn TrainerStatus", Imported),
    *names("pytorch.utilities", "rank_zero_info rank_zero_warn", Imported),
    Imported("pytorch.utilities.model_helpers._restricted_classmethod"),
    Imported("pytorch.utilities.types.OptimizerLRScheduler"),
    *names("pytorch.utilities.exceptions", "MisconfigurationException SIGTERMException", Imported),
)

# What our modules and callbacks need under any strategy.
MODULE = (
    *names("pytorch", "Callback LightningDataModule LightningModule._trainer"),
    Code(trainer, "self._logger_connector = _LoggerConnector("),
    Name(f"{logs}._progress_bar_metrics"),
    Name(f"{fit}.total_batch_idx"),
    Hook("pytorch.LightningModule.load_from_checkpoint", None, call="def {}(cls, checkpoint_path"),
    Called("fabric.utilities.cloud_io._load", "path_or_url map_location weights_only"),
    Code("pytorch.LightningModule", "results = trainer._results", before=LOADER_IN_KEYS),
)
PROFILER = (
    Hook(f"{epochs}.on_run_start", "data_fetcher"),
    Hook(f"{fetcher}._start_profiler", None),
    Hook(f"{fetcher}._stop_profiler", None),
)

# What we use of the other package too, if it is loaded and has it.
SAMPLER_WRAPPER = (Name("fabric.utilities.distributed.DistributedSamplerWrapper"),)
MIXUPS = (
    *names("pytorch", "Callback LightningDataModule LightningModule"),
    Called("pytorch.utilities.compile._check_mixed_imports", "instance"),
    Called("pytorch.utilities.model_helpers._check_mixed_imports", "instance"),
)

_CLASSES = (
    *names("pytorch.callbacks", "Checkpoint LambdaCallback ProgressBar StochasticWeightAveraging"),
    Name("pytorch.callbacks.WeightAveraging", since=WEIGHT_AVERAGING),
    Name("pytorch.plugins.TorchSyncBatchNorm"),
    Name("pytorch.utilities.exceptions.SIGTERMException"),
    Called("pytorch.utilities.model_helpers.is_overridden", "method_name instance"),
    *names("fabric.plugins", "TorchCheckpointIO environments.SLURMEnvironment.requeue_signal"),
)

_STRATEGY = (
    *names(strategy, "_launcher _layer_sync _start_method _timeout"),
    Called(f"{strategy}._get_process_group_backend"),
    Called(f"{strategy}.post_training_step"),
    Hook(f"{strategy}._configure_launcher", "", f"{connectors}.accelerator_connector", on_strategy),
    Hook(f"{strategy}.set_world_ranks", "", f"{connectors}.accelerator_connector", on_strategy),
    Hook(f"{strategy}.setup_environment", "", trainer, on_strategy),
    Hook(f"{strategy}.setup_distributed"),
    Hook(f"{strategy}.setup", "trainer", trainer, on_strategy),
    Hook(f"{strategy}.setup_optimizers", "trainer"),
    Hook(f"{strategy}.configure_ddp"),
    Hook(f"{strategy}.on_exception", "exception", "pytorch.trainer.call", on_strategy),
    Hook(f"{strategy}.teardown", "", trainer, on_strategy),
    Hook(f"{strategy}.process_dataloader", "dataloader", data, on_strategy),
    Hook(f"{strategy}.on_train_start", "", fit, by_name),
    Hook(f"{strategy}.on_train_batch_start", "batch batch_idx", epochs, by_name),
    Hook(f"{strategy}.training_step", anything, manual, by_name),
    Hook(f"{strategy}.block_backward_sync", "", "pytorch.loops.utilities", on_strategy),
    Hook(f"{strategy}.pre_backward", "closure_loss"),
    Hook(f"{strategy}.post_backward", "closure_loss"),
    Hook(f"{strategy}.optimizer_step", "optimizer closure model **kwargs", "pytorch.core.optimizer", "_strategy.{}("),
    Hook(f"{strategy}.on_train_end", "", fit, by_name),
    *(Hook(f"{strategy}.{name}", "", evaluation, "'{}'") for name in ("on_validation_start", "on_test_start")),
    *(Hook(f"{strategy}.{name}", anything, evaluation, "'{}'") for name in ("validation_step", "test_step")),
    Code(evaluation, "call._call_strategy_hook(trainer, hook_name"),
    Hook(f"{strategy}.lightning_module_state_dict", "", checkpoints, on_strategy),
    Hook(f"{strategy}.optimizer_state", "optimizer", checkpoints, on_strategy),
    Hook(f"{strategy}.save_checkpoint", "checkpoint filepath storage_options", trainer, on_strategy),
    Hook(f"{strategy}.load_checkpoint", "checkpoint_path", checkpoints, on_strategy, before=WEIGHTS_ONLY),
    Hook(f"{strategy}.load_checkpoint", "checkpoint_path weights_only", checkpoints, on_strategy, since=WEIGHTS_ONLY),
    Hook(f"{strategy}.load_optimizer_state_dict", "checkpoint", checkpoints, on_strategy),
    Hook(f"{strategy}.barrier", anything, trainer, "strategy.{}('Trainer.save_checkpoint')"),
    Hook(f"{strategy}.broadcast", "obj src", trainer, on_strategy),
    Hook(f"{strategy}.reduce", "tensor group reduce_op", "pytorch.LightningModule", "strategy.{}"),
    Hook(f"{strategy}.all_gather", "tensor group sync_grads", "pytorch.LightningModule", "strategy.{}"),
    Hook(f"{strategy}.reduce_boolean_decision", "decision all", "pytorch.callbacks.EarlyStopping", on_strategy),
    Hook(f"{precision}._after_closure", "model optimizer"),
    Hook(f"{precision}.clip_grad_by_norm", "optimizer clip_val"),
    Hook(f"{precision}.clip_grad_by_value", "optimizer clip_val"),
    Called("fabric.utilities.optimizer._optimizer_to_device", "optimizer device"),
)

_CONNECTING = (
    Called("fabric.utilities.distributed._set_num_threads_if_needed", "num_processes"),
    Called(
        "fabric.utilities.distributed._init_dist_connection",
        "cluster_environment torch_distributed_backend global_rank world_size **kwargs",
    ),
)

_LAUNCHING = (
    Called(scripts, "cluster_environment num_processes num_nodes"),
    Name(f"{scripts}.procs"),
    Hook(f"{scripts}.launch", "function *args trainer= **kwargs", "pytorch.trainer.call", "launcher.{}("),
    Called(f"{scripts}._call_children_scripts"),
    Called(processes, "strategy start_method"),
    *names(processes, "_strategy _start_method procs"),
    Hook(f"{processes}.launch", "function *args trainer= **kwargs", "pytorch.trainer.call", "launcher.{}("),
    Hook(f"{processes}.kill", "signum", signals, "launcher.{}("),
    Hook(
        f"{processes}._wrapping_function",
        "process_idx trainer function args kwargs return_queue global_states",
        call="self.{},",
    ),
    Hook(f"{processes}._collect_rank_zero_results", "trainer results"),
    Hook(f"{processes}._recover_results_in_main_process", "worker_output trainer"),
    Called(f"{trainer}._teardown"),
    Called("pytorch.trainer.call._interrupt", "trainer exception"),
    Called("fabric.utilities.seed.reset_seed"),
    *_CONNECTING,
)

_SIGNALS = (
    Code(trainer, "self._signal_connector = _SignalConnector("),
    *names(signals, "received_sigterm _original_handlers"),
    Hook(f"{signals}.register_signal_handlers", "", trainer, "_signal_connector.{}("),
    Hook(f"{signals}._sigterm_notifier_fn", "signum _", call="self.{}]"),
    Hook(f"{signals}._slurm_sigusr_handler_fn", "signum _", call="self.{})"),
    Hook(f"{epochs}._broadcast_sigterm_tensor", since=SIGTERM_BROADCAST),
)

_LOADERS = (
    Code(trainer, "self._accelerator_connector = _AcceleratorConnector("),
    Name(f"{connectors}.accelerator_connector._AcceleratorConnector.use_distributed_sampler"),
    Code(trainer, "self._data_connector = _DataConnector("),
    Hook(f"{data}._DataConnector._prepare_dataloader", "dataloader shuffle mode", data, "_data_connector.{}("),
    Called("pytorch.utilities.data._get_dataloader_init_args_and_kwargs", "dataloader sampler"),
    Called("pytorch.overrides.distributed._IndexBatchSamplerWrapper", "batch_sampler"),
    Name("pytorch.overrides.distributed._IndexBatchSamplerWrapper.seen_batch_indices"),
    Called("fabric.utilities.data._reinstantiate_wrapped_cls", "orig_object *args explicit_cls= **kwargs"),
    *SAMPLER_WRAPPER,
    *names(fetcher, "batches combined_loader done fetched iterator length"),
    *names(combined, "_flattened _iterator _mode"),
    Hook(f"{combined}.__iter__", "", fetcher, "iter(self.combined_loader)"),
    Hook(f"{combined}.__next__", "", fetcher, "next(self.iterator)"),
    Code(combined, "self._flattened, self._spec = _tree_flatten("),
    Name("pytorch.utilities.combined_loader._MaxSizeCycle._consumed"),
)

_TRAINING = (
    Name("pytorch.LightningModule._current_fx_name"),
    Code(trainer, "self.fit_loop = _FitLoop("),
    Code(trainer, "self.fit_loop.epoch_loop = _TrainingEpochLoop("),
    Code("pytorch.trainer.setup", "trainer._val_check_time_interval = ", since=TIMED_VALIDATION),
    *names(fit, "_can_stop_early _combined_loader _data_fetcher _should_reload_train_dl epoch_progress"),
    Hook(f"{fit}.run", "", trainer, "fit_loop.{}("),
    *(Hook(f"{fit}.{name}") for name in ("setup_data", "on_run_start", "on_advance_start", "on_advance_end")),
    Hook(f"{fit}.on_run_end"),
    *names(epochs, "_batches_that_stepped _results batch_progress global_step max_steps restarting"),
    Hook(f"{epochs}.run", "data_fetcher", fit, "epoch_loop.{}("),
    *(Hook(f"{epochs}.{name}", "data_fetcher") for name in ("advance", "on_advance_end", "_should_check_val_fx")),
    Hook(f"{epochs}.update_lr_schedulers", "interval update_plateau_schedulers"),
    Code(epochs, "self.update_lr_schedulers('step', update_plateau_schedulers=False)"),
    Code(epochs, "next(data_fetcher)"),
    Called(f"{epochs}._num_ready_batches_reached"),
    Called(f"{epochs}._should_accumulate"),
    Hook(f"{automatic}.run", "optimizer batch_idx kwargs", epochs, "automatic_optimization.{}("),
    Hook(f"{automatic}._training_step", "kwargs", call="self.{},"),
    Called(f"{automatic}.output_result_cls", "closure_loss extra"),
    Called(f"{automatic}.output_result_cls.from_training_step_output", "training_step_output normalize"),
    Hook(f"{manual}.run", "kwargs", epochs, "manual_optimization.{}("),
    Called("pytorch.trainer.call._call_strategy_hook", "trainer hook_name *args **kwargs"),
    *names("pytorch.loops.progress._BatchProgress", "current total is_last_batch reset_on_run"),
    *names("pytorch.loops.progress._ProcessedTracker", "ready started processed completed"),
    *(Called(f"pytorch.loops.progress._Progress.increment_{one}") for one in ("ready", "started", "processed")),
    Called("pytorch.loops.progress._Progress.increment_completed"),
)

_EVALUATION = (
    *names(evaluation, "_combined_loader _data_fetcher _has_run _is_sequential _results _seen_batches_per_dataloader"),
    *names(evaluation, "batch_progress num_dataloaders"),
    Hook(f"{evaluation}.run", anything, epochs, "val_loop.{}()"),
    Hook(f"{evaluation}.on_run_start"),
    Hook(f"{evaluation}._evaluation_step", step),
    Hook(f"{evaluation}._on_evaluation_end", anything),
    *names(prediction, "_combined_loader _data_fetcher"),
    Hook(f"{prediction}.run", anything, trainer, "predict_loop.{}()"),
    Hook(f"{prediction}.on_run_start"),
    Hook(f"{prediction}._predict_step", step),
    *(Code(loop, "data_fetcher = self._data_fetcher") for loop in (evaluation, prediction)),
)

_LOGGING = (
    Name(f"{trainer}._results"),
    Name(f"{logs}._callback_metrics"),
    Hook(f"{logs}.on_batch_start", "batch dataloader_idx", epochs, "_logger_connector.{}("),
    Hook(f"{logs}.on_batch_end", "", epochs, "_logger_connector.{}("),
    Hook(f"{logs}.epoch_end_reached", "", fit, "_logger_connector.{}("),
    Hook(f"{logs}.on_epoch_end", "", fit, "_logger_connector.{}("),
    *(Code(evaluation, f"_logger_connector.{name}(") for name in ("on_batch_start", "on_batch_end")),
    *(Code(evaluation, f"_logger_connector.{name}(") for name in ("epoch_end_reached", "on_epoch_end")),
    Called(f"{logs}.update_eval_step_metrics", "step"),
    Called(f"{logs}.reset_results"),
    *names(book, "batch batch_size dataloader_idx"),
    Hook(
        f"{book}.log",
        "fx name value prog_bar logger on_step on_epoch reduce_fx enable_graph sync_dist sync_dist_fn sync_dist_group "
        "add_dataloader_idx batch_size metric_attribute rank_zero_only",
        "pytorch.LightningModule",
        "results.{}(",
    ),
    Hook(f"{book}.update_metrics", "key value batch_size"),
    Hook(f"{book}.metrics", "on_step", logs, "_results.{}("),
    Called(f"{book}.valid_items"),
    Called(f"{book}._get_cache", "result_metric on_step"),
    *names(f"{results}._ResultMetric", "_forward_cache cumulated_batch_size has_reset is_tensor meta"),
    *names(f"{results}._Metadata", "fx name reduce_fx is_mean_reduction prog_bar logger on_step on_epoch"),
    Called("pytorch.utilities.data.extract_batch_size", "batch"),
)

_RESUMING = (
    Code(trainer, "self._checkpoint_connector = _CheckpointConnector("),
    Hook(f"{trainer}.save_checkpoint", None, "pytorch.callbacks.ModelCheckpoint", "trainer.{}("),
    *names(checkpoints, "_ckpt_path _loaded_checkpoint"),
    Hook(f"{checkpoints}.restore_model"),
    Hook(f"{checkpoints}.restore_callbacks"),
    Hook(f"{checkpoints}.restore_training_state", "", trainer, "_checkpoint_connector.{}("),
    Called(f"{checkpoints}.restore_optimizers_and_schedulers"),
    Name(f"{fit}._combined_loader_states_to_load"),
    Hook(f"{fit}._load_combined_loader_states"),
    Name(f"{fit}._restarting", before=RESTART_STAGES),
    Called(f"{fit}.on_iteration_done", since=RESTART_STAGES),
    Name(f"{fit}.is_resuming", since=IS_RESUMING),
    Name(f"{evaluation}._last_val_dl_reload_epoch"),
    Called(f"{evaluation}.setup_data"),
    Hook("pytorch.callbacks.EarlyStopping._evaluate_stopping_criteria", "current", before=STOPPING_REASON),
    Code("pytorch.callbacks.EarlyStopping", "'stopping_reason': ", since=STOPPING_REASON),
)

TRAINER = (
    *MODULE,
    *PROFILER,
    *_CLASSES,
    *_STRATEGY,
    *_LAUNCHING,
    *_SIGNALS,
    *_LOADERS,
    *_TRAINING,
    *_EVALUATION,
    *_LOGGING,
    *_RESUMING,
)

# For an object of Fabric's. Its paths must start with `fabric`, since `pytorch_lightning` need not be loaded.
FABRIC = (
    *names(ddp, "_backward_sync_control _launcher _start_method _timeout"),
    Called(f"{ddp}._get_process_group_backend"),
    Called(f"{ddp}._set_world_ranks"),
    Hook(f"{ddp}._setup_distributed"),
    Hook(f"{ddp}._configure_launcher", "", "fabric.connector", on_strategy),
    Hook(f"{ddp}.setup_environment", "", fabric, on_fabrics),
    Hook(f"{ddp}.setup_module", "module", fabric, on_fabrics),
    Hook(f"{ddp}.setup_optimizer", "optimizer", fabric, on_fabrics),
    Hook(f"{ddp}.process_dataloader", "dataloader", fabric, on_fabrics),
    Hook(f"{ddp}.optimizer_step", "optimizer **kwargs", "fabric.wrappers", on_fabrics),
    Hook(f"{ddp}.clip_gradients_norm", "module optimizer max_norm norm_type error_if_nonfinite", fabric, on_strategy),
    Hook(f"{ddp}.clip_gradients_value", "module optimizer clip_val", fabric, on_strategy),
    Hook(f"{ddp}.get_module_state_dict", "module"),
    Hook(f"{ddp}.load_module_state_dict", "module state_dict strict"),
    Hook(f"{ddp}.get_optimizer_state", "optimizer", "fabric.wrappers", on_fabrics),
    Hook(f"{ddp}.save_checkpoint", "path state storage_options filter", fabric, on_fabrics),
    Hook(f"{ddp}.barrier", anything, fabric, on_fabrics),
    Hook(f"{ddp}.broadcast", "obj src", fabric, on_fabrics),
    Hook(f"{ddp}.all_reduce", "tensor group reduce_op", fabric, "_strategy.{}"),
    Hook(f"{ddp}.all_gather", "tensor group sync_grads", fabric, "_strategy.{}"),
    Code(fabric, "_backward_sync_control.no_backward_sync(forward_module, enabled)"),
    Code("fabric.wrappers", "self.__dict__.update(dataloader.__dict__)"),
    Code("fabric.wrappers", "_set_sampler_epoch(self._dataloader, "),
    Code("fabric.utilities.distributed.DistributedSamplerWrapper", "super().__init__(_DatasetSamplerWrapper(sampler)"),
    Name("fabric.utilities.distributed._DatasetSamplerWrapper._sampler"),
    Name("fabric.plugins.TorchCheckpointIO"),
    Called("fabric.utilities.data._update_dataloader", "dataloader sampler"),
    Called(fabrics_scripts, "cluster_environment num_processes num_nodes"),
    Name(f"{fabrics_scripts}.procs"),
    Called(f"{fabrics_scripts}._call_children_scripts"),
    Hook(f"{fabrics_scripts}.launch", "function *args **kwargs", fabric, "launcher.{}("),
    Called(fabrics_processes, "strategy start_method"),
    Name(f"{fabrics_processes}._strategy"),
    Hook(f"{fabrics_processes}.launch", "function *args **kwargs", fabric, "launcher.{}("),
    *SAMPLER_WRAPPER,
    *_CONNECTING,
)

ALL = (*IMPORTED, *MIXUPS, *TRAINER, *FABRIC)
