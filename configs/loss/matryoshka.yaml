_target_: lightning_ddpx.MatryoshkaLoss
loss:
  _target_: lightning_ddpx.InfoNCELoss
  temperature: 0.05
  learn_temperature: false
  margin: null
widths: [64, 32, 16]  # the first should be the width of the views
weights: null
