_target_: lightning_ddpx.InfoNCELoss
temperature: 0.05
learn_temperature: false
margin: null
