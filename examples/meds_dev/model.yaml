# Copy this folder to MEDS_DEV/models/lightning_ddpx. The commands run the lightning-ddpx that is on the PATH.
metadata:
  description: >-
    A pooled encoder of medical events, pre-trained to match two views of each subject's record, then fine-tuned on the
    task, with its weights chosen and its risks calibrated on the tuning split.
  links: []
  contacts:
    - name: The lightning_ddpx project
commands:
  unsupervised:
    train: >-
      lightning-ddpx resume=auto data.root="{dataset_dir}" output_dir="{output_dir}"
  supervised:
    train: >-
      lightning-ddpx task=finetune resume=auto finetune.baselines=false data.root="{dataset_dir}"
      data.labels="{labels_dir}" ckpt_path="{model_initialization_dir}/checkpoints/last.ckpt" output_dir="{output_dir}"
    predict: >-
      lightning-ddpx task=predict predict.split={split} data.root="{dataset_dir}" data.labels="{labels_dir}"
      ckpt_path="{model_initialization_dir}/checkpoints/best.ckpt" output_dir="{output_dir}"
