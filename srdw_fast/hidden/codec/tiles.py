"""The tiled networks: the mark repeats every 16 pixels, and the decoder reads the mean of the repeats.

Averaging first lifts the mark out of the picture, and leaves the convolutions 256 pixels whatever the image's size.
They wrap around the tile's edges, so it does not matter where a crop began.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from srdw_fast.hidden.codec.colour import LEVEL, TO_YCBCR, from_bytes, luma, rms_at, to_rgb, to_ycbcr
from srdw_fast.hidden.codec.filters import box_blur
from srdw_fast.hidden.codec.networks import Block, Decoder
from srdw_fast.hidden.codec.windows import windows
from srdw_fast.ops import pictures

TILE = pictures.REPEAT
MAX_BITS = 64
"""A tile has 127 frequencies, and each bit starts with two in chroma."""
_CELL = pictures.CELL
_CALM = (4 * LEVEL) ** 2


def detail_and_weight(images: Tensor) -> tuple[Tensor, Tensor]:
    """The fine detail in YCbCr, and how far to trust each pixel: little where the picture itself is busy."""
    planes = to_ycbcr(images)
    detail = planes - box_blur(planes)
    with torch.no_grad():
        weight = box_blur(detail.square()).add_(_CALM).reciprocal_()
    return detail, weight


def _sum_repeats(planes: Tensor) -> Tensor:
    height, width = planes.shape[2:]
    if height % TILE or width % TILE:
        planes = F.pad(planes, (0, -width % TILE, 0, -height % TILE))
    return planes.unflatten(2, (-1, TILE)).sum(2).unflatten(3, (-1, TILE)).sum(3)


def _tile_sums(images: Tensor) -> Tensor:
    detail, weight = detail_and_weight(images)
    return torch.stack([_sum_repeats(detail * weight), _sum_repeats(weight)])


def _mean_tile(sums: Tensor) -> Tensor:
    tile = sums[0] / sums[1].clamp(min=1e-6)
    tile = tile - tile.mean((2, 3), keepdim=True)
    power = tile.square().mean((2, 3), keepdim=True)
    # Half of each channel's scale is shared, so that a channel without a mark still looks weak.
    return tile * torch.rsqrt((power + power.mean(1, keepdim=True)) / 2 + (0.02 * LEVEL) ** 2)


def fold(images: Tensor) -> Tensor:
    """The weighted mean of the images' 16 x 16 repeats, at a standard strength: [N, 3, 16, 16]."""
    return _mean_tile(_tile_sums(images))


def fold_pixels(pixels: Tensor) -> Tensor:
    """`fold` for 8-bit pixels of any size."""
    if pixels.is_cpu:
        return _mean_tile(pictures.sum_repeats(pixels, TO_YCBCR * LEVEL, _CALM))
    return _fold_in_windows(pixels)


def _fold_in_windows(pixels: Tensor) -> Tensor:
    sums = torch.zeros(2, len(pixels), 3, TILE, TILE, device=pixels.device)
    for window in windows(pixels.shape, halo=0):
        sums += _tile_sums(from_bytes(pixels[window.source]))
    return _mean_tile(sums)


class TileDecoder(Decoder):
    """The paper's decoder, behind a fold that has no weights."""

    def __init__(self, bits: int) -> None:
        super().__init__(bits, wrap=True)
        # Training starts sooner when each bit owns a channel of the last block, and most units are active.
        with torch.no_grad():
            self.linear.weight.copy_(8 * torch.eye(bits))
            self.linear.bias.fill_(-8 / math.sqrt(2 * math.pi))
            for block in list(self.blocks)[:-1]:
                assert isinstance(block, Block)
                block.norm.bias.fill_(0.5)

    def read_tiles(self, tiles: Tensor) -> Tensor:
        return super().forward(tiles)

    def forward(self, images: Tensor) -> Tensor:
        return self.read_tiles(fold(images))

    def read(self, pixels: Tensor) -> Tensor:
        return self.read_tiles(fold_pixels(pixels))


