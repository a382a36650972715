"""JPEG's colour space and PSNR, for batches of RGB images in [-1, 1] with shape [N, 3, H, W]."""

from functools import cache

import torch
from torch import Tensor

LEVEL = 2 / 255
"""One 8-bit step in the networks' range."""

TO_YCBCR = torch.tensor([[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]])
_TO_RGB = torch.linalg.inv(TO_YCBCR).contiguous()


@cache
def _matrices(device: torch.device, dtype: torch.dtype) -> Tensor:
    """The rows of both matrices. They are kept on each device, since an upload makes the host wait for it."""
    with torch.inference_mode(False):
        return torch.cat([TO_YCBCR, _TO_RGB]).to(device, dtype)


def _mix(which: slice, images: Tensor) -> Tensor:
    matrices = _matrices.__wrapped__ if torch.compiler.is_compiling() else _matrices  # A trace's tensors hold nothing.
    rows = matrices(images.device, images.dtype)[which].expand(len(images), -1, -1)
    return torch.bmm(rows, images.flatten(2)).unflatten(2, images.shape[2:])


def to_ycbcr(images: Tensor) -> Tensor:
    return _mix(slice(0, 3), images)


def to_rgb(planes: Tensor) -> Tensor:
    return _mix(slice(3, 6), planes)


def luma(images: Tensor) -> Tensor:
    return _mix(slice(0, 1), images)


def from_bytes(pixels: Tensor) -> Tensor:
    return pixels.to(torch.float32, memory_format=torch.contiguous_format).mul_(LEVEL).sub_(1)


def to_bytes(images: Tensor) -> Tensor:
    return images.add(1).div_(LEVEL).round_().clamp_(0, 255).to(torch.uint8)


def quantise(images: Tensor) -> Tensor:
    """Clip and round as an 8-bit file does. The gradient passes through the rounding."""
    clipped = images.clamp(-1, 1)
    with torch.no_grad():
        error = clipped.add(1).div_(LEVEL).round_().mul_(LEVEL).sub_(1).sub_(clipped)
    return clipped + error


def psnr(change: Tensor) -> Tensor:
    """The PSNR in dB that this change gives each image."""
    return 10 * torch.log10(4 / change.square().mean((1, 2, 3)))


def rms_at(decibels: float) -> float:
    """The RMS change that gives this PSNR."""
    return 2 * 10 ** (-decibels / 20)
