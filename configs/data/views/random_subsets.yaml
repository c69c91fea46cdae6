_target_: lightning_ddpx.meds.RandomSubsets
share: 0.5  # of the events in each view
drop_code: 0.2
