# @package _global_
# For records of about two days, such as the PhysioNet 2012 ICU stays.
data:
  batch_size: 256
  views:
    between: [12, 36]
    unit: hours
model:
  encoder:
    decay_hours: 6
