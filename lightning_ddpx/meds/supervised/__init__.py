"""From embeddings and labels to a calibrated model, and its scores beside baselines."""
