# Needs `pip install tensorboard`.
_target_: lightning.pytorch.loggers.TensorBoardLogger
save_dir: ${output_dir}
name: logs
default_hp_metric: false
