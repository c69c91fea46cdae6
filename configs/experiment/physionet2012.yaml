# @package _global_
# The recipe behind the scores in docs/meds_results.md.
defaults:
  - icu_stays
  - _self_

model:
  projection_width: 128
  encoder:
    width: 512
    snapshots: 8
  optimizer:
    lr: 1.0e-3
    weight_decay: 0.5

trainer:
  max_epochs: 80  # longer runs probe no better
  check_val_every_n_epoch: 8  # the tuning split is as large as train

finetune:
  encoder_lr: 1.0e-3
  head_lr: 3.0e-4
  weight_decay: 2.0
  dropout: 0.85
