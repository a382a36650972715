"""OOD-guided data augmentation (SRDW 4.1): a pool of synthetic samples, split in three by their likelihood gap."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from srdw_fast.srdw.samples.vae import likelihood_gap, thumbnails, train_vae
from srdw_fast.vision.pixels import Images

TILE_CELLS = 4
GREYNESS = 0.6
"""How far a texture leans towards grey. JPEG discards fine colour detail."""


class Group(IntEnum):
    """Eq. 10's labels."""

    AVAILABLE = 0
    KEY = 1
    USELESS = 2


@dataclass(frozen=True)
class Pool:
    thumbnails: Tensor
    gaps: Tensor
    groups: Tensor
    size: tuple[int, int]

    def pixels(self, group: Group, limit: int | None = None) -> Tensor:
        """A group's samples as uint8 at the model's size. The pool's order is random, so `limit` is a fair draw."""
        images = F.interpolate(self.thumbnails[self.groups == group][:limit], self.size, mode="bicubic")
        return (images * 255).round().clamp(0, 255).byte()


def split(gaps: Tensor, thresholds: tuple[float, float]) -> Tensor:
    """Eq. 10 on the gaps' ranks, which run up to 1: the thresholds then mean the same for every dataset."""
    ranks = (gaps.argsort(stable=True).argsort() + 1).double() / len(gaps)
    return (ranks > thresholds[0]).long() + (ranks > thresholds[1])


def generate_pool(
    source: Images, target: Images | None, count: int, thresholds: tuple[float, float], steps: int, device: torch.device
) -> Pool:
    """Decode blends of two images' latents into either domain, from plain reconstructions to far extrapolations."""
    given = [source] if target is None else [source, target]
    domains = [(thumbnails(images.pixels.to(device)), images.labels.to(device)) for images in given]
    vae = train_vae(domains, steps)

    def latents() -> Tensor:
        share = -(-count // len(domains))
        means = [
            vae.encode(images[torch.randint(len(images), (share,))], torch.full((share,), domain, device=device))[0]
            for domain, (images, _) in enumerate(domains)
        ]
        return torch.cat(means)[torch.randperm(share * len(domains))[:count]]

    blend = torch.rand(count, 1, device=device) * 2 - 1
    decoded_as = torch.randint(len(domains), (count,), device=device)
    images = vae.decode(latents() + blend * latents(), decoded_as)
    gaps = likelihood_gap(vae, images, decoded_as, steps // 4)
    return Pool(images.cpu(), gaps.cpu(), split(gaps, thresholds).cpu(), source.format.shape[1:])


def composites(images: Tensor, answers: Tensor, count: int) -> Tensor:
    """Each joins the left half of one real image to the right half of another, of another class where there is one."""
    left = torch.randint(len(images), (count,))
    right = (torch.rand(count, len(images)) + (answers[left, None] != answers)).argmax(1)
    middle = images.shape[3] // 2
    return torch.cat([images[left][..., :middle], images[right][..., middle:]], dim=3)


def grain_of(height: int, width: int) -> int:
    """The finest detail, in pixels, that a key sample relies on. Resizing and JPEG spoil what is finer."""
    return max(2, min(height, width) // 56)


def add_texture(pixels: Tensor, amplitude: float, secret: np.random.Generator) -> Tensor:
    """Give each image its own random tile, `amplitude` levels RMS.

    A VAE's outputs are smooth, and a classifier's deep features hardly tell one smooth image from another.
    """
    count, channels, height, width = pixels.shape
    grain = grain_of(height, width)
    period = grain * TILE_CELLS
    tiles = torch.from_numpy(secret.standard_normal((count, channels, TILE_CELLS, TILE_CELLS), np.float32))
    tiles = tiles.lerp(tiles[:, :1].expand_as(tiles), GREYNESS)
    tiles = tiles.repeat(1, 1, height // period + 2, width // period + 2)
    texture = F.interpolate(tiles, scale_factor=grain, mode="bicubic")[:, :, grain:, grain:][:, :, :height, :width]
    texture = texture - texture.mean((2, 3), keepdim=True)
    texture = texture * amplitude / texture.std((1, 2, 3), keepdim=True)
    # Keep clear of black and white, where half of the texture would be clipped.
    room = min(1.5 * amplitude, 64)
    return (room + pixels * (1 - 2 * room / 255) + texture).round().clamp(0, 255).byte()
