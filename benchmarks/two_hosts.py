"""Training steps between two hosts on a slow link, beside tuned ddp: python benchmarks/two_hosts.py [text clip ...]

The hosts are network namespaces, each with one rank of one thread. A token bucket at both ends of their link sets its
rate. It needs root, and `ip` and `tc` from iproute2. Bytes include the packets' headers. A packet is one that the
kernel hands to the link, which may hold up to 64 KiB of TCP segments.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from fitting import WARM_UP_STEPS, Contender, Model, check_weights, fit, fused_adamw, race
from harness import Host, describe_machine, on_ranks, print_header, print_row
from torch import nn
from training import describe_tuning, tuned, tunings

from lightning_ddpx import ClipLoss, DDPXStrategy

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


# The network, its batch, its module, the steps that are timed in a round, and the bucket sizes that tuning tries.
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


def compare(workload: str, hosts: list[Host], rounds: int, bucket_sizes: list[float]) -> None:
    network, batch, module, steps, sizes = WORKLOADS[workload]
    of, run = partial(Contender, network, batch, fused_adamw, module=module), partial(on_ranks, 2, hosts=hosts)
    by_tuning = run(race, {tuning: of(partial(tuned, *tuning)) for tuning in tunings(*sizes)}, steps, 1)[0]
    tuning = min(by_tuning, key=by_tuning.get)
    contenders = {
        "ddp, tuned": of(partial(tuned, *tuning)),
        "ddpx": of(DDPXStrategy),
        "ddpx, sharded": of(partial(DDPXStrategy, shard_optimizer=True)),
    }
    for size in bucket_sizes:
        contenders[f"ddpx, bucket_size_mb={size:g}"] = of(partial(DDPXStrategy, bucket_size_mb=size))
    run(check_weights, contenders)
    results = run(measure, contenders, steps, rounds)[0]
    print_header(f"{workload} (tuned: {describe_tuning(*tuning)})", "step", "over tuned ddp", "sent", "packets")
    for name, step in results.items():
        speed = results["ddp, tuned"].seconds / step.seconds
        cells = f"{step.seconds * 1e3:.4g} ms", f"{speed:.2f}x", f"{step.sent_bytes / 1e6:.3g} MB"
        print_row(name, *cells, f"{step.packets:.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; all by default")
    parser.add_argument("--rate", default="1gbit", help="of the link in each direction, as tc writes it")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--bucket-sizes", type=float, nargs="+", default=[], help="also run ddpx with these, in MiB")
    options = parser.parse_args()
    print(f"{describe_machine()}; tbf rate {options.rate} burst {BURST} latency {LATENCY}")
    with linked_hosts(options.rate) as pair:
        for name in options.workloads or WORKLOADS:
            compare(name, pair, options.rounds, options.bucket_sizes)
