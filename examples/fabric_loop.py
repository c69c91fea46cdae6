"""A loop of your own under Fabric, on two CPU ranks: python examples/fabric_loop.py"""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_ddpx  # noqa: F401  (registers the strategy)


@torch.no_grad()
def evaluate(fabric, model, loader):
    """A sum and a count, and not a mean on each rank, since the ranks have different numbers of samples."""
    totals = torch.zeros(2, device=fabric.device)
    for x, y in loader:
        errors = (model(x).squeeze(1) - y).square()[fabric.strategy.own_rows]
        totals[0] += errors.sum()
        totals[1] += len(errors)
    error, count = fabric.all_reduce(totals, reduce_op="sum")
    return error / count, int(count)


if __name__ == "__main__":
    fabric = L.Fabric(strategy="ddpx", accelerator="cpu", devices=2)
    fabric.launch()
    fabric.seed_everything(0)
    x = torch.randn(290, 8)
    y = x.sum(1)
    train, val = fabric.setup_dataloaders(  # the last step of each has a single sample, so one rank has none
        DataLoader(TensorDataset(x[:193], y[:193]), batch_size=16, shuffle=True),
        DataLoader(TensorDataset(x[193:], y[193:]), batch_size=16),
    )
    model = nn.Linear(8, 1)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.05))
    for _ in range(10):
        for x, y in train:
            optimizer.zero_grad()
            fabric.backward(nn.functional.mse_loss(model(x).squeeze(1), y))
            fabric.clip_gradients(model, optimizer, max_norm=5.0)
            optimizer.step()
    fabric.save("fabric.ckpt", {"model": model, "optimizer": optimizer})
    loss, count = evaluate(fabric, model.eval(), val)
    fabric.print(f"On {count} samples, val_loss: {loss:.4f}")
