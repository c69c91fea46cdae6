"""A Hydra app of one's own that selects our strategy and loss groups.

python examples/hydra_app/train.py loss=ntxent strategy.backend=gloo strategy.bucket_size_mb=5
"""

import hydra
import lightning as L
from hydra.utils import instantiate
from torch.utils.data import DataLoader
from towers import pairs

from lightning_ddpx import DDPXStrategy


@hydra.main(version_base="1.3", config_path="configs", config_name="train")
def main(config):
    L.seed_everything(config.seed)
    train, val = (DataLoader(pairs(count), config.batch_size) for count in (512, 101))
    model, trainer = instantiate(config.model), instantiate(config.trainer)
    trainer.fit(model, train, val)
    if trainer.is_global_zero:
        if isinstance(strategy := trainer.strategy, DDPXStrategy):
            print(f"{type(model.loss).__name__} on {trainer.world_size} ranks over {strategy.resolved_backend}")
            print(f"bucket_size_mb={strategy.bucket_size_mb:g} broadcast_buffers={strategy.broadcast_buffers}")
        print(f"val_recall_at_1: {trainer.callback_metrics['val_recall_at_1']:.4f}")


if __name__ == "__main__":
    main()
