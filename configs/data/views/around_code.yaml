_target_: lightning_ddpx.meds.AroundCode
code: ???  # a regular expression for the start of the index codes
before_hours: 48  # null: from the record's start
after_hours: 48
max_pairs: 8  # of one subject in an epoch
drop_code: 0.2
