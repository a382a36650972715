"""Where a mark may lie in an image that is mostly something else: a picture on a page, an object on a backdrop."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from srdw_fast.hidden.codec.colour import TO_YCBCR
from srdw_fast.hidden.images import to_image, to_pixels
from srdw_fast.ops import pictures

_REGIONS = 4
_FLAT, _PRINT = 0.25, 1500.0  # Variances of brightness: a marked cell is seldom flatter, and lettering is harsher.
_BACKDROP_LEVELS = 10
_FILLED = 0.7
_MIN_CELLS = 4


def _pictorial(pixels: Tensor) -> Tensor:
    """For each 8 x 8 cell, whether it is neither flat, nor lettering, nor of the colour round the image's edge."""
    variances = pictures.cell_variances(pixels[None], TO_YCBCR[0])[0, 0]
    means = to_pixels([to_image(pixels).reduce(pictures.CELL)])[0].short()
    backdrop = torch.cat([means[:, 0], means[:, -1], means[..., 0], means[..., -1]], 1).median(1).values
    stands_out = (means - backdrop[:, None, None]).abs().amax(0) > _BACKDROP_LEVELS
    return (variances > _FLAT) & (variances < _PRINT) & stands_out


def _share(cells: Tensor, side: int) -> Tensor:
    down = F.avg_pool2d(cells[None].float(), (side, 1), 1, (side // 2, 0))
    return F.avg_pool2d(down, (1, side), 1, (0, side // 2))[0]


def _run(line: Tensor, place: int) -> slice:
    gaps = [-1, *(~line).nonzero()[:, 0].tolist(), len(line)]
    return slice(max(gap for gap in gaps if gap < place) + 1, min(gap for gap in gaps if gap > place))


def likely_regions(pixels: Tensor) -> Iterator[Tensor]:
    """Up to four crops of uint8 [3, H, W] that look like a picture; none if one picture fills it."""
    cell = pictures.CELL
    if min(pixels.shape[1:]) < 16 * cell or (cells := _pictorial(pixels)).float().mean() > _FILLED:
        return
    inside = _share(cells, 5) > 0.55
    for _ in range(_REGIONS):
        depth = _share(_share(inside, 9), 9) * inside
        if not depth.any():
            return
        row, column = divmod(int(depth.argmax()), depth.shape[1])
        rows, columns = _run(inside[:, column], row), _run(inside[row], column)
        inside[rows, columns] = False
        if min(rows.stop - rows.start, columns.stop - columns.start) >= _MIN_CELLS:
            yield pixels[:, rows.start * cell : rows.stop * cell, columns.start * cell : columns.stop * cell]
