"""Builds a Trainer for each stage from callbacks, loggers and a CheckpointIO."""
