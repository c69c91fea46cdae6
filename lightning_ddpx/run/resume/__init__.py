"""What a checkpoint needs so that a fit goes on with its next batch, and how loaders are taken back there."""
