"""A variational autoencoder, optionally conditioned on the observation."""

from collections.abc import Sequence

from torch import Tensor, nn

from ebpo.nets.mlp import MLP
from ebpo.nets.shard import normal_like

LATENT_CLIP = 0.5  # keeps sampled actions near the mode


class VAE(nn.Module):
    """With a condition, the VAE models actions, so its output is squashed to [−1, 1]."""

    def __init__(
        self, size: int, condition_size: int, hidden: Sequence[int], latent_size: int
    ) -> None:
        super().__init__()
        self.latent_size = latent_size
        self.encoder = MLP(size + condition_size, hidden, 2 * latent_size)
        self.decoder = MLP(latent_size + condition_size, hidden, size)

    def forward(self, value: Tensor, *condition: Tensor) -> Tensor:
        """Return the reconstruction from the latent mean."""
        return self.decode(self.encode(value, *condition)[0], *condition)

    def encode(self, value: Tensor, *condition: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.encoder(value, *condition).chunk(2, dim=-1)
        return mean, log_std.clamp(-4, 15)

    def decode(self, latent: Tensor, *condition: Tensor) -> Tensor:
        output = self.decoder(latent, *condition)
        return output.tanh() if condition else output

    def compute_loss(self, value: Tensor, *condition: Tensor, kl_weight: float = 0.5) -> Tensor:
        """Return the mean squared error plus the weighted mean KL divergence from N(0, I)."""
        mean, log_std = self.encode(value, *condition)
        reconstruction = self.decode(mean + log_std.exp() * normal_like(mean), *condition)
        divergence = (mean.square() + (2 * log_std).exp() - 1) / 2 - log_std
        return (reconstruction - value).square().mean() + kl_weight * divergence.mean()

    def sample_latents(self, observation: Tensor, count: int) -> Tensor:
        """Return clipped samples from the prior: [count, batch, latent]."""
        template = observation[..., :1].expand(count, -1, self.latent_size)
        return normal_like(template).clamp(-LATENT_CLIP, LATENT_CLIP)
