"""Keep key samples no rougher than real images, in brightness and in colour, since a service can measure that."""

import torch
from torch import Tensor

SHARE_OF_REAL = 0.95
"""The share of real images that are smoother than the roughest key sample."""
LEAST_BRIGHTNESS = 10.0
"""An ordinary photograph's roughness. Images that are smoother still would leave a key sample nothing to be told by."""
GREY_MULTIPLE = 2.0
"""Without colour, key samples as smooth as real images cost the model half as many predictions again."""
MEASURED_IMAGES = 400


def roughness(pixels: Tensor) -> Tensor:
    """[images, 2]: the mean step between neighbouring pixels, in levels, of the brightness and of the colour."""
    return torch.stack([_mean_step(part) for part in _split(pixels.float())], dim=1)


def roughness_limits(real: Tensor, multiple: float) -> Tensor:
    """For `smoothed`. `real` holds pixels in random order."""
    limits = torch.cat([roughness(batch) for batch in real[:MEASURED_IMAGES].split(16)]).quantile(SHARE_OF_REAL, dim=0)
    multiple *= 1 if limits[1] else GREY_MULTIPLE  # Grey images often come in three channels.
    return multiple * limits.clamp_min(torch.tensor([LEAST_BRIGHTNESS, 0]))


def smoothed(pixels: Tensor, limits: Tensor) -> Tensor:
    """The contrast of the brightness, and of the colour, each lowered until it is within its limit. Differentiable."""
    result = pixels.new_zeros(())
    for part, limit in zip(_split(pixels), limits, strict=True):
        mean, share = part.mean((2, 3), keepdim=True), (limit / _mean_step(part).clamp_min(1e-3)).clamp_max(1)
        result = result + mean + (part - mean) * share.view(-1, 1, 1, 1)
    return result


def _split(pixels: Tensor) -> tuple[Tensor, Tensor]:
    brightness = pixels.mean(1, keepdim=True)
    return brightness, pixels - brightness


def _mean_step(images: Tensor) -> Tensor:
    return (images.diff(dim=2).abs().mean((1, 2, 3)) + images.diff(dim=3).abs().mean((1, 2, 3))) / 2
