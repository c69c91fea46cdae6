"""Every use of Lightning's private names. Each is pinned by tests/trainer/test_internals.py.

Lightning has no public hook for what happens between steps, so for the length of a run a few methods of that one
Trainer's loops are replaced. No class is changed, and other Trainers are not affected.
"""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any

import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loops.fetchers import _PrefetchDataFetcher
from lightning.pytorch.overrides.distributed import _IndexBatchSamplerWrapper
from lightning.pytorch.plugins import LayerSync, TorchSyncBatchNorm
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher, _SubprocessScriptLauncher
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.logger_connector.result import _Sync
from lightning.pytorch.trainer.states import RunningStage, TrainerFn, TrainerStatus
from lightning.pytorch.utilities.data import extract_batch_size
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from lightning_ddpx.comm.groups import disconnect
from lightning_ddpx.comm.team import Team
from lightning_ddpx.data.feed import IDLE, Feed, Item, Terminated
from lightning_ddpx.data.lengths import check_none_is_empty
from lightning_ddpx.data.sharding import keep_last_batch, replace, shard_loader, unpad_loader
from lightning_ddpx.sharding.assembly import whole_tables_only_if
from lightning_ddpx.sharding.pending import PendingRows
from lightning_ddpx.trainer.lockstep import Lockstep
from lightning_ddpx.trainer.logs import Entry, Key, SyncedLog
from lightning_ddpx.trainer.patches import Patches
from lightning_ddpx.trainer.processes import launching_ranks


class StrategyBase(DDPStrategy):
    """`DDPStrategy`, with public names for the private parts that ours needs."""

    def use_layer_sync(self, ours: LayerSync) -> None:
        if type(self._layer_sync) is TorchSyncBatchNorm:
            self._layer_sync = ours

    def ranks_launched_here(self) -> list[Any]:
        """`subprocess.Popen` objects, or `multiprocessing.Process` objects under spawn and fork."""
        return list(getattr(self.launcher, "procs", ()))

    def _configure_launcher(self) -> None:
        assert self.cluster_environment is not None
        if self._start_method == "popen":
            self._launcher = _ScriptLauncher(self.cluster_environment, self.num_processes, self.num_nodes)
        else:
            self._launcher = _ProcessLauncher(self, start_method=self._start_method)


class _ScriptLauncher(_SubprocessScriptLauncher):
    def _call_children_scripts(self) -> None:
        with launching_ranks():
            super()._call_children_scripts()


class _ProcessLauncher(_MultiProcessingLauncher):
    """Under spawn and fork, Lightning handles exceptions only in the parent, which is not a rank."""

    def _wrapping_function(
        self, number: int, trainer: Any, function: Callable, args: Any, kwargs: Any, *rest: Any
    ) -> None:  # type: ignore[override]
        if self._start_method == "spawn":  # Lightning would do this too, and so read every table whole
            apply_to_collection((args, kwargs), nn.Module, _unshare)
            self._start_method = "forkserver"
        try:
            super()._wrapping_function(number, trainer, function, args, kwargs, *rest)
        except BaseException as error:
            self._strategy.on_exception(error)
            raise
        finally:
            disconnect()  # a forked process runs no exit handlers

    def _collect_rank_zero_results(self, trainer: Trainer, results: Any) -> Any:
        with whole_tables_only_if(self._strategy.local_rank == 0 and trainer.state.fn == TrainerFn.FITTING):
            return super()._collect_rank_zero_results(trainer, results)


def _unshare(module: nn.Module) -> nn.Module:
    """Spawned processes get their CPU tensors in memory that they all share."""
    for tensor in chain(module.parameters(), module.buffers()):
        if not isinstance(tensor, PendingRows) and tensor.is_cpu:
            tensor.data = tensor.data.clone()
    return module


def has_failed(module: LightningModule | None) -> bool:
    """SIGTERM is no failure: it stops all ranks at the same batch."""
    trainer = None if module is None else module._trainer
    return trainer is not None and trainer.interrupted and not trainer.received_sigterm


