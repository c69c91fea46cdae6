defaults:
  - views: random_cut
  - _self_

_target_: lightning_ddpx.meds.MEDSDataModule
root: null  # null: a synthetic cohort
labels: null  # one task's label files, for embed and probe
cache_dir: null  # null: ~/.cache/lightning-ddpx
batch_size: 128  # of all ranks together
max_events: 4096  # a longer view is thinned at random
num_workers: 0
seed: ${seed}
