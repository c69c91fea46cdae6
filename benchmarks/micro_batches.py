"""A training step of the MEDS transformer with and without micro-batches: python benchmarks/micro_batches.py"""

import torch
import torch.distributed as dist
from harness import added_peak_mib, describe_machine, median_seconds, on_ranks, print_header, print_row

from lightning_ddpx import ContrastiveModule, DistributedDataParallel
from lightning_ddpx.meds import EventBatch, TripletTransformer

RANKS, BATCH, CHUNK, EVENTS, CODES = 2, 4096, 128, 64, 1000


class Model(ContrastiveModule):
    def __init__(self, micro_batch_size: int | None) -> None:
        super().__init__(micro_batch_size=micro_batch_size)
        self.encoder = TripletTransformer(CODES)

    def encode(self, batch: tuple[EventBatch, EventBatch]) -> tuple[torch.Tensor, torch.Tensor]:
        return self.encoder(batch[0]), self.encoder(batch[1])

    def forward(self, batch: tuple[EventBatch, EventBatch]) -> torch.Tensor:
        return self.loss(*self.predict_step(batch, 0))


def view(rows: int) -> EventBatch:
    shape = rows, EVENTS
    return EventBatch(
        code=torch.randint(1, CODES, shape),
        numeric_value=torch.randn(shape),
        numeric_value_mask=torch.ones(shape, dtype=torch.bool),
        time_delta_days=torch.rand(shape),
        days_to_end=torch.rand(shape),
        static_mask=torch.zeros(shape, dtype=torch.bool),
    )


def step_of(micro_batch_size: int | None, rows: int = BATCH // RANKS):
    torch.manual_seed(dist.get_rank())
    model, batch = DistributedDataParallel(Model(micro_batch_size)), (view(rows), view(rows))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()

    return step


def memory(micro_batch_size: int | None) -> float:
    step_of(micro_batch_size, rows=2)()  # loads the libraries
    return added_peak_mib(step_of(micro_batch_size))


def times() -> dict[str, float]:
    return median_seconds({"whole": step_of(None), "chunks": step_of(CHUNK)}, rounds=2)


if __name__ == "__main__":
    print(f"{describe_machine()}; {RANKS} ranks of one thread, {BATCH} subjects, two views of {EVENTS} events")
    whole, chunks = (max(on_ranks(RANKS, memory, size)) for size in (None, CHUNK))
    seconds = on_ranks(RANKS, times)[0]
    print_header("", "whole batch", f"chunks of {CHUNK}", "ratio")
    print_row("added peak memory", f"{whole:.0f} MiB", f"{chunks:.0f} MiB", f"{chunks / whole:.3f}")
    print_row("step", *(f"{one:.2f} s" for one in seconds.values()), f"{seconds['chunks'] / seconds['whole']:.2f}")
