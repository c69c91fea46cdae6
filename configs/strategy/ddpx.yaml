_target_: lightning_ddpx.DDPXStrategy
backend: auto  # shm, gloo or nccl
bucket_size_mb: 25
broadcast_buffers: true
grad_sync: auto  # overlapped, synchronous or no_sync
shard_optimizer: false
timeout: 1800  # seconds
grace_period: 25  # seconds that the ranks get to stop after SIGTERM
check_replicas_every_n_steps: 0  # 0 is only at the end of a fit, and null never
uneven: auto  # exact or pad
start_method: popen  # spawn or fork
