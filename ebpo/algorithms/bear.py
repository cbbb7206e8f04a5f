"""Bootstrapping error accumulation reduction (Kumar et al., 2019, arXiv 1906.00949).

    V′ = max over a′ ~ π of λ·min Q̄(s′, a′) + (1 − λ)·max Q̄(s′, a′)
    actor: η·MMD(π(·|s), VAE(·|s)) − min Q(s, a)
    η is the Lagrange multiplier of an upper bound on the MMD, which is computed before the tanh

During a warm-up the actor ignores Q. The deployed policy selects the sample that maximizes Q₁.
"""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from ebpo.algorithms.bcq import VAEActorCritic, VAEActorCriticConfig
from ebpo.algorithms.registry import register
from ebpo.config.fields import define_update_count, setting
from ebpo.data.spec import Spec
from ebpo.learner import Batch
from ebpo.losses import compute_best_candidate_value
from ebpo.nets.actors import TanhGaussianActor
from ebpo.nets.multiplier import LagrangeMultiplier


@dataclass
class BEARConfig(VAEActorCriticConfig):
    candidates: int = 4
    kernel: Literal["laplacian", "gaussian"] = setting("laplacian", "The MMD's kernel")
    bandwidth: float = setting(20.0, "σ, in k = exp(−distance / 2σ)", low=1e-6)
    mmd_samples: int = setting(4, "Samples per distribution in the MMD", low=1)
    mmd_budget: float = setting(0.15, "Upper bound on the MMD")
    multiplier_lr: float = setting(1e-3, "η's learning rate")
    warmup: int | None = define_update_count(
        "Updates in which the actor ignores Q", ratio=0.04, max_updates=40_000, low=0
    )


@register("bear")
class BEAR(VAEActorCritic):
    schema = BEARConfig

    acting_noise: Tensor  # sampled once, so that the deployed policy is deterministic

    def __init__(self, spec: Spec, **options: Any) -> None:
        super().__init__(spec, **options)
        config = self.config
        self.actor = TanhGaussianActor(*self.sizes, config.hidden)
        self.multiplier = LagrangeMultiplier(1.0)
        noise = torch.randn(config.acting_candidates, 1, spec.action_size)
        self.register_buffer("acting_noise", noise)
        self.add_optimizer("actor", self.actor, config.actor_lr)
        self.add_optimizer("multiplier", self.multiplier, config.multiplier_lr)

    def update(self, batch: Batch, phase: int) -> None:
        config, observation = self.config, batch.observation
        self.minimise("vae", self.vae.compute_loss(batch.action, observation))
        self.minimise("critic", self.critic_loss(batch))
        with torch.no_grad():
            latents = self.vae.sample_latents(observation, config.mmd_samples)
            behavior_samples = self.vae.decoder(latents, observation)
        samples, _ = self.actor.sample_pre_tanh(observation, config.mmd_samples)
        violation = self.compute_mmd(behavior_samples, samples) - config.mmd_budget
        value = self.critic(observation, samples[0].tanh()).amin(0) * (self.clock >= config.warmup)
        self.minimise("actor", (self.multiplier() * violation - value).mean())
        self.minimise("multiplier", self.multiplier.compute_loss(violation))
        with torch.no_grad():
            self.multiplier.log.clamp_(-5, 10)
        self.target_critic.soft_update(self.critic)

    def compute_mmd(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the MMD [batch, 1] between two sets of actions [samples, batch, action]."""
        within = self.compute_mean_kernel(first, first) + self.compute_mean_kernel(second, second)
        return ((within - 2 * self.compute_mean_kernel(first, second)).relu() + 1e-6).sqrt()

    def compute_mean_kernel(self, first: Tensor, second: Tensor) -> Tensor:
        difference = first[:, None] - second
        distance = difference.abs() if self.config.kernel == "laplacian" else difference.square()
        return (-distance.sum(-1, keepdim=True) / (2 * self.config.bandwidth)).exp().mean((0, 1))

    def compute_next_value(self, batch: Batch) -> Tensor:
        actions, _ = self.actor.sample(batch.next_observation, self.config.candidates)
        values = self.target_critic(batch.next_observation, actions)
        return compute_best_candidate_value(values, self.config.pessimism)

    def act(self, observation: Tensor) -> Tensor:
        mean, log_std = self.actor.compute_distribution(observation)
        return self.select_best_action(
            observation, (mean + log_std.exp() * self.acting_noise).tanh()
        )
