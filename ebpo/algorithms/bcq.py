"""Batch-constrained Q-learning (Fujimoto et al., 2019, arXiv 1812.02900).

A conditional VAE generates candidate actions, and the model ξ perturbs each by at most Φ.

    V′ = max over candidates of λ·min Q̄(s′, ξ̄(a′)) + (1 − λ)·max Q̄(s′, ξ̄(a′))
    ξ: −Q₁(s, ξ(s, a)),  a from the VAE

The deployed policy selects the perturbed candidate that maximizes Q₁.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ebpo.algorithms.agent import ActorCritic, ActorCriticConfig
from ebpo.algorithms.registry import register
from ebpo.config.fields import setting
from ebpo.data.spec import Spec
from ebpo.learner import Batch
from ebpo.losses import compute_best_candidate_value, select_best_candidate
from ebpo.nets.mlp import MLP
from ebpo.nets.target import TargetNetwork
from ebpo.nets.vae import LATENT_CLIP, VAE


@dataclass
class VAEActorCriticConfig(ActorCriticConfig):
    vae_hidden: list[int] = setting(lambda: [256, 256], "The VAE's hidden layer widths", low=1)
    vae_lr: float = setting(1e-3, "The VAE's learning rate")
    candidates: int = setting(10, "Candidate actions in the critics' target", low=1)
    acting_candidates: int = setting(100, "Candidate actions of the deployed policy", low=1)
    pessimism: float = setting(0.75, "λ, the weight of the minimum over critics", high=1)


@dataclass
class BCQConfig(VAEActorCriticConfig):
    batch_size: int = 100
    actor_lr: float = 1e-3
    critic_lr: float = 1e-3
    nudge: float = setting(0.2, "Φ, the maximum perturbation, where actions span [−1, 1]")


class VAEActorCritic(ActorCritic):
    """Model the dataset's actions with a VAE, and select the best of several candidates."""

    def __init__(self, spec: Spec, **options: Any) -> None:
        super().__init__(spec, **options)
        observation_size, action_size = self.sizes
        self.vae = VAE(action_size, observation_size, self.config.vae_hidden, 2 * action_size)
        self.add_optimizer("vae", self.vae, self.config.vae_lr)

    def select_best_action(self, observation: Tensor, actions: Tensor) -> Tensor:
        """Return the action that maximizes Q₁, in float64 so that rounding does not decide."""
        values = self.critic.forward_member(0, observation.double(), actions.double())
        return select_best_candidate(actions, values)


@register("bcq")
class BCQ(VAEActorCritic):
    schema = BCQConfig

    acting_latents: Tensor  # sampled once, so that the deployed policy is deterministic

    def __init__(self, spec: Spec, **options: Any) -> None:
        super().__init__(spec, **options)
        config = self.config
        self.actor = MLP(sum(self.sizes), config.hidden, spec.action_size)
        self.target_actor = TargetNetwork(self.actor, config.target_rate)
        latents = torch.randn(config.acting_candidates, 1, self.vae.latent_size)
        self.register_buffer("acting_latents", latents.clamp(-LATENT_CLIP, LATENT_CLIP))
        self.add_optimizer("actor", self.actor, config.actor_lr)

    def update(self, batch: Batch, phase: int) -> None:
        self.minimise("vae", self.vae.compute_loss(batch.action, batch.observation))
        self.minimise("critic", self.critic_loss(batch))
        self.minimise("actor", self.actor_loss(batch))
        self.target_actor.soft_update(self.actor)
        self.target_critic.soft_update(self.critic)

    def generate_candidates(self, actor: nn.Module, observation: Tensor, latents: Tensor) -> Tensor:
        """Return the decoded actions, perturbed by `actor`: [candidates, batch, action]."""
        action = self.vae.decode(latents, observation).detach()
        return (action + self.config.nudge * actor(observation, action).tanh()).clamp(-1, 1)

    def compute_next_value(self, batch: Batch) -> Tensor:
        latents = self.vae.sample_latents(batch.next_observation, self.config.candidates)
        actions = self.generate_candidates(self.target_actor, batch.next_observation, latents)
        values = self.target_critic(batch.next_observation, actions)
        return compute_best_candidate_value(values, self.config.pessimism)

    def actor_loss(self, batch: Batch) -> Tensor:
        latents = self.vae.sample_latents(batch.observation, 1)
        action = self.generate_candidates(self.actor, batch.observation, latents)
        return -self.critic.forward_member(0, batch.observation, action).mean()

    def act(self, observation: Tensor) -> Tensor:
        actions = self.generate_candidates(self.actor, observation, self.acting_latents)
        return self.select_best_action(observation, actions)
