"""Training steps between two hosts on a slow link, beside tuned ddp: python benchmarks/two_hosts.py [text clip ...]

The hosts are network namespaces, each with one rank of one thread. A token bucket at both ends of their link sets its
rate. It needs root, and `ip` and `tc` from iproute2. Bytes include the packets' headers. A packet is one that the
kernel hands to the link, which may hold up to 64 KiB of TCP segments.

A quick run: python benchmarks/two_hosts.py text --contenders ddpx --ddpx-sizes 1 4 --rounds 1 --no-check
"""

import argparse
import contextlib
import os
import signal
import statistics
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from fitting import WARM_UP_STEPS, Contender, Model, check_weights, fit, fused_adamw
from harness import Host, describe_machine, on_ranks, print_header, print_row
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from training import describe_tuning, tuned, tunings

from lightning_ddpx import ClipLoss, DDPXStrategy
from lightning_ddpx.sync import layout

CONTENDERS = "ddp", "ddpx", "sharded"
LINK = "wire"
BURST, LATENCY = "128kb", "50ms"  # at 1gbit, an idle link saves up a millisecond of traffic, and queues 6 MB
VOCABULARY, WIDTH, TOKENS = 30_522, 384, (8, 32)


@contextlib.contextmanager
def linked_hosts(rate: str) -> Iterator[list[Host]]:
    def run(line: str) -> None:
        subprocess.run(line.split(), check=True)

    hosts = [Host(f"ddpx-bench-{os.getpid()}-{number}", LINK, f"10.77.0.{number}") for number in (1, 2)]
    with contextlib.ExitStack() as undo:
        for host in hosts:
            run(f"ip netns add {host.namespace}")
            undo.callback(run, f"ip netns delete {host.namespace}")
        run(f"ip link add {LINK} netns {hosts[0].namespace} type veth peer {LINK} netns {hosts[1].namespace}")
        for name, _, address in hosts:
            run(f"ip -n {name} address add {address}/24 dev {LINK}")
            run(f"ip -n {name} link set {LINK} up")
            run(f"ip -n {name} link set lo up")
            run(f"tc -n {name} qdisc add dev {LINK} root tbf rate {rate} burst {BURST} latency {LATENCY}")
        yield hosts


def read_traffic() -> torch.Tensor:
    """The bytes and packets that this host has sent."""
    line = next(line for line in Path("/proc/net/dev").read_text().splitlines() if line.split()[0] == f"{LINK}:")
    return torch.tensor([float(field) for field in line.split()[9:11]], dtype=torch.float64)


class Counted(Model):
    def on_train_batch_start(self, batch: Any, index: int) -> None:
        if index == WARM_UP_STEPS:
            self.sent_before = read_traffic()
        elif index == self.trainer.num_training_batches - 1:
            self.sent_in_a_step = (read_traffic() - self.sent_before) / (index - WARM_UP_STEPS)
        super().on_train_batch_start()


class Paired(Counted):
    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.compare(self.network[0](batch[0]), self.network[1](batch[1]))

    def compare(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return (a - b).square().mean()


class Clip(Paired):
    def compare(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        loss = self.network[2]
        if isinstance(self.trainer.strategy, DDPXStrategy):
            return loss(a, b)
        a, b = (self.all_gather(F.normalize(view), sync_grads=True).flatten(0, 1) for view in (a, b))
        logits, labels = loss.logit_scale.exp() * a @ b.T, torch.arange(len(a))
        return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2


def layers() -> nn.Sequential:
    return nn.Sequential(*(nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, batch_first=True) for _ in range(6)))


def text() -> nn.Module:
    """The shape of all-MiniLM-L6-v2."""
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *layers())


def towers() -> nn.ModuleList:
    return nn.ModuleList([nn.Linear(16, 16), nn.Linear(16, 16)])


def towers_and_loss() -> nn.Module:
    return towers().append(ClipLoss())


# The network, its batch, its module, the steps that are timed in a round, and the bucket sizes of tuned ddp.
WORKLOADS = {
    "text": (text, partial(torch.randint, VOCABULARY, TOKENS), Counted, 5, (1, 5, 25)),
    "layers": (layers, partial(torch.randn, *TOKENS, WIDTH), Counted, 5, (1, 5, 25)),
    "clip": (towers_and_loss, partial(torch.randn, 2, 8, 16), Clip, 200, (25,)),
    "plain": (towers, partial(torch.randn, 2, 8, 16), Paired, 200, (25,)),
}


