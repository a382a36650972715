"""How much a marked image was resized. A repeating tile shows in the spectrum as a grid of peaks, and resizing
stretches the grid."""

import math

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from srdw_fast.hidden.codec.colour import from_bytes
from srdw_fast.hidden.codec.tiles import TILE, detail_and_weight
from srdw_fast.hidden.images import to_image

SMALLEST, LARGEST = 0.4, 2.5
_MIN_SIDE = 48
_WINDOW = 384
_HARMONICS = 5
_CANDIDATES = 3
_MIN_EVIDENCE = 8.0


def _centre(pixels: Tensor, side: int) -> Tensor:
    top, left = (max(0, (size - side) // 2) for size in pixels.shape[1:])
    return pixels[:, top : top + side, left : left + side]


def _peaks(pixels: Tensor) -> Tensor:
    """How far each frequency stands above those around it, as z-scores: [size, size / 2 + 1]."""
    detail, weight = detail_and_weight(from_bytes(pixels[None]))
    size = 2 * TILE * math.ceil(max(pixels.shape[1:]) / TILE)
    spectrum = torch.view_as_real(torch.fft.rfft2(detail * weight.sqrt(), (size, size)))
    power = spectrum[..., 0].square() + spectrum[..., 1].square() + 1e-6
    around = F.interpolate(F.avg_pool2d(power.log(), TILE, ceil_mode=True), scale_factor=TILE, mode="bilinear")
    peaks = torch.log1p(power / around[..., : power.shape[-1]].exp() / 8).sum(1)[0]
    return (peaks - peaks.mean()) / peaks.std().clamp(min=1e-6)


def likely_scales(pixels: Tensor) -> list[float]:
    """Up to three factors by which uint8 [3, H, W] may have been resized, the likeliest first."""
    if min(pixels.shape[1:]) < _MIN_SIDE:
        return []
    window = _centre(pixels, _WINDOW)
    peaks = _peaks(window)
    size = len(peaks)

    steps = torch.arange(-_HARMONICS, _HARMONICS + 1.0)
    grid = torch.cartesian_prod(steps, steps[steps > 0])
    grid = grid[grid[:, 0] != 0]  # Horizons and walls crowd the axes.
    count = 2 * size
    scales = torch.logspace(math.log10(SMALLEST), math.log10(LARGEST), count)
    frequencies = grid / (TILE * scales[:, None, None])
    visible = (frequencies.abs() < 0.48).all(2)
    bins = (frequencies * size).round().long()
    heights = peaks[bins[..., 0] % size, bins[..., 1].clamp(max=size // 2)]
    evidence = (heights * visible).sum(1) / visible.sum(1).sqrt()

    found: list[float] = []
    while len(found) < _CANDIDATES and (top := evidence.max()) >= _MIN_EVIDENCE:
        near = (scales / scales[evidence.argmax()]).log().abs() < 0.03
        weights = (evidence - 0.8 * top).clamp(min=0) * near
        found.append(float((scales * weights).sum() / weights.sum()))
        evidence[near] = 0
    return found


def undo_scale(pixels: Tensor, scale: float) -> Image.Image:
    """The centre of the image at its size when marked. Farther out, a small error in the scale would add up."""
    image = to_image(_centre(pixels, _WINDOW))
    width, height = (math.floor(side / scale) for side in image.size)
    box = (0, 0, min(width * scale, image.width), min(height * scale, image.height))
    return image.resize((width, height), Image.Resampling.BICUBIC, box)
