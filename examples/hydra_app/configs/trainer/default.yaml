_target_: lightning.pytorch.trainer.Trainer
strategy: ${strategy}
default_root_dir: ${hydra:runtime.output_dir}
accelerator: cpu
devices: 2
max_epochs: 5
logger: false
