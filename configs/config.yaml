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

task: pretrain  # embed, probe, finetune or predict
seed: 0
output_dir: null  # null: a new folder under outputs/
ckpt_path: null  # the checkpoint that pre-training resumes, or that another task uses
init_from: null  # a checkpoint whose weights a new pre-training run begins with, on any cohort
resume: null  # auto: go on from output_dir's last checkpoint, if there is one
checkpoint_every_n_steps: 500  # and after epochs, as long as that takes under a tenth of the time
profile: false  # report where a training step's time goes

probe:
  held_out: false  # score it too, once every choice is made
  fractions: [0.1, 0.3, 1.0]  # of the train labels
  draws: 5  # subsets that a fraction below 1 is averaged over
  # scikit-learn's C
  inverse_penalties: [1.0e-5, 3.0e-5, 1.0e-4, 3.0e-4, 1.0e-3, 3.0e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0]
  resamples: 1000  # of subjects, for the intervals
  summary_codes: 500  # the most frequent ones make up the summaries baseline

finetune:
  held_out: false  # score it too, once every choice is made
  baselines: true  # fit them beside it, by the settings of `probe`
  fraction: 1.0  # of the train labels
  encoder_lr: 3.0e-4
  head_lr: 1.0e-3
  weight_decay: 0.05
  dropout: 0.5  # of the embedding
  drop_code: 0.1  # the probability that a window loses all its events of a code
  average_epochs: 3  # the span of the weights' moving average; 0 keeps none
  patience: 10  # stop once tuning has been scored this many times without a new lowest loss

predict:
  split: held_out  # train, tuning, or all subjects

hydra:
  # Hydra must create nothing before output_dir has been checked.
  run:
    dir: .
  sweep:
    dir: ${lightning_ddpx.scratch:}
  output_subdir: null
  job:
    name: lightning-ddpx
  help:
    template: |
      Contrastive pre-training on MEDS data, and models of labels beside their baselines.

      Tasks:
        task=pretrain  train an encoder without labels (the default; without data.root, on a synthetic cohort)
        task=embed     write embeddings.parquet, with one row for each label row or subject
        task=probe     score the embeddings with a linear probe, beside baselines
        task=finetune  train the encoder on labels, from ckpt_path or from scratch
        task=predict   write predictions.parquet with a probe or a fine-tuned model

        lightning-ddpx data.root=DIR output_dir=run
        lightning-ddpx task=embed data.root=DIR data.labels=DIR ckpt_path=run/checkpoints/last.ckpt output_dir=run
        lightning-ddpx task=probe data.root=DIR data.labels=DIR ckpt_path=run/checkpoints/last.ckpt output_dir=run
        lightning-ddpx task=finetune data.root=DIR data.labels=DIR ckpt_path=run/checkpoints/last.ckpt output_dir=run
        lightning-ddpx task=predict data.root=DIR data.labels=DIR ckpt_path=run/checkpoints/best.ckpt output_dir=run

      Common overrides:
        trainer.devices=4         the number of ranks
        trainer.max_epochs=50     the length of pre-training
        data.batch_size=256       of all ranks together
        ckpt_path=FILE            resume pre-training
        init_from=FILE            pre-train on from a checkpoint, on another cohort
        resume=auto               go on from output_dir's checkpoint, if there is one
        logger=tensorboard        in place of CSV
        probe.held_out=true       score held_out too
        data.lookback_hours=48    after pre-training, see only a label's last two days
        --multirun seed=0,1,2     a job for each value, in a folder of its own
        --config-dir DIR          add choices, encoders and modules of your own
        --cfg job                 print every setting, and do not run

      Groups (group=choice):

      $APP_CONFIG_GROUPS
      --hydra-help lists Hydra's own flags.
