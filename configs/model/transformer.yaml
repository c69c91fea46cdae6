# @package _global_
data:
  max_events: 128  # attention costs the square of this

model:
  _target_: lightning_ddpx.meds.MEDSContrastiveModule
  dropout: 0.1
  projection_width: 64
  micro_batch_size: null

  encoder:
    _target_: lightning_ddpx.meds.TripletTransformer
    width: 64
    layers: 2
    heads: 4
    sharded: false  # true: each rank holds only its rows of the code tables
    dropout: ${model.dropout}

  optimizer:
    _target_: torch.optim.AdamW
    _partial_: true
    lr: 1.0e-3
    weight_decay: 0.05

  scheduler:
    _target_: lightning_ddpx.meds.warmup_cosine
    _partial_: true
    warmup_fraction: 0.05
    total_steps: null
