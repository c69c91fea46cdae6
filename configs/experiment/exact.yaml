# @package _global_
# The same weights on any number of ranks, up to float64 rounding.
model:
  dropout: 0.0
trainer:
  precision: 64-true
