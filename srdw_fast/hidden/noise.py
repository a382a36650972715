"""The noise layers: distortions between encoder and decoder that a gradient can pass through.

    noised = Cropout(area=(0.3, 0.5))(marked, cover)

A pair of numbers is a range, sampled once per call from torch's generator. Images are RGB in [-1, 1].
"""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from srdw_fast.hidden.codec.colour import LEVEL
from srdw_fast.hidden.codec.filters import gaussian_blur
from srdw_fast.hidden.training.jpeg import jpeg_drop, jpeg_mask, jpeg_quantise

Range = tuple[float, float]


class Noise(Protocol):
    """Any callable from a batch of marked images and their covers to distorted images."""

    def __call__(self, marked: Tensor, cover: Tensor, /) -> Tensor: ...


def _sample(bounds: Range) -> float:
    return bounds[0] + (bounds[1] - bounds[0]) * float(torch.rand(()))


def random_region(images: Tensor, area: float) -> tuple[slice, ...]:
    """An index for a rectangle, shaped like the images, that covers this share of them."""
    region = [slice(None), slice(None)]
    for size in images.shape[-2:]:
        length = max(1, round(size * math.sqrt(area)))
        start = int(torch.randint(size - length + 1, ()))
        region.append(slice(start, start + length))
    return tuple(region)


@dataclass(frozen=True)
class Identity:
    """Changes nothing."""

    def __call__(self, marked: Tensor, cover: Tensor) -> Tensor:
        return marked


@dataclass(frozen=True)
class Dropout:
    """Keep this share of the marked pixels, and take the rest from the cover."""

    keep: Range = (0.3, 0.3)  # the share of the pixels

    def __call__(self, marked: Tensor, cover: Tensor) -> Tensor:
        return torch.where(torch.rand_like(marked[:, :1]) < _sample(self.keep), marked, cover)


@dataclass(frozen=True)
class Cropout:
    """Keep one rectangle of the marked image, and take the rest from the cover."""

    area: Range = (0.3, 0.3)  # the rectangle's share of the image

    def __call__(self, marked: Tensor, cover: Tensor) -> Tensor:
        region = random_region(marked, _sample(self.area))
        mixed = cover.clone()
        mixed[region] = marked[region]
        return mixed


@dataclass(frozen=True)
class Crop:
    """Keep one rectangle and nothing else."""

    area: Range = (0.035, 0.035)  # the rectangle's share of the image

    def __call__(self, marked: Tensor, cover: Tensor) -> Tensor:
        return marked[random_region(marked, _sample(self.area))]


@dataclass(frozen=True)
class Blur:
    """A Gaussian blur. Libraries cut the kernel off at different widths, so its `reach`, in sigmas, varies too."""

    sigma: Range = (2, 2)  # in pixels
    reach: Range = (3, 3)  # the kernel's radius, in sigmas

    def __call__(self, marked: Tensor, cover: Tensor) -> Tensor:
        sigma = _sample(self.sigma)
        return gaussian_blur(marked, sigma, round(sigma * _sample(self.reach)))


@dataclass(frozen=True)
class GaussianNoise:
    """Add noise whose `sigma` is counted in 8-bit levels."""

    sigma: Range = (10, 10)  # its standard deviation

    def __call__(self, marked: Tensor, cover: Tensor) -> Tensor:
        return marked.add(torch.randn_like(marked), alpha=_sample(self.sigma) * LEVEL)


@dataclass(frozen=True)
class Resize:
    """Scale the image, and with `restore` scale it back."""

    scale: Range = (0.5, 0.8)  # the factor for both sides
    restore: bool = False  # whether the image gets its old size again

    def __call__(self, marked: Tensor, cover: Tensor) -> Tensor:
        scale = _sample(self.scale)
        size = [max(1, round(side * scale)) for side in marked.shape[-2:]]
        resized = F.interpolate(marked, size, mode="bilinear", antialias=True)
        return F.interpolate(resized, marked.shape[-2:], mode="bilinear") if self.restore else resized


@dataclass(frozen=True)
class Chain:
    """One layer after another. Only the first can take pixels from the cover."""

    first: Noise  # is given the marked image
    second: Noise  # is given the first one's result

    def __call__(self, marked: Tensor, cover: Tensor) -> Tensor:
        between = self.first(marked, cover)
        return self.second(between, between)


@dataclass(frozen=True)
class JpegMask:
    """Zeroes the high frequencies of each 8 x 8 block."""

    def __call__(self, marked: Tensor, cover: Tensor) -> Tensor:
        return jpeg_mask(marked)


@dataclass(frozen=True)
class JpegDrop:
    """Zeroes random frequencies of each 8 x 8 block, more often those that JPEG rounds coarsely."""

    def __call__(self, marked: Tensor, cover: Tensor) -> Tensor:
        return jpeg_drop(marked)


@dataclass(frozen=True)
class Jpeg:
    """JPEG with chroma subsampling and real quantisation. With `shift`, a few rows and columns are cut off first."""

    quality: Range = (50, 50)  # on libjpeg's scale of 1 to 100
    shift: bool = False  # whether the grid of blocks moves

    def __call__(self, marked: Tensor, cover: Tensor) -> Tensor:
        if self.shift:
            top, left = torch.randint(8, (2,)).tolist()
            marked = marked[:, :, top:, left:]
        return jpeg_quantise(marked, round(_sample(self.quality)))
