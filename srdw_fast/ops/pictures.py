"""The tiled image mark's passes over 8-bit pixels, uint8 [N, 3, H, W], on the CPU. Mirrors csrc/core/pictures.h."""

import numpy as np
import torch
from torch import Tensor

from srdw_fast import _native

REPEAT, CELL, WINDOW = _native.REPEAT, _native.CELL, _native.FOLD_WINDOW


def sum_repeats(pixels: Tensor, mix: Tensor, calm: float, side: int = REPEAT) -> Tensor:
    """[2, N, C, side, side]: over all repeats, the sum of detail x weight, and of weight, in `mix`'s C channels."""
    if not 1 <= (channels := len(mix)) <= 3 or side < REPEAT or WINDOW % side:
        raise ValueError(f"cannot fold {channels} channels into a tile of side {side}")
    (pixels, pictures), mix = _interleaved(pixels), _floats(mix, channels, 3)
    down, across = _squares(pixels, WINDOW)
    sums = torch.empty(len(pixels), down * across, 2, channels, side, side, dtype=torch.float32, device="cpu")
    _native.sum_repeats(torch.get_num_threads(), pictures, mix.data_ptr(), calm, sums.data_ptr(), channels, side)
    return sums.sum(1).transpose(0, 1)


def cell_variances(pixels: Tensor, mix: Tensor) -> Tensor:
    """[N, 1, H / 8, W / 8]: the mean variance in the four quarters of each cell, of the channel that `mix` makes."""
    (pixels, pictures), mix = _interleaved(pixels), _floats(mix, 3)
    variances = torch.empty(len(pixels), 1, *_squares(pixels, CELL), dtype=torch.float32, device="cpu")
    _native.cell_variances(torch.get_num_threads(), pictures, mix.data_ptr(), variances.data_ptr())
    return variances


def add_repeats(pixels: Tensor, tiles: Tensor, gains: Tensor) -> Tensor:
    """The pixels plus each picture's tile, [N, 3 or 1, side, side], times the interpolated gains of its cells."""
    if (side := tiles.shape[-1]) < REPEAT or side % REPEAT:
        raise ValueError(f"a tile's side must be a multiple of {REPEAT}, not {side}")
    pixels, pictures = _interleaved(pixels)
    tiles = _floats(tiles.permute(0, 2, 3, 1), len(pixels), side, side, 3)
    gains = _floats(gains, len(pixels), 1, *_squares(pixels, CELL))
    marked = torch.from_numpy(np.empty(pixels.shape, np.uint8))  # numpy asks for huge pages, which fill faster
    _native.add_repeats(torch.get_num_threads(), pictures, tiles.data_ptr(), gains.data_ptr(), marked.data_ptr(), side)
    return marked.permute(0, 3, 1, 2)


def _interleaved(pixels: Tensor) -> tuple[Tensor, tuple[int, int, int, int]]:
    """Also gives the kernels' description of it, which holds only while it lives."""
    count, _, height, width = pixels.shape
    pixels = pixels.to("cpu", torch.uint8).permute(0, 2, 3, 1).expand(count, height, width, 3).contiguous()
    return pixels, (pixels.data_ptr(), count, height, width)


def _squares(interleaved: Tensor, side: int) -> tuple[int, int]:
    return -(-interleaved.shape[1] // side), -(-interleaved.shape[2] // side)


def _floats(values: Tensor, *shape: int) -> Tensor:
    return values.detach().to("cpu", torch.float32).expand(shape).contiguous()
