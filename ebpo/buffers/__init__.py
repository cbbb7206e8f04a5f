"""TorchRL samplers, the model buffer and the LightningDataModule."""
