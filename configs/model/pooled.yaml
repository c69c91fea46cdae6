_target_: lightning_ddpx.meds.MEDSContrastiveModule
dropout: 0.0
projection_width: 64
micro_batch_size: null  # subjects encoded at a time; the loss still sees the whole batch

encoder:
  _target_: lightning_ddpx.meds.PooledEncoder
  width: 256
  dropout: ${model.dropout}
  decay_hours: null  # null: relative to the record
  snapshots: null  # follow each code's last value through this many moments, decay_hours apart
  sharded: false  # true: each rank holds only its rows of the code table

optimizer:
  _target_: torch.optim.AdamW
  _partial_: true
  lr: 2.0e-3
  weight_decay: 0.05

scheduler:
  _target_: lightning_ddpx.meds.warmup_cosine
  _partial_: true
  warmup_fraction: 0.05
  total_steps: null  # null: the run's length
