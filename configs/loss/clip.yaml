_target_: lightning_ddpx.ClipLoss
temperature: 0.2
learn_temperature: false
