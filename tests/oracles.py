"""Helpers that evaluate a module's losses at fixed weights and with reproducible noise."""

import torch
from fixtures import build_module

from ebpo.learner.batch import Batch, get_columns
from ebpo.learner.block import read_metrics

_randn, _rand = torch.randn, torch.rand


def sample_normal(*shape):
    """Return the same sample for the same shape."""
    return _randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def sample_uniform(*shape):
    return _rand(shape, generator=torch.Generator().manual_seed(sum(shape)))


def build_frozen_module(monkeypatch, name, stage="agent", **settings):
    """Return a module whose optimizers are disabled, and one batch as a TensorDict and a Batch."""
    module = build_module(name, stage=stage, **({"algorithm.batch_size": 64} | settings))
    with torch.no_grad():
        for weight in module.parameters():  # so that no target network equals its source
            weight += 0.1 * torch.randn_like(weight)
        block = module.sample(1)
    if ("next", "terminated") in block:
        block["next", "terminated"][..., ::5, :] = True  # the dataset has few terminations
    monkeypatch.setattr("ebpo.learner.optim.adam.Adam.step", lambda *_: None)
    monkeypatch.setattr("ebpo.nets.target.TargetNetwork.soft_update", lambda *_: None)
    monkeypatch.setattr(torch, "randn", lambda shape, **_: sample_normal(*shape))
    monkeypatch.setattr(torch, "rand", lambda shape, **_: sample_uniform(*shape))
    return module, block[0], Batch(**get_columns(block[0]))


def train_block(module):
    """Perform one block of updates without a Trainer, and return its metrics."""
    module.train_block()
    return module.block_metrics


def train_on_batches(module, batches):
    """Perform one update per batch of [updates, ..., batch], and return the mean metrics."""
    return read_metrics(module.executor.update(module.completed_updates, get_columns(batches)))


def assert_losses(module, batch, phase=0, **expected):
    metrics = module(batch, phase)
    for name, value in expected.items():
        torch.testing.assert_close(metrics[f"{name}_loss"], value.detach(), rtol=1e-4, atol=1e-5)
