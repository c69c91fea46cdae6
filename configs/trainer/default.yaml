# Every argument of the Trainer is here, so that none needs a `+`.
_target_: lightning.pytorch.Trainer
strategy: ${strategy}
logger: ${logger}
default_root_dir: ${output_dir}

accelerator: auto  # CUDA if there is any, else the CPU
devices: auto  # the ranks that torchrun or srun starts on a node; else every GPU, or two CPU ranks
max_epochs: null  # null: 20, unless max_steps is set
num_sanity_val_steps: 0  # the run begins with a whole validation anyway
log_every_n_steps: 10
enable_model_summary: false

# From here on, Lightning's defaults.
num_nodes: 1  # auto: as many as torchrun or SLURM has
precision: null
min_epochs: null
max_steps: -1
min_steps: null
max_time: null
limit_train_batches: null
limit_val_batches: null
limit_test_batches: null
limit_predict_batches: null
overfit_batches: 0.0
val_check_interval: null
check_val_every_n_epoch: 1
accumulate_grad_batches: 1
gradient_clip_val: null
gradient_clip_algorithm: null
callbacks: null
plugins: null
profiler: null
enable_checkpointing: null
enable_progress_bar: null
enable_autolog_hparams: true
fast_dev_run: false
barebones: false
deterministic: null
benchmark: null
detect_anomaly: false
inference_mode: true
use_distributed_sampler: true
sync_batchnorm: false
reload_dataloaders_every_n_epochs: 0
model_registry: null
