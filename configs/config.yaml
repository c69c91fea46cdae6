defaults:
  - _self_
  - data: meds
  - model: pooled
  - loss: clip
  - strategy: ddpx
  - trainer: default
  - logger: csv
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: default

task: pretrain
seed: 0
output_dir: null  # null: a new folder under outputs/
ckpt_path: null  # a checkpoint to resume

hydra:
  # Hydra must create nothing before output_dir has been checked.
  run:
    dir: .
  output_subdir: null
  job:
    name: lightning-ddpx
  help:
    header: |
      Contrastive pre-training on MEDS data. With no arguments it trains on a synthetic cohort.

        lightning-ddpx data.root=DIR trainer.devices=2 trainer.max_epochs=50 output_dir=runs/first
        lightning-ddpx data.root=DIR trainer.max_epochs=80 ckpt_path=runs/first/checkpoints/last.ckpt
        lightning-ddpx --multirun data.root=DIR seed=0,1,2
