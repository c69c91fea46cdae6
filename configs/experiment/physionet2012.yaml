# @package _global_
# The recipe behind the scores in docs/meds_results.md.
defaults:
  - icu_stays
  - _self_

model:
  projection_width: 128
  encoder:
    width: 512
  optimizer:
    lr: 1.0e-3
    weight_decay: 0.5

trainer:
  max_epochs: 80  # longer runs probe no better
  check_val_every_n_epoch: 8  # the tuning split is as large as train
