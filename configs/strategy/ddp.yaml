# Lightning's own, for comparison.
_target_: lightning.pytorch.strategies.DDPStrategy
process_group_backend: null
start_method: popen