def after_gradient_hooks(patches: Patches, plugin: Any, action: Callable[[Optimizer], None]) -> None:
    def after_closure(original: Any, module: LightningModule, optimizer: Optimizer) -> None:
        original(module, optimizer)
        action(optimizer)

    patches.wrap(plugin, "_after_closure", after_closure)


def after_overflow_check(patches: Patches, scaler: Any, action: Callable[[Mapping[Any, Tensor]], None]) -> None:
    """`action` gets the flag of each device, from which the `GradScaler` decides whether to skip the step."""

    def check(original: Any, *args: Any) -> Any:
        action(flags := original(*args))
        return flags

    patches.wrap(scaler, "_unscale_grads_", check)


def around_fetches(patches: Patches, trainer: Trainer, action: Callable[[bool], None]) -> None:
    """`action` is called with False before a training batch is fetched, and with True after."""

    def hook(has_ended: bool, original: Callable[[], None]) -> None:
        original()
        action(has_ended)

    patches.wrap(trainer.fit_loop.epoch_loop, "_on_before_fetch", partial(hook, False))
    patches.wrap(trainer.fit_loop.epoch_loop, "_on_after_fetch", partial(hook, True))


def is_running_alone(module: object) -> bool:
    """Whether a Trainer of one device is running the module. A process group may be left from an earlier Trainer."""
    trainer = getattr(module, "_trainer", None)
    return isinstance(trainer, Trainer) and trainer.state.status == TrainerStatus.RUNNING and trainer.world_size == 1


def flattened_predict_loaders(trainer: Trainer) -> list[Any]:
    assert trainer.predict_loop._combined_loader is not None
    return trainer.predict_loop._combined_loader.flattened


def take_over_sharding(patches: Patches, trainer: Trainer) -> None:
    """Lightning's own shuffles every training loader, and pads."""

    def prepare(_: Any, loader: Any, shuffle: bool, mode: RunningStage) -> Any:
        if not isinstance(loader, DataLoader):
            return loader
        if mode == RunningStage.PREDICTING:
            loader = keep_last_batch(loader)
        if trainer._accelerator_connector.use_distributed_sampler:
            epoch = trainer.fit_loop.epoch_progress.current.processed  # type: ignore[attr-defined]
            seed = os.environ.get("PL_GLOBAL_SEED")
            loader = shard_loader(loader, None if seed is None else int(seed), epoch)
        if mode != RunningStage.TRAINING:
            loader = unpad_loader(loader, like_torchs=[DistributedSamplerWrapper])
        if mode == RunningStage.PREDICTING and loader.batch_sampler is not None:  # for BasePredictionWriter
            loader = replace(loader, batch_sampler=_IndexBatchSamplerWrapper(loader.batch_sampler))
        return loader

    patches.wrap(trainer._data_connector, "_prepare_dataloader", prepare)


def take_over_sigterm(patches: Patches, trainer: Trainer, handler: Callable[[int], None]) -> None:
    """Lightning's handler starts a broadcast, wherever the rank happens to be. Ours waits for the next vote."""
    patches.wrap(trainer._signal_connector, "_sigterm_notifier_fn", lambda _, number, frame: handler(number))
    patches.wrap(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda _: None)


def stop_for_sigterm(trainer: Trainer, team: Team) -> SIGTERMException:
    trainer._signal_connector.received_sigterm = True
    team.monitor.terminated_at = None  # all ranks are here, and may take their time over a last checkpoint
    # If another rank exits with an error, Lightning kills rank 0, which may be saving.
    return SIGTERMException(143 if trainer.is_global_zero else 0)


