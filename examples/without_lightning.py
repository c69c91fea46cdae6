"""The wrapper in a loop of your own: torchrun --nproc-per-node 2 examples/without_lightning.py"""

import torch
import torch.distributed as dist
from torch import nn

from lightning_ddpx import DistributedDataParallel

if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())  # different data on each rank; the weights start as rank 0's
    model = DistributedDataParallel(nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(50):
        x = torch.randn(16, 8)
        loss = nn.functional.mse_loss(model(x).squeeze(1), x.sum(1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if dist.get_rank() == 0:
        print(f"loss: {loss:.4f}")
    model.close()
    dist.destroy_process_group()
