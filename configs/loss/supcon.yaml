# For a module whose `groups` are labels.
_target_: lightning_ddpx.SupConLoss
temperature: 0.1
learn_temperature: false