class _VotingFetcher:
    """Stands in front of a loop's fetcher."""

    def __init__(self, fetcher: Any, trainer: Trainer, team: Team, on_batch: Callable[[Feed], None], train: bool):
        self.fetcher, self._trainer, self._team, self._on_batch = fetcher, trainer, team, on_batch
        self._feed = Feed(team, self._fetch)
        self._next = self._feed.next_to_train if train else self._feed.next_to_evaluate

    @property
    def done(self) -> bool:
        return self._feed.done

    def __next__(self) -> Item:
        try:
            item = self._next()
        except Terminated:
            raise stop_for_sigterm(self._trainer, self._team) from None
        self._on_batch(self._feed)
        return item

    def teardown(self) -> None:
        self.fetcher.teardown()

    def _fetch(self) -> tuple[Item | None, bool]:
        return next(self.fetcher, None), self.fetcher.done


def take_over_training(patches: Patches, trainer: Trainer, steps: Lockstep, after_batch: Callable[[], None]) -> None:
    loop, team = trainer.fit_loop.epoch_loop, steps.team
    automatic = loop.automatic_optimization

    def run_epoch(run: Any, fetcher: Any) -> None:
        if len(loaders := fetcher.combined_loader.flattened) > 1 and fetcher.combined_loader._mode == "max_size_cycle":
            check_none_is_empty(team, loaders)
        if type(fetcher) is not _PrefetchDataFetcher:  # a step that takes `dataloader_iter` fetches for itself
            run(fetcher)
            return
        voting = _VotingFetcher(fetcher, trainer, team, lambda feed: steps.start_training_batch(feed.active), True)
        with Patches() as epoch:
            epoch.wrap(loop, "advance", lambda advance, _: advance(voting))
            run(fetcher)

    def advance(original: Any, fetcher: Any) -> None:
        if not isinstance(fetcher, _VotingFetcher) and any(
            team.exchange("starting a training step", team.monitor.terminated_at is not None)
        ):
            raise stop_for_sigterm(trainer, team)
        try:
            original(fetcher)
        finally:
            steps.end_training_batch()
        after_batch()

    def optimize(run: Any, *args: Any) -> Any:
        with steps.optimization():
            outputs = run(*args)
        return outputs if steps.gave_loss else {}

    def training_step(_: Any, kwargs: dict[str, Any]) -> Any:
        """As Lightning's, which refuses None on several ranks."""
        results = []

        def step() -> Tensor | None:
            output = call._call_strategy_hook(trainer, "training_step", *kwargs.values())
            trainer.strategy.post_training_step()
            results.append(
                automatic.output_result_cls.from_training_step_output(output, trainer.accumulate_grad_batches)
            )
            return results[0].closure_loss

        loss = steps.automatic_step(step)
        return (
            results[0] if loss is results[0].closure_loss else automatic.output_result_cls(loss, extra=results[0].extra)
        )

    def should_validate(original: Any, fetcher: Any) -> bool:
        decision = original(fetcher)
        by_the_clock = getattr(trainer, "_val_check_time_interval", None) is not None
        return any(team.exchange("deciding whether to validate", decision)) if by_the_clock else decision

    patches.wrap(loop, "run", run_epoch)
    patches.wrap(loop, "advance", advance)
    patches.wrap(loop, "_should_check_val_fx", should_validate)
    patches.wrap(automatic, "run", optimize)
    patches.wrap(automatic, "_training_step", training_step)
    patches.wrap(loop.manual_optimization, "run", optimize)


