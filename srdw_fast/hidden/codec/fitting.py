"""Which message's tile best explains a folded picture.

Resizing and JPEG remove whole bands of the mark. The decoder takes a missing band for evidence, and so misreads the
same bits of the same messages every time. Here each band counts only as far as it agrees with the encoder's own tile.
A number's check plays no part in this, so a search ends in one guess at it however much was tried.
"""

import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from srdw_fast.hidden.codec.tiles import TILE, TileEncoder

_PHASES = 8 * TILE  # A resized crop begins between pixels.
_STEPS = 8
_MOST_EXPLAINED = 0.98
_TRUST = 4.0  # The weight of the decoder's own opinion. It knows JPEG's noise better than the bands do.


@cache
def _spectrum() -> tuple[Tensor, Tensor, Tensor]:
    """For a tile's 256 frequencies: their cycles [256, 2], the fold's gain [256], and their bands [256, 7]."""
    with torch.inference_mode(False):
        steps = torch.fft.fftfreq(TILE, 1 / TILE, dtype=torch.float32, device="cpu")
        cycles = torch.cartesian_prod(steps, steps)
        angles = cycles * (2 * math.pi / TILE)
        gain = 1 - ((1 + 2 * angles.cos() + 2 * (2 * angles).cos()) / 5).prod(1)
        bands = cycles.abs().amax(1, keepdim=True) == steps[1 : TILE // 2]
        return cycles, gain, bands.float()


def _waves(tiles: Tensor) -> Tensor:
    return torch.fft.fft2(tiles.float().cpu()).flatten(-2)


def _power(waves: Tensor) -> Tensor:
    return (waves * waves.conj()).real @ _spectrum()[2] + 1e-6


def _aligned(seen: Tensor, expected: Tensor) -> Tensor:
    """The waves that were seen, moved to where the expected tile begins."""
    cycles, _, bands = _spectrum()
    weights = (bands.sum(0) * torch.rsqrt(_power(seen) * _power(expected))) @ bands.T
    places = torch.arange(_PHASES, dtype=torch.float32, device="cpu") * (2 * math.pi / _PHASES)
    turns = torch.exp(1j * places[:, None] * cycles[:TILE, 1])
    agreement = (turns @ (seen * expected.conj() * weights).sum(0).view(TILE, TILE) @ turns.T).real
    down, across = divmod(int(agreement.argmax()), _PHASES)
    return seen * torch.outer(turns[down], turns[across]).flatten()


def _fits(seen: Tensor, expected: Tensor) -> Tensor:
    """The log-likelihood ratio of each expected tile against noise, with each band's own gain and noise level."""
    bands = _spectrum()[2]
    shared = ((seen * expected.conj()).real @ bands).clamp(min=0)
    explained = shared.square() / (_power(seen) * _power(expected))
    return (-torch.log1p(-_MOST_EXPLAINED * explained) * bands.sum(0) / 2).sum((1, 2))


def fit_message(encoder: TileEncoder, tile: Tensor, scores: Tensor) -> tuple[Tensor, float]:
    """Flip the decoder's bits while that explains the folded tile clearly better. Gives bool [bits], and its fit."""
    flips = torch.eye(len(scores) + 1, dtype=torch.bool, device=scores.device)[:, 1:]
    seen, message, fit = _waves(tile), scores > 0, 0.0
    for _ in range(_STEPS):
        messages = message ^ flips
        expected = _waves(encoder.planes(messages.float())) * _spectrum()[1]
        doubt = F.softplus(torch.where(messages, -scores, scores)).sum(1).cpu()
        fits = (_fits(_aligned(seen, expected[0]), expected) - _TRUST * doubt).nan_to_num()
        best = int(fits.argmax())
        message, fit = messages[best], float(fits[best])
        if best == 0:
            break
    return message, fit