class Step(NamedTuple):
    seconds: float
    sent_bytes: float
    packets: float


def measure(contenders: Mapping[str, Contender], steps: int, rounds: int) -> dict[str, Step]:
    """Each contender's medians over rounds in which they take turns."""
    turns: dict[str, list[Step]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            seconds, model = fit(contender, steps)
            turns[name].append(Step(seconds, *model.sent_in_a_step.tolist()))
    return {name: Step(*map(statistics.median, zip(*own, strict=True))) for name, own in turns.items()}


class FixedBuckets(DDPXStrategy):
    """For tuning by hand. `bucket_size_mb` is only a bound, so this size stands in for the one that fits the link."""

    def __init__(self, size_mb: float, **options: Any) -> None:
        super().__init__(**options)
        self._fixed_size = mock.patch.object(layout, "fit_to_link", lambda *_: int(size_mb * 2**20))

    def setup(self, trainer: Any) -> None:
        self._fixed_size.start()
        super().setup(trainer)

    def teardown(self) -> None:
        super().teardown()
        self._fixed_size.stop()


def list_strategies(options: argparse.Namespace, ddp_sizes: Sequence[float]) -> dict[str, Callable[[], Any]]:
    strategies: dict[str, Callable[[], Any]] = {}
    if "ddp" in options.contenders:
        for tuning in tunings(*options.ddp_sizes or ddp_sizes):
            strategies[f"ddp, {describe_tuning(*tuning)}"] = partial(tuned, *tuning)
    for key, name in (("ddpx", "ddpx"), ("sharded", "ddpx, sharded")):
        if key in options.contenders:
            shards = {"shard_optimizer": key == "sharded"}
            strategies[name] = partial(DDPXStrategy, **shards)
            for size in options.ddpx_sizes:
                strategies[f"{name}, {size:g} MiB buckets"] = partial(FixedBuckets, size, **shards)
    return strategies


def compare(workload: str, hosts: list[Host], options: argparse.Namespace) -> None:
    network, batch, module, steps, ddp_sizes = WORKLOADS[workload]
    of, run = partial(Contender, network, batch, fused_adamw, module=module), partial(on_ranks, 2, hosts=hosts)
    contenders = {name: of(strategy) for name, strategy in list_strategies(options, ddp_sizes).items()}
    if not options.no_check:
        run(check_weights, {"ddp": of(DDPStrategy), **contenders})
    results = run(measure, contenders, options.steps or steps, options.rounds)[0]
    best = min((step.seconds for name, step in results.items() if name.startswith("ddp,")), default=None)
    print_header(workload, "step", "over the best ddp", "sent", "packets")
    for name, step in results.items():
        speed = "" if best is None else f"{best / step.seconds:.2f}x"
        print_row(name, f"{step.seconds * 1e3:.4g} ms", speed, f"{step.sent_bytes / 1e6:.3g} MB", f"{step.packets:.0f}")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    sizes: dict[str, Any] = {"type": float, "nargs": "+", "default": [], "metavar": "MIB"}
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; all by default")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--ddp-sizes", **sizes, help="the bucket sizes of tuned ddp, in place of the workload's")
    parser.add_argument("--ddpx-sizes", **sizes, help="also run ddpx with buckets of these sizes, up to 25")
    parser.add_argument("--rate", default="1gbit", help="of the link in each direction, as tc writes it")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="that are timed in a round, in place of the workload's")
    parser.add_argument("--no-check", action="store_true", help="skip comparing the weights with those of ddp")
    options = parser.parse_args()
    if unknown := set(options.workloads) - WORKLOADS.keys():
        parser.error(f"{min(unknown)} is not one of {', '.join(WORKLOADS)}")
    return options


if __name__ == "__main__":
    chosen = parse_options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the namespaces are deleted then too
    print(f"{describe_machine()}; tbf rate {chosen.rate} burst {BURST} latency {LATENCY}")
    with linked_hosts(chosen.rate) as pair:
        for name in chosen.workloads or WORKLOADS:
            compare(name, pair, chosen)
