"""Models of the behavior policy, which baselines pretrain and then freeze."""

from dataclasses import dataclass
from typing import Any, ClassVar

from tensordict import TensorDictBase
from torch import Tensor, nn

from ebpo.config.fields import define_update_count, setting
from ebpo.config.schema import LearnerConfig
from ebpo.data.spec import Spec
from ebpo.learner import Batch, Learner, Stage
from ebpo.learner.batch import get_columns
from ebpo.losses import compute_bc_loss
from ebpo.nets.actors import DeterministicActor, MixtureActor, TanhGaussianActor
from ebpo.nets.mlp import concat_features
from ebpo.nets.multiplier import LagrangeMultiplier
from ebpo.nets.vae import VAE


@dataclass
class BehaviorConfig(LearnerConfig):
    updates: int | None = define_update_count(
        "Updates of the behavior model", ratio=0.3, max_updates=300_000
    )
    hidden: list[int] = setting(lambda: [256, 256], "Hidden layer widths", low=1)
    lr: float = setting(1e-3, "Learning rate, which decays linearly to zero")


@dataclass
class AutoencoderConfig(BehaviorConfig):
    latent: int | None = setting(None, "Latent size; by default twice the action's", low=1)
    kl_weight: float = setting(0.5, "Weight of the KL term")


class BehaviorModule(Learner):
    """Fit a network to the dataset's actions, by default by maximum likelihood."""

    network_class: Any
    schema: ClassVar[Any] = BehaviorConfig
    section, stage_name = "algorithm.behaviour", "behaviour"

    @classmethod
    def make_stage(cls, config: Any) -> Stage:
        return Stage(cls, config.algorithm.behaviour, config.algorithm.behaviour.updates)

    def __init__(self, spec: Spec, **options: Any) -> None:
        super().__init__(spec, **options)
        self.net = self.build_network(spec.observation_size, spec.action_size)
        self.add_optimizer("behaviour", self.net, self.config.lr)

    def build_network(self, observation_size: int, action_size: int) -> Any:
        return self.network_class(observation_size, action_size, self.config.hidden)

    def compute_loss(self, batch: Batch) -> Tensor:
        return -self.net.log_prob(batch.observation, batch.action).mean()

    def update(self, batch: Batch, phase: int) -> None:
        self.minimise("behaviour", self.compute_loss(batch), rate=1 - self.progress)

    def compute_validation_metrics(self, transitions: TensorDictBase) -> dict[str, Tensor]:
        batch = Batch(**get_columns(transitions))
        return {"loss": self.compute_loss(batch)}

    def get_network(self) -> nn.Module:
        return self.net


class DeterministicBehaviorModule(BehaviorModule):
    network_class = DeterministicActor

    def compute_loss(self, batch: Batch) -> Tensor:
        return compute_bc_loss(self.net(batch.observation), batch.action)


class GaussianBehaviorModule(BehaviorModule):
    network_class = TanhGaussianActor


class MixtureBehaviorModule(BehaviorModule):
    """Constrain the entropy to at least −1 per dimension, so that the tails stay smooth."""

    network_class = MixtureActor

    def __init__(self, spec: Spec, **options: Any) -> None:
        super().__init__(spec, **options)
        self.temperature = LagrangeMultiplier(0.1)
        self.add_optimizer("temperature", self.temperature, self.config.lr)

    def update(self, batch: Batch, phase: int) -> None:
        entropy = self.net.estimate_entropy(batch.observation)
        violation = -self.spec.action_size - entropy
        self.minimise("temperature", self.temperature.compute_loss(violation))
        loss = self.compute_loss(batch) - self.temperature() * entropy.mean()
        self.minimise("behaviour", loss, rate=1 - self.progress)


class ActionVAEModule(BehaviorModule):
    """Reconstruct the action, conditioned on the observation."""

    schema = AutoencoderConfig

    def build_network(self, observation_size: int, action_size: int) -> nn.Module:
        latent_size = self.config.latent or 2 * action_size
        return VAE(action_size, observation_size, self.config.hidden, latent_size)

    def compute_loss(self, batch: Batch) -> Tensor:
        return self.net.compute_loss(
            batch.action, batch.observation, kl_weight=self.config.kl_weight
        )


class StateActionVAEModule(BehaviorModule):
    """Reconstruct the concatenated observation and action."""

    schema = AutoencoderConfig

    def build_network(self, observation_size: int, action_size: int) -> nn.Module:
        latent_size = self.config.latent or 2 * action_size
        return VAE(observation_size + action_size, 0, self.config.hidden, latent_size)

    def compute_loss(self, batch: Batch) -> Tensor:
        pairs = concat_features(batch.observation, batch.action)
        return self.net.compute_loss(pairs, kl_weight=self.config.kl_weight)
