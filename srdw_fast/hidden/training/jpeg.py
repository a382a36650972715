"""Three differentiable stand-ins for JPEG: HiDDeN's mask and drop, and one that quantises as libjpeg does."""

import io
import math
from collections.abc import Callable
from functools import cache, lru_cache

import torch
import torch.nn.functional as F
from PIL import Image, JpegImagePlugin
from torch import Tensor

from srdw_fast.hidden.codec.colour import LEVEL, to_rgb, to_ycbcr


def quantisation_tables(quality: int) -> Tensor:
    """libjpeg's steps for luma and chroma, shape [2, 8, 8], read from a file that it wrote."""
    file = io.BytesIO()
    Image.new("RGB", (8, 8)).save(file, "JPEG", quality=quality)
    file.seek(0)
    tables = JpegImagePlugin.JpegImageFile(file).quantization
    return torch.tensor([tables[0], tables[1]], dtype=torch.float32).view(2, 8, 8)


@cache
def tables_on(device: torch.device) -> Tensor:
    """The tables of the qualities 0 to 100, in one upload: training draws a new quality at every step."""
    with torch.inference_mode(False):
        return torch.stack([quantisation_tables(quality) for quality in range(101)]).to(device)


@lru_cache(maxsize=16)
def _block_dct(size: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        index = torch.arange(8.0, device=device)
        basis = torch.cos((2 * index + 1) * index[:, None] * math.pi / 16) / 2
        basis[0] /= math.sqrt(2)
        return torch.block_diag(*[basis] * (size // 8))


def _edit_coefficients(planes: Tensor, table: Tensor, edit: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Call `edit` on the 8 x 8 DCT of the planes, with the table repeated over every block."""
    height, width = planes.shape[-2:]
    rows, columns = _block_dct(height, planes.device), _block_dct(width, planes.device)
    edited = edit(rows @ (planes @ columns.T), table.to(planes).tile(height // 8, width // 8))
    return rows.T @ (edited @ columns)


def _in_ycbcr(images: Tensor, transform: Callable[[Tensor], Tensor]) -> Tensor:
    height, width = images.shape[-2:]
    if height % 16 or width % 16:
        images = F.pad(images, (0, -width % 16, 0, -height % 16), mode="replicate")
    return to_rgb(transform(to_ycbcr(images)))[..., :height, :width]


def jpeg_mask(images: Tensor) -> Tensor:
    """JPEG-Mask: keep the lowest 5 x 5 luma and 3 x 3 chroma coefficients of each block."""
    keep = torch.zeros(3, 8, 8, device=images.device)
    keep[0, :5, :5] = keep[1:, :3, :3] = 1
    return _in_ycbcr(images, lambda planes: _edit_coefficients(planes, keep, torch.mul))


def jpeg_drop(images: Tensor) -> Tensor:
    """JPEG-Drop: zero each coefficient with a chance that grows with JPEG's step for it. Block means stay."""
    luma_steps, chroma_steps = tables_on(images.device)[50]
    steps = torch.stack([luma_steps, chroma_steps, chroma_steps])
    chance = steps / steps.max()
    chance[:, 0, 0] = 0

    def drop(coefficients: Tensor, chances: Tensor) -> Tensor:
        return coefficients * (torch.rand_like(coefficients) >= chances)

    return _in_ycbcr(images, lambda planes: _edit_coefficients(planes, chance, drop))


def _round_to(coefficients: Tensor, steps: Tensor) -> Tensor:
    # A straight-through gradient would promise that a small coefficient survives. It fades in the dead zone instead.
    with torch.no_grad():
        ratio = coefficients / steps
        rounded = ratio.round().mul_(steps)
        slope = ratio.square_().mul_(8).clamp_(max=1)
    return rounded + (coefficients - coefficients.detach()) * slope


def jpeg_quantise(images: Tensor, quality: int) -> Tensor:
    """Baseline JPEG with 4:2:0 chroma and real rounding."""
    luma_steps, chroma_steps = tables_on(images.device)[min(max(quality, 0), 100)] * LEVEL

    def compress(planes: Tensor) -> Tensor:
        luma, chroma = planes.split([1, 2], 1)
        centre = LEVEL / 2  # JPEG centres luma on 128, our range on 127.5.
        luma = _edit_coefficients(luma - centre, luma_steps, _round_to) + centre
        chroma = _edit_coefficients(F.avg_pool2d(chroma, 2), chroma_steps, _round_to)
        return torch.cat([luma, F.interpolate(chroma, scale_factor=2, mode="bilinear")], 1)

    return _in_ycbcr(images, compress)
