"""Lightning's `Trainer`, as `pytorch_lightning` and as `lightning.pytorch`."""