def _first_patterns(bits: int) -> Tensor:
    """Three waves a bit, in YCbCr: one in luma for JPEG, and in chroma a slow one for blur and a fast one for crops."""
    half = TILE // 2
    pairs = [(down, across) for down in range(half) for across in range(1 - half, half) if down > 0 or across > 0]
    frequencies = torch.tensor(sorted(pairs, key=lambda pair: math.hypot(*pair)), dtype=torch.float32)
    positions = torch.cartesian_prod(torch.arange(float(TILE)), torch.arange(float(TILE)))

    def waves(ranks: Tensor) -> Tensor:
        return torch.cos(2 * math.pi * (frequencies[ranks] @ positions.T / TILE + torch.rand(bits, 1)))

    bit = torch.arange(bits)
    patterns = torch.zeros(bits, 3, TILE * TILE)
    patterns[:, 0] = waves(bit + 2)
    patterns[bit, 1 + bit % 2] = 0.7 * waves((bits - 1 - bit) // 2) + waves(bit + 40)
    return patterns.flatten(1)


def cell_variances(images: Tensor) -> Tensor:
    """For each 8 x 8 cell, the mean variance of brightness in its quarters, in 8-bit levels."""
    brightness = luma(images) / LEVEL
    mean = F.avg_pool2d(brightness, 4, ceil_mode=True)
    variance = F.avg_pool2d(brightness.square(), 4, ceil_mode=True) - mean.square()
    return F.avg_pool2d(variance, _CELL // 4, ceil_mode=True)


def _busyness(images: Tensor) -> Tensor:
    """For each cell, how much mark the eye will overlook there."""
    return _overlooked(cell_variances(images))


def _overlooked(variances: Tensor) -> Tensor:
    return variances.add_(16).clamp_(16, 900).sqrt_().sqrt_()


def unit_power(planes: Tensor) -> Tensor:
    return planes * torch.rsqrt(planes.square().mean((1, 2, 3), keepdim=True))


def spread(tiles: Tensor, gains: Tensor, height: int, width: int) -> Tensor:
    gain = F.interpolate(gains, scale_factor=_CELL, mode="bilinear")[:, :, :height, :width]
    side = tiles.shape[-1]
    return tiles.tile(math.ceil(height / side), math.ceil(width / side))[:, :, :height, :width] * gain


def add_tiles(cover: Tensor, tiles: Tensor) -> Tensor:
    """Repeat each image's tile over it, more strongly where the picture is busy, keeping the tile's mean power."""
    return cover + spread(tiles, unit_power(_busyness(cover)), *cover.shape[2:])


def add_tiles_to_pixels(pixels: Tensor, tiles: Tensor) -> Tensor:
    """`add_tiles` for 8-bit pixels of any size."""
    if pixels.is_cpu:
        gains = unit_power(_overlooked(pictures.cell_variances(pixels, TO_YCBCR[0])))
        return pictures.add_repeats(pixels, tiles / LEVEL, gains)
    return _add_in_windows(pixels, tiles)


def _add_in_windows(pixels: Tensor, tiles: Tensor) -> Tensor:
    count, _, height, width = pixels.shape
    gains = torch.empty(count, 1, math.ceil(height / _CELL), math.ceil(width / _CELL), device=pixels.device)

    def cells(index: tuple[slice, ...]) -> tuple[slice, ...]:
        return *index[:2], *(slice(span.start // _CELL, math.ceil(span.stop / _CELL)) for span in index[2:])

    for window in windows(pixels.shape, halo=0):
        gains[cells(window.target)] = _busyness(from_bytes(pixels[window.source]))
    gains = unit_power(gains) / LEVEL

    marked = torch.empty_like(pixels, memory_format=torch.contiguous_format)
    # A halo of one tile keeps the pattern in phase, and lets the gain pass smoothly between windows.
    for window in windows(pixels.shape, halo=TILE):
        change = spread(tiles, gains[cells(window.source)], *pixels[window.source].shape[2:])[window.inner]
        marked[window.target] = change.add_(pixels[window.target]).round_().clamp_(0, 255)
    return marked


class TileEncoder(nn.Module):
    """Turns a message into one tile of a set strength, and adds it all over the image."""

    def __init__(self, bits: int) -> None:
        super().__init__()
        size = 3 * TILE * TILE
        self.patterns = nn.Parameter(_first_patterns(bits))
        self.pilot = nn.Parameter(0.1 * torch.randn(size))
        self.hidden = nn.Linear(bits, 256)
        self.correction = nn.Linear(256, size, bias=False)
        nn.init.zeros_(self.correction.weight)

    def planes(self, messages: Tensor) -> Tensor:
        """Each message's tile in YCbCr, at no set strength: [N, 3, 16, 16]."""
        planes: Tensor = messages @ self.patterns + self.pilot + self.correction(F.gelu(self.hidden(2 * messages - 1)))
        return planes.view(-1, 3, TILE, TILE)

    def tiles(self, messages: Tensor, grey: Tensor, psnr: float) -> Tensor:
        """The change in RGB, [N, 3, 16, 16]. `grey` holds a bool for each image: those keep equal channels."""
        planes = self.planes(messages)
        return unit_power(torch.where(grey[:, None, None, None], planes[:, :1], to_rgb(planes))) * rms_at(psnr)

    def forward(self, cover: Tensor, messages: Tensor, grey: Tensor, psnr: float) -> Tensor:
        return add_tiles(cover, self.tiles(messages, grey, psnr))