def take_over_evaluation(patches: Patches, trainer: Trainer, steps: Lockstep) -> None:
    connector, team = trainer._logger_connector, steps.team

    def reset(loop: Any, original: Any) -> None:
        original()
        if type(loop._data_fetcher) is _PrefetchDataFetcher:
            loop._data_fetcher = _VotingFetcher(
                loop._data_fetcher, trainer, team, lambda _: steps.log.next_step(), False
            )
            patches.callback(unwrap, loop)

    def unwrap(loop: Any) -> None:
        loop._data_fetcher = getattr(loop._data_fetcher, "fetcher", loop._data_fetcher)

    def evaluation_step(loop: Any, original: Any, batch: Any, index: int, loader: int, iterator: Any) -> None:
        steps.log.in_step = iterator is None
        if batch is not IDLE:
            original(batch, index, loader, iterator)
            return
        connector.on_batch_start(None, loader if loop._is_sequential and loop.num_dataloaders > 1 else None)
        with team.stand_by():
            connector.on_batch_end()
        progress = loop.batch_progress
        for count in ("ready", "started", "processed", "completed"):
            getattr(progress, f"increment_{count}")()
        if not trainer.sanity_checking:
            loop._has_run = True
            connector.update_eval_step_metrics(loop._seen_batches_per_dataloader[loader])
            loop._seen_batches_per_dataloader[loader] += 1

    def on_batch_end(original: Any) -> None:
        if steps.log.in_step:
            steps.end_step("the end of an evaluation step")
        original()

    for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        patches.wrap(loop, "reset", partial(reset, loop))
        patches.wrap(loop, "_evaluation_step", partial(evaluation_step, loop))
    patches.wrap(trainer.predict_loop, "reset", partial(reset, trainer.predict_loop))
    patches.wrap(trainer.predict_loop, "_predict_step", lambda step, batch, *rest: batch is IDLE or step(batch, *rest))
    patches.wrap(connector, "on_batch_end", on_batch_end)


