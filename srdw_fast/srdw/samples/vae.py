"""The domain-conditioned VAE (SRDW Eqs. 5-7) and its likelihood gap (Eqs. 8-9).

It works on 32x32 thumbnails whatever the model's size, so its cost is the same for MNIST and ImageNet.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from srdw_fast import progress
from srdw_fast.ops.precision import autocast
from srdw_fast.vision.datasets import UNLABELLED

SIDE = 32
LATENT = 32
PIXEL_VARIANCE = 0.02
CROSS_DOMAIN_WEIGHT = 0.25
"""A partner from the other domain is only alike, so at full weight these terms pull every output to a class mean."""


def thumbnails(pixels: Tensor) -> Tensor:
    chunks = [
        F.interpolate(chunk.float(), (SIDE, SIDE), mode="bilinear", antialias=True) for chunk in pixels.split(256)
    ]
    return torch.cat(chunks) / 255


class DomainVae(nn.Module):
    """Both halves are told the domain: 0 for the source, 1 for the target."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.down = nn.Sequential(
            *(nn.PixelUnshuffle(4), nn.Conv2d(16 * channels, 32, 1), nn.ReLU()),
            *(nn.Conv2d(32, 64, 3, stride=2, padding=1), nn.ReLU(), nn.Flatten()),
        )
        self.posterior = nn.Linear(64 * 4 * 4, 2 * LATENT)
        self.encoder_domain = nn.Embedding.from_pretrained(torch.zeros(2, 2 * LATENT), freeze=False)
        self.expand = nn.Linear(LATENT, 256)
        self.decoder_domain = nn.Embedding.from_pretrained(torch.zeros(2, 256), freeze=False)
        self.up = nn.Sequential(nn.ReLU(), nn.Linear(256, channels * SIDE**2), nn.Unflatten(1, (-1, SIDE, SIDE)))

    def encode(self, images: Tensor, domains: Tensor) -> tuple[Tensor, Tensor]:
        """The posterior's mean and log variance."""
        with autocast(images.device):
            statistics = self.posterior(self.down(4 * images - 2))
        mean, log_variance = (statistics + self.encoder_domain(domains)).chunk(2, dim=1)
        # Start narrow: at unit variance, the noise drowns the means for the first hundred steps.
        return mean, (log_variance - 4).clamp(-10, 4)

    def decode(self, latents: Tensor, domains: Tensor) -> Tensor:
        with autocast(latents.device):
            return self.up(self.expand(latents) + self.decoder_domain(domains)).float().sigmoid()


def reconstruction_error(decoded: Tensor, images: Tensor) -> Tensor:
    return F.mse_loss(decoded, images, reduction="none").sum((1, 2, 3)) / (2 * PIXEL_VARIANCE)


def divergence(mean: Tensor, log_variance: Tensor) -> Tensor:
    """KL from the standard normal, per sample."""
    return 0.5 * (mean.square() + log_variance.exp() - 1 - log_variance).sum(1)


def partners(means: Tensor, labels: Tensor, other_means: Tensor, other_labels: Tensor) -> Tensor:
    """For each sample, the nearest of the others in latent space: within its class, if they have that class."""
    distances = torch.cdist(means, other_means)
    same_class = (labels[:, None] == other_labels) & (labels[:, None] != UNLABELLED)
    return (distances + ~same_class * (distances.max() + 1)).argmin(1)


def train_vae(domains: list[tuple[Tensor, Tensor]], steps: int, batch: int = 64) -> DomainVae:
    """Eqs. 6-7 on one or two domains of (thumbnails, labels), with the KL term of Eq. 5 kept."""
    device = domains[0][0].device
    vae = DomainVae(domains[0][0].shape[1]).to(device)
    optimiser = torch.optim.Adam(vae.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=steps + 1, cycle_momentum=False)
    which = torch.arange(len(domains), device=device).repeat_interleave(batch)
    for _ in progress.each(range(steps), "training the VAE"):
        picks = [torch.randint(len(images), (batch,), device=device) for images, _ in domains]
        images, labels = (
            torch.cat([domain[i][pick] for domain, pick in zip(domains, picks, strict=True)]) for i in (0, 1)
        )
        mean, log_variance = vae.encode(images, which)
        latents = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        loss = reconstruction_error(vae.decode(latents, which), images) + divergence(mean, log_variance)
        if len(domains) == 2:
            source, target = zip(mean.detach().chunk(2), labels.chunk(2), strict=True)
            paired = torch.cat([batch + partners(*source, *target), partners(*target, *source)])
            loss = loss + CROSS_DOMAIN_WEIGHT * reconstruction_error(vae.decode(latents, 1 - which), images[paired])
        optimiser.zero_grad()
        loss.mean().backward()
        optimiser.step()
        schedule.step()
    return vae.requires_grad_(False)


def likelihood_gap(vae: DomainVae, images: Tensor, domains: Tensor, steps: int = 100) -> Tensor:
    """Eq. 9, as a gain: how far each image's loss falls when its own posterior is refitted to it (Eq. 8).

    The decoder is frozen and the images' losses are independent, so the whole pool is refitted as one batch.
    """
    mean, log_variance = (statistic.clone().requires_grad_() for statistic in vae.encode(images, domains))

    def loss(noise: Tensor) -> Tensor:
        decoded = vae.decode(mean + noise * (log_variance / 2).exp(), domains)
        return reconstruction_error(decoded, images) + divergence(mean, log_variance)

    draws = torch.randn(4, *mean.shape, device=mean.device)

    @torch.no_grad()
    def expected_loss() -> Tensor:
        """The same draws before and after, so that most of the sampling noise cancels."""
        return torch.stack([loss(noise) for noise in (*draws, *-draws)]).mean(0)

    before = expected_loss()
    optimiser = torch.optim.Adam([mean, log_variance], fused=True)
    for step in progress.each(range(steps), "likelihood gap"):
        optimiser.param_groups[0]["lr"] = 0.1 * (1 - step / steps)
        optimiser.zero_grad()
        loss(torch.randn_like(mean)).sum().backward()
        optimiser.step()
    return before - expected_loss()
