"""The run directory, its checkpoints, and a trained run as an object."""