class Logbooks:
    """Lightning's collections of logged results, with synced values sent through a `SyncedLog`."""

    def __init__(self, patches: Patches, trainer: Trainer, team: Team, at_epoch_end: Callable[[], None]) -> None:
        epochs = trainer.fit_loop.epoch_loop
        self._books = [loop._results for loop in (epochs, epochs.val_loop, trainer.validate_loop, trainer.test_loop)]
        self._logs = [book.log for book in self._books]
        self._trainer, self._team, self._at_epoch_end = trainer, team, at_epoch_end
        self._unsynced: list[dict[Key, dict[str, Any]]] = [{} for _ in self._books]
        self._had_batch = [False] * len(self._books)
        self.log = SyncedLog(team, trainer.strategy.root_device, self._write)
        for number, book in enumerate(self._books):
            patches.wrap(book, "log", torch.compiler.disable(partial(self._log, number)))
            patches.wrap(book, "metrics", partial(self._read, book))
        connector = trainer._logger_connector
        patches.wrap(connector, "on_batch_start", self._batch_starts)
        patches.wrap(connector, "epoch_end_reached", self._batches_end)
        patches.wrap(connector, "on_epoch_end", self._epoch_ends)

    def _log(self, number: int, original: Any, hook: str, name: str, value: Any, **options: Any) -> None:
        book = self._books[number]
        key = Key(number, hook, name, book.dataloader_idx)
        if options["sync_dist_group"] is not None:
            original(hook, name, value, **options)
            return
        synced = (options["sync_dist"] or self._sets_the_rate(name)) and not options["rank_zero_only"]
        weight, options["sync_dist_fn"] = options.pop("batch_size"), _Sync.no_op
        if not isinstance(value, Tensor):  # a metric: the others only need to hear of it, once an epoch
            known = self._item(key, options)
            is_new = known is None or known.has_reset
            original(hook, name, value, **options)
            if is_new and not options["rank_zero_only"]:
                self.log.add(Entry(key, "metric", 0, None, options), None)
        elif self._team.is_filler:
            pass
        elif not synced:
            original(hook, name, value, batch_size=weight, **options)
            self._unsynced[number][key] = options
        else:
            reduction = (
                getattr(options["reduce_fx"], "__name__", str(options["reduce_fx"])).lower().replace("avg", "mean")
            )
            if reduction not in ("mean", "sum", "min", "max"):
                raise ValueError(f"self.log({name!r}): reduce_fx must be mean, sum, min or max, not {reduction}.")
            if weight is None and book.batch is not None and options["on_epoch"] and reduction == "mean":
                weight = book.batch_size = book.batch_size or extract_batch_size(book.batch)
            dtype = torch.float64 if torch.float64 in (value.dtype, torch.get_default_dtype()) else torch.float32
            options["reduce_fx"] = reduction
            if not book:  # Lightning does not read an empty book, so nothing would flush this entry
                original(hook, name, value, batch_size=1, **options)
                book.reset()
            self.log.add(Entry(key, reduction, 1 if weight is None else int(weight), dtype, options), value)

    def _sets_the_rate(self, name: str) -> bool:
        """Unless what `ReduceLROnPlateau` follows is the same on all ranks, replicas drift apart."""
        followed = (one.monitor or "" for one in self._trainer.lr_scheduler_configs if one.reduce_on_plateau)
        return any(key.split("/dataloader_idx_")[0] in (name, f"{name}_epoch", f"{name}_step") for key in followed)

    def _write(self, entry: Entry, value: Any, shown: Tensor | None) -> None:
        key, options = entry.key, entry.options
        if entry.reduction == "metric":
            if (item := self._item(key, options)) is not None and not item.has_reset:
                return
            value = self._trainer.lightning_module.get_submodule(options["metric_attribute"])
        with self._on_loader(key):
            self._logs[key.book](key.hook, key.name, value, batch_size=entry.weight, **options)
        if options["on_step"]:
            item = self._item(key, options)
            item._forward_cache = shown
            if shown is not None and not options["on_epoch"]:
                item.value = shown

    def _read(self, book: Any, original: Any, on_step: bool) -> Any:
        self.log.flush()
        if not on_step:
            self._compute_metrics(book)
        return original(on_step)

    def _compute_metrics(self, book: Any) -> None:
        """Each is a collective, so the order must not be the one in which a rank happened to log them."""
        for _, item in sorted((key, item) for key, item in book.valid_items() if not item.is_tensor):
            book._get_cache(item, on_step=False)

    def _batch_starts(self, original: Any, batch: Any, *args: Any) -> None:
        self._had_batch[self._number()] |= batch is not None and not self._team.is_filler
        original(batch, *args)

    def _batches_end(self, original: Any) -> None:
        number = self._number()
        had_batch, self._had_batch[number] = self._had_batch[number], False
        everyones = self._team.exchange("the end of the batches", had_batch)
        if any(everyones) and not all(everyones):
            self._lend_unsynced(number, everyones.index(True), borrow=not had_batch)
        self._at_epoch_end()
        original()
        self._compute_metrics(self._books[number])

    def _epoch_ends(self, original: Any) -> None:
        self._team.exchange("the end of the epoch")  # by now every rank has heard what the others logged
        original()

    def _lend_unsynced(self, number: int, lender: int, borrow: bool) -> None:
        """A rank that had no batch at all still needs the keys that callbacks monitor."""
        values = []
        for key, options in self._unsynced[number].items() if self._team.rank == lender else ():
            item = self._item(key, options)
            if options["on_epoch"] and not options["rank_zero_only"] and item is not None and not item.has_reset:
                total = item.value / item.cumulated_batch_size if item.meta.is_mean_reduction else item.value
                values.append((key, options, total.detach().cpu()))
        for key, options, value in self._team.exchange("lending logged values", values)[lender]:
            if borrow and ((item := self._item(key, options)) is None or item.has_reset):
                self._write(Entry(key, "mean", 1, None, options), value.to(self._trainer.strategy.root_device), None)

    def _item(self, key: Key, options: dict[str, Any]) -> Any:
        suffix = f".{key.loader}" if options["add_dataloader_idx"] and key.loader is not None else ""
        return self._books[key.book].get(f"{key.hook}.{key.name}{suffix}")

    def _number(self) -> int:
        return next(number for number, book in enumerate(self._books) if book is self._trainer._results)

    @contextlib.contextmanager
    def _on_loader(self, key: Key) -> Iterator[None]:
        book = self._books[key.book]
        before, book.dataloader_idx = book.dataloader_idx, key.loader
        try:
            yield
        finally:
            book.dataloader_idx = before
