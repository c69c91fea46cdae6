_target_: lightning_ddpx.SigLipLoss
temperature: 0.1
bias: -10.0
learn_temperature: true
