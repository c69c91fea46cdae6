_target_: towers.TwoTowers
width: 16
loss: ${loss}
optimizer:
  _target_: torch.optim.Adam
  _partial_: true
  lr: 0.02
