_target_: own_parts.TwoBags
width: 8
optimizer:
  _target_: torch.optim.Adam
  _partial_: true
  lr: 0.05
