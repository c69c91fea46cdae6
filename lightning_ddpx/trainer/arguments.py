"""The strategy's arguments. LightningCLI sees only those that have a name and a type, so all of torch's are listed."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, Literal

import torch

from lightning_ddpx.comm.team import DEFAULT_GRACE_SECONDS
from lightning_ddpx.run import options
from lightning_ddpx.sync.arguments import DEFAULT_BUCKET_SIZE_MB
from lightning_ddpx.trainer.packages import describe_strategy, package_of
from lightning_ddpx.trainer.private.checking import check_lightning
from lightning_ddpx.trainer.private.launchers import Launching
from lightning_ddpx.trainer.private.mixups import explain_mixups


class StrategyArguments(options.Options, Launching):
    def __init__(
        self,
        backend: str = "auto",
        bucket_size_mb: float = DEFAULT_BUCKET_SIZE_MB,
        broadcast_buffers: bool | None = True,
        grad_sync: str = "auto",
        shard_optimizer: bool = False,
        timeout: float | timedelta | None = 1800,
        *,
        check_replicas_every_n_steps: int | None = 0,
        uneven: Literal["auto", "exact", "pad"] = "auto",
        grace_period: float | timedelta = DEFAULT_GRACE_SECONDS,
        # Those of Lightning's DDPStrategy, and of torch's wrapper
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
        process_group_backend: str | None = None,
        bucket_cap_mb: float | None = None,
        ddp_comm_hook: Callable | None = None,
        ddp_comm_state: object | None = None,
        ddp_comm_wrapper: Callable | None = None,
        model_averaging_period: int | None = None,
        accelerator: Any = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: Any = None,
        checkpoint_io: Any = None,
        precision_plugin: Any = None,
        bucket_cap_mb_list: list[float] | None = None,
        forward_sync_buffers: bool | None = None,
        init_sync: bool = True,
        find_unused_parameters: bool = False,
        static_graph: bool = False,
        gradient_as_bucket_view: bool = False,
        check_reduction: bool = False,
        skip_all_reduce_unused_params: bool = False,
        batched_grad_copy: bool = False,
        dim: int = 0,
        output_device: int | str | torch.device | None = None,
        device_ids: Any = None,
        process_group: Any = None,
        device_mesh: Any = None,
        mixed_precision: Any = None,
        delay_all_reduce_named_params: Any = None,
        param_to_hook_all_reduce: Any = None,
        **needless: bool,
    ) -> None:
        check_lightning(self)
        explain_mixups()
        torchs = needless | {
            "bucket_cap_mb": bucket_cap_mb,
            "bucket_cap_mb_list": bucket_cap_mb_list,
            "forward_sync_buffers": forward_sync_buffers,
            "init_sync": init_sync,
            "find_unused_parameters": find_unused_parameters,
            "static_graph": static_graph,
            "gradient_as_bucket_view": gradient_as_bucket_view,
            "check_reduction": check_reduction,
            "skip_all_reduce_unused_params": skip_all_reduce_unused_params,
            "batched_grad_copy": batched_grad_copy,
            "dim": dim,
            "output_device": output_device,
            "device_ids": device_ids,
            "process_group": process_group,
            "device_mesh": device_mesh,
            "mixed_precision": mixed_precision,
            "delay_all_reduce_named_params": delay_all_reduce_named_params,
            "param_to_hook_all_reduce": param_to_hook_all_reduce,
        }
        options.check_start_method(start_method)
        options.check_comm_hook(ddp_comm_hook, ddp_comm_state, ddp_comm_wrapper, model_averaging_period, grad_sync)
        self.choose_sync(bucket_size_mb, broadcast_buffers, grad_sync, shard_optimizer, torchs)
        self.choose_run(backend, process_group_backend, timeout, check_replicas_every_n_steps, uneven)
        self.grace_period = options.check_duration("grace_period", grace_period)
        self._comm_hook = ddp_comm_hook, ddp_comm_state, ddp_comm_wrapper
        super().__init__(
            accelerator=accelerator,
            parallel_devices=parallel_devices,
            cluster_environment=cluster_environment,
            checkpoint_io=checkpoint_io,
            precision_plugin=precision_plugin,
            process_group_backend=options.torch_backend(self.backend),
            timeout=options.torch_timeout(self.timeout),
            start_method=start_method,
        )

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        options.register_names(strategy_registry, cls)

    def __repr__(self) -> str:
        return describe_strategy(f"{package_of(self).__name__}.Trainer")

    @property
    def _hook_settings(self) -> dict[str, str]:
        hook, _, wrapper = (getattr(one, "__name__", type(one).__name__) for one in self._comm_hook)
        return {"ddp_comm_hook": hook, "ddp_comm_wrapper": wrapper}
