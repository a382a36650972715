"""The keyed model's learnt parts. They work on brightness alone, in 8-bit levels, and know nothing of the key."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from srdw_fast.hidden.codec.filters import box_blur
from srdw_fast.hidden.codec.networks import Layered
from srdw_fast.hidden.codec.tiles import unit_power
from srdw_fast.hidden.keyed.pattern import BANDS, WAVES

_FLAT_GAIN = 0.8  # The RMS change, in levels, that the eye overlooks in a clear sky.
_ROUNDING = 1 / 12  # The power that rounding to 8 bits adds.
_SPARE = 0.1  # dB. The power of a finite piece of the pattern varies a little.
_STRIDE = 4
_FILTERS = 32


class KeyedEncoder(nn.Module):
    """Decides how strong each band of waves is, and each 8 x 8 cell of a picture."""

    def __init__(self) -> None:
        super().__init__()
        self.bands = nn.Parameter(torch.zeros(BANDS))
        self.survey = nn.Conv2d(2, 8, 1)
        self.share = nn.Conv2d(8, 1, 1, bias=False)
        nn.init.zeros_(self.share.weight)

    def amplitudes(self) -> Tensor:
        """[400], for a tile of unit power. Learning can tilt the spectrum but not empty a band: the code needs many."""
        usual = torch.arange(0.7, BANDS, device=self.bands.device) ** -0.4
        amplitudes = (usual * (0.7 * self.bands.tanh()).exp()).repeat_interleave(len(WAVES) // BANDS)
        return amplitudes / amplitudes.norm()

    def gains(self, variances: Tensor, psnr: float, exact: bool = False) -> Tensor:
        """The mark's RMS in each cell, from the cells' variances, [N, 1, H, W]. The result has at least this PSNR.

        The eye overlooks more in texture, but not beside a calm cell. That sets a ceiling, under which the network
        shares out the power. A calm picture thus gets a fainter mark than `psnr`, unless it is to be `exact`.
        """
        own = variances.clamp(min=0).div(2).log1p()
        calmest = F.pad(own, (1, 1, 1, 1), mode="replicate")
        for axis in (2, 3):
            before, at, after = (calmest.narrow(axis, start, own.shape[axis]) for start in range(3))
            calmest = torch.minimum(torch.minimum(before, at), after)
        ceiling = _FLAT_GAIN * (0.11 * own + 0.25 * calmest).exp()
        shares = self.share(self.survey(torch.cat([own, calmest], 1) - 2).relu()).tanh().exp()
        allowed = math.sqrt(255**2 / 10 ** ((psnr + _SPARE) / 10) - _ROUNDING)
        gains = torch.minimum(unit_power(ceiling * shares) * allowed, ceiling)
        return unit_power(gains) * allowed if exact else gains


def _first_filters() -> tuple[Tensor, Tensor]:
    """The slowest windowed cosines of an 8 x 8 block, [32, 1, 12, 12], and their frequencies, [32, 2]."""
    steps = torch.arange(8.0)
    cosines = torch.cos((steps + 0.5) * steps[:, None] * math.pi / 8) * torch.sin((steps + 0.5) * math.pi / 8)
    cosines = F.pad(F.normalize(cosines, dim=1), (2, 2))
    pairs = torch.cartesian_prod(steps, steps)
    pairs = pairs[pairs.norm(dim=1).argsort(stable=True)[:_FILTERS]]
    down, across = pairs.long().T
    return (cosines[down, :, None] * cosines[across, None, :])[:, None], pairs


class KeyedDecoder(Layered):
    """Lifts the mark out of a picture of any size and geometry.

    It splits the picture into bands, and trusts each band at each place as far as the picture is quiet there.
    Untrained, that is a local Wiener filter. Training teaches it about edges, and about what JPEG erases.
    """

    def __init__(self) -> None:
        super().__init__()
        self.split = nn.Conv2d(_STRIDE**2, _FILTERS, 3, padding=1, bias=False)
        self.neighbours = nn.Conv2d(_FILTERS, _FILTERS, 1, bias=False)
        self.survey = nn.Conv2d(_FILTERS, _FILTERS, 3, padding=1)
        self.judge = nn.Conv2d(_FILTERS, _FILTERS, 1)
        self.trust = nn.Conv2d(_FILTERS, _FILTERS, 1)
        self.join = nn.Conv2d(_FILTERS, _STRIDE**2, 3, padding=1, bias=False)
        filters, frequencies = _first_filters()
        with torch.no_grad():
            self.split.weight.copy_(F.pixel_unshuffle(filters, _STRIDE))
            self.join.weight.copy_(self.split.weight.transpose(0, 1).flip(2, 3))
            self.neighbours.weight.copy_(torch.cdist(frequencies, frequencies).square().div(-3)[..., None, None])
        nn.init.zeros_(self.trust.weight)

    def forward(self, brightness: Tensor) -> Tensor:
        """From [N, 1, H, W] to the evidence for a change at each pixel, of the same shape."""
        height, width = brightness.shape[2:]
        detail = F.pad(brightness - box_blur(brightness), (0, -width % _STRIDE, 0, -height % _STRIDE))
        bands = self.split(F.pixel_unshuffle(detail, _STRIDE).contiguous(memory_format=torch.channels_last))
        loudness = F.conv2d(bands.square(), self.neighbours.weight.softmax(1)).add(4).log()
        trust = self.trust(self.judge(self.survey(loudness / 2 - 2).relu()).relu()) - loudness
        evidence = F.pixel_shuffle(self.join(bands * trust.clamp(max=5).exp()), _STRIDE)[..., :height, :width]
        return evidence - box_blur(evidence)
