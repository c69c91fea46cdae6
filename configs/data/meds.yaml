defaults:
  - views: random_cut
  - _self_

_target_: lightning_ddpx.meds.MEDSDataModule
root: null  # null: a synthetic cohort
labels: null  # one task's label files, parquet or CSV
cache_dir: null  # null: ~/.cache/lightning-ddpx
batch_size: 128  # of all ranks together
max_events: 4096  # a longer view is thinned at random
keep: null  # after pre-training, latest: thin a window to its latest events. null: as the checkpoint does, or random
lookback_hours: null  # after pre-training, leave out older events. null: as the checkpoint does, or none
num_workers: 0
seed: ${seed}
