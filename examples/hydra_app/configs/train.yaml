defaults:
  - _self_
  - model: two_towers
  - trainer: default
  # These two groups are lightning_ddpx's.
  - strategy: ddpx
  - loss: clip

seed: 0
batch_size: 32  # of each rank

hydra:
  searchpath:
    - pkg://lightning_ddpx.configs
