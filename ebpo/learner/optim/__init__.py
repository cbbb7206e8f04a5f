"""Optimizers written as tensor arithmetic, which is traced into the compiled update."""
