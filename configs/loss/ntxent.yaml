_target_: lightning_ddpx.NTXentLoss
temperature: 0.2
learn_temperature: false
