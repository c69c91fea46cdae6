"""A user's classes, beside their configs."""

import os
import signal
import time
from pathlib import Path

from lightning.pytorch import Callback
from torch import nn

from lightning_ddpx import ContrastiveModule
from lightning_ddpx.comm.groups import find_team


class CodeBag(nn.Module):
    def __init__(self, vocabulary_size, width):
        super().__init__()
        self.width, self.bag = width, nn.EmbeddingBag(vocabulary_size, width, padding_idx=0)

    def forward(self, events):
        return self.bag(events.code)


class TwoBags(ContrastiveModule):
    def __init__(self, vocabulary_size, width, **options):
        super().__init__(**options)
        self.first, self.second = CodeBag(vocabulary_size, width), CodeBag(vocabulary_size, width)

    def encode(self, batch):
        return self.first(batch["a"]), self.second(batch["b"])


class Kill(Callback):
    def __init__(self, step, name="SIGKILL"):
        self.step, self.signal = step, signal.Signals[name]

    def on_before_optimizer_step(self, trainer, *_):
        if trainer.global_step == self.step:
            os.kill(os.getpid(), self.signal)


class Terminate(Kill):
    """SIGTERM for one rank. Each rank leaves a file whose name says where and why it stopped."""

    def __init__(self, step, rank):
        super().__init__(step, "SIGTERM")
        self.rank = rank

    def on_before_optimizer_step(self, trainer, *_):
        if trainer.global_rank == self.rank:
            super().on_before_optimizer_step(trainer)

    def on_exception(self, trainer, module, exception):
        Path(f"rank {trainer.global_rank}, step {trainer.global_step}, {type(exception).__name__}").touch()
        trainer.strategy.barrier()  # all ranks are still there, as a last checkpoint needs


class Pace(Callback):
    """Appends the time, the step and the number of ranks to `steps`. It crawls while the file `crawl` exists."""

    def on_train_batch_end(self, trainer, *_):
        if trainer.is_global_zero:
            with Path("steps").open("a") as file:
                print(time.time(), trainer.global_step, trainer.world_size, file=file)
        time.sleep(0.5 if Path("crawl").exists() else 0)


class Mishaps(Callback):
    """The last rank gets SIGKILL at the first start, and SIGTERM at the second."""

    def on_before_optimizer_step(self, trainer, *_):
        start = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        number = {(0, 1): signal.SIGKILL, (1, 3): signal.SIGTERM}.get((start, trainer.global_step))
        if number and trainer.global_rank == trainer.world_size - 1:
            os.kill(os.getpid(), number)


class Spoil(Callback):
    """Only the last rank's weights go bad, as a shard's may."""

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == 6 and trainer.global_rank == trainer.world_size - 1:
            module.head[1].bias.data.fill_(float("inf"))


class CountRounds(Callback):
    """Each rank leaves a file whose name says how many rounds its fourth step had."""

    def on_train_batch_start(self, trainer, module, batch, index):
        if index == 3:
            self.before = find_team().control.rounds
        elif index == 4:
            Path(f"rank {trainer.global_rank}, {find_team().control.rounds - self.before} rounds").touch()


class Buggy(nn.Module):
    def __init__(self, vocabulary_size, width):
        raise KeyError("oops")
