"""Trains one run for each point of a grid of settings, locally or on Slurm."""
