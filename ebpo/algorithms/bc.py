"""Behavior cloning: minimize (π(s) − a)², which estimates the behavior policy's mean action."""

from dataclasses import dataclass
from typing import Any

from ebpo.algorithms.agent import Agent
from ebpo.algorithms.registry import register
from ebpo.config.fields import setting
from ebpo.config.schema import AlgorithmConfig
from ebpo.data.spec import Spec
from ebpo.learner import Batch
from ebpo.losses import compute_bc_loss
from ebpo.nets.actors import DeterministicActor


@dataclass
class BCConfig(AlgorithmConfig):
    hidden: list[int] = setting(lambda: [256, 256], "Hidden layer widths", low=1)
    actor_lr: float = setting(3e-4, "Learning rate, with cosine decay")


@register("bc")
class BC(Agent):
    schema = BCConfig
    min_updates_to_compile = 20_000  # an update is so short that compiling saves little

    def __init__(self, spec: Spec, **options: Any) -> None:
        super().__init__(spec, **options)
        self.actor = DeterministicActor(*self.sizes, self.config.hidden)
        self.add_optimizer("actor", self.actor, self.config.actor_lr)

    def update(self, batch: Batch, phase: int) -> None:
        loss = compute_bc_loss(self.actor(batch.observation), batch.action)
        self.minimise("actor", loss, self.cosine_decay)
