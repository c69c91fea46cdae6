"""A retriever's loss and training step beside sentence-transformers', on two ranks of one thread.

pip install sentence-transformers
python benchmarks/retriever.py [losses] [step]
"""

import argparse
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from harness import added_peak_mib, describe_machine, median_seconds, on_ranks, print_header, print_row
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses as theirs
from torch import nn

from lightning_ddpx import ContrastiveModule, DistributedDataParallel, InfoNCELoss, MatryoshkaLoss

warnings.simplefilter("ignore", FutureWarning)  # sentence-transformers'
sys.path.append(str(Path(__file__).parent.parent / "examples"))

RANKS, THEIRS = 2, "sentence-transformers"
QUERIES, WIDTHS = 8192, [384, 256, 128, 64]
TRIPLETS, CHUNK = 512, 32


class Given(nn.Module):
    """An encoder whose input holds its output, since their losses call the model themselves."""

    def forward(self, features):
        return features


def loss_step(name: str, is_matryoshka: bool, queries: int = QUERIES):
    generator = torch.Generator().manual_seed(dist.get_rank())
    meaning, *noises = torch.randn(4, queries // RANKS, WIDTHS[0], generator=generator)
    views = [(meaning + 2 * noise).requires_grad_() for noise in noises]
    if name == THEIRS:
        model = SentenceTransformer(modules=[Given()], device="cpu")
        loss = theirs.MultipleNegativesRankingLoss(model, gather_across_devices=True)
        loss = theirs.MatryoshkaLoss(model, loss, WIDTHS) if is_matryoshka else loss
    else:
        loss = MatryoshkaLoss(InfoNCELoss(), WIDTHS) if is_matryoshka else InfoNCELoss()

    def step() -> list[torch.Tensor]:
        if name == THEIRS:
            value = loss([{"sentence_embedding": view} for view in views], None)
        else:
            value = loss(views[0], views[1], negatives=views[2])
        return list(torch.autograd.grad(value, views))

    return step


def training_step(name: str, has_dropout: bool = True):
    import text_retriever as example

    rows = example.read_library()[0][:TRIPLETS][dist.get_rank() :: RANKS]
    batch = {column: [row[column] for row in rows] for column in rows[0]}
    if name == THEIRS:
        model = SentenceTransformer(example.MODEL, device="cpu")
        model.max_seq_length, encoder = example.TOKENS, model[0].auto_model
        encoder.pooler.requires_grad_(False)
        wrapper = nn.parallel.DistributedDataParallel(model.train(has_dropout))
        loss = theirs.CachedMultipleNegativesRankingLoss(model, mini_batch_size=CHUNK, gather_across_devices=True)
        loss.model = wrapper  # as their trainer does
    else:
        model = example.Retriever(micro_batch_size=CHUNK)
        encoder = model.encoder
        if name == "ours, by triplets":
            model.split_batch = lambda batch, size: ContrastiveModule.split_batch(model, batch, size)
        model.forward = lambda batch: model.compute_loss(model.encode_batch(batch), batch)
        wrapper = DistributedDataParallel(model.train(has_dropout))
    optimizer = torch.optim.AdamW(encoder.parameters(), lr=2e-5, fused=True)

    def step() -> list[torch.Tensor]:
        optimizer.zero_grad()
        value = loss([model.preprocess(texts) for texts in batch.values()], None) if name == THEIRS else wrapper(batch)
        value.backward()
        optimizer.step()
        return [one.grad for one in encoder.parameters() if one.grad is not None]

    return step


def check_gradients(make, names: list[str], *options) -> None:
    want, *others = (torch.cat([one.flatten() for one in make(name, *options)()]) for name in names)
    for got in others:
        torch.testing.assert_close(got, want, rtol=0, atol=1e-3 * want.abs().max().item())


def times(make, names: list[str], *options) -> dict[str, float]:
    return median_seconds({name: make(name, *options) for name in names}, rounds=3)


def loss_memory(name: str, is_matryoshka: bool) -> float:
    loss_step(name, is_matryoshka, 4)()  # connects the ranks and loads the libraries
    return added_peak_mib(loss_step(name, is_matryoshka))


def training_memory(name: str, has_dropout: bool) -> float:
    """With the model and the optimizer, whose state is there from the second step on."""

    def train() -> None:
        step = training_step(name, has_dropout)
        step()
        step()

    return added_peak_mib(train)


def compare(title: str, make, memory, names: list[str], option: bool) -> None:
    peaks = {name: max(on_ranks(RANKS, memory, name, option)) for name in names}
    seconds = on_ranks(RANKS, times, make, names, option)[0]
    for name in names:
        speed, share = seconds[THEIRS] / seconds[name], peaks[name] / peaks[THEIRS]
        print_row(title, name, f"{seconds[name]:.2f} s", f"{speed:.2f}x", f"{peaks[name]:.0f} MiB", f"{share:.2f}")


def losses() -> None:
    for title, is_matryoshka in (("InfoNCELoss", False), ("MatryoshkaLoss", True)):
        on_ranks(RANKS, check_gradients, loss_step, [THEIRS, "ours"], is_matryoshka)
        compare(title, loss_step, loss_memory, [THEIRS, "ours"], is_matryoshka)


def step() -> None:
    names = [THEIRS, "ours", "ours, by triplets"]
    on_ranks(RANKS, check_gradients, training_step, names, False)  # the two draw their dropout differently
    compare("a step of all-MiniLM-L6-v2", training_step, training_memory, names, True)


if __name__ == "__main__":
    parts = {"losses": losses, "step": step}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default="losses", choices=parts)
    chosen = parser.parse_args().parts
    print(describe_machine())
    print_header("", "", "time", "speed", "added peak memory", "share")
    for part in [chosen] if isinstance(chosen, str) else chosen:
        parts[part]()
