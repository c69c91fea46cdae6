_target_: lightning_ddpx.meds.RandomCut
between: [0.25, 0.75]
unit: record  # a share of the subject's distinct times; or hours since the first
drop_code: 0.2
