# @package _global_
# For a module of your own that makes its own loss.
loss: null
