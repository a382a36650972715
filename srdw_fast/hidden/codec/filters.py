"""Separable blurs. Near a border, each averages the pixels that exist."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _sum_5x5(images: Tensor) -> Tensor:
    total = F.pad(images, (2, 2, 2, 2))
    for axis in (-2, -1):
        size = images.shape[axis]
        pairs = total.narrow(axis, 0, size + 2) + total.narrow(axis, 1, size + 2)
        total = (pairs.narrow(axis, 0, size) + pairs.narrow(axis, 2, size)).add_(total.narrow(axis, 4, size))
    return total


class _BoxSum(torch.autograd.Function):
    """The sum is its own adjoint, which spares autograd a zero-filled copy for every slice."""

    @staticmethod
    def forward(ctx: Any, images: Tensor) -> Tensor:
        return _sum_5x5(images)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _sum_5x5(gradient)


def box_blur(images: Tensor) -> Tensor:
    """The mean of each 5 x 5 neighbourhood."""
    return _BoxSum.apply(images) / _sum_5x5(images.new_ones(images.shape[-2:]))


def gaussian_blur(images: Tensor, sigma: float, radius: int) -> Tensor:
    """Two matrix products, which at training sizes beat a three-channel convolution."""

    def band(size: int) -> Tensor:
        position = torch.arange(size, device=images.device, dtype=images.dtype)
        distance = (position[:, None] - position).abs()
        weights = torch.exp(-0.5 * (distance.clamp(max=radius) / sigma).square()) * (distance <= radius)
        return weights / weights.sum(1, keepdim=True)

    return band(images.shape[-2]) @ (images @ band(images.shape[-1]).T)
