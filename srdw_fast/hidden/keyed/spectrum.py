"""The spectrum of the decoder's evidence. A repeating tile shows in it as a grid of peaks, whatever its key."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from srdw_fast.hidden.keyed.pattern import WAVES

_PADDING = 1.5  # Enough for bicubic interpolation between the bins.
_BLOCK = 32  # The noise is measured in squares of this many bins.
_MARGIN = 2  # Columns of negative frequencies, which interpolation needs.
_JPEG_BLOCK = 8
_LOUD = 6.0  # Louder peaks count ever less, so that a few from a fence or a line of text do not pass for a grid.


def sample(planes: Tensor, places: Tensor, mode: str = "bilinear", origin: Sequence[float] = (0, 0)) -> Tensor:
    """[C, H, W] between its entries, at rows and columns [..., 2] from the origin. Gives [C, ...], and 0 outside."""
    steps = 2 / places.new_tensor(planes.shape[1:])
    grid = torch.addmm((places.new_tensor(origin) + 0.5) * steps - 1, places.reshape(-1, 2), steps.diag())[None, None]
    return F.grid_sample(planes.mT[None], grid, mode, align_corners=False).view(len(planes), *places.shape[:-1])


def combinations(counts: Tensor, pairs: Tensor) -> Tensor:
    """`counts @ pairs` for [K, 2] and [..., 2, 2], as one large product, which is quicker than many small ones."""
    matrix = torch.kron(counts.T.contiguous(), torch.eye(2, device=pairs.device))
    return (pairs.flatten(-2) @ matrix).unflatten(-1, (-1, 2))


def _without_blocks(evidence: Tensor) -> Tensor:
    """JPEG's blocks repeat too."""
    height, width = (side // _JPEG_BLOCK for side in evidence.shape)
    blocks = evidence[: height * _JPEG_BLOCK, : width * _JPEG_BLOCK].reshape(height, _JPEG_BLOCK, width, _JPEG_BLOCK)
    return (blocks - blocks.mean((0, 2), keepdim=True)).view(height * _JPEG_BLOCK, -1)


def _excess(ratios: Tensor) -> Tensor:
    """From power over the noise's, to a score whose mean is about 0 in noise."""
    return torch.log1p(ratios / _LOUD).mul_(_LOUD).sub_(0.87)


class Spectrum:
    """A lattice is [2, 2]: the tile's two sides, each in pixels down and across."""

    def __init__(self, evidence: Tensor, amplitudes: Tensor) -> None:
        evidence, self.amplitudes = _without_blocks(evidence), amplitudes
        height, width = self.shape = evidence.shape
        rows, columns = self.size = [2 * _BLOCK * math.ceil(_PADDING * side / 2 / _BLOCK) for side in self.shape]
        centred = F.pad(evidence, (0, columns - width, 0, rows - height)).roll((-height // 2, -width // 2), (0, 1))
        half = torch.fft.rfft2(centred).roll(rows // 2, 0)
        mirrored = half[:, 1 : _MARGIN + 1].flip(0, 1).roll(1, 0).conj()
        self._values = torch.view_as_real(torch.cat([mirrored, half], 1)).permute(2, 0, 1)
        self._power = half.real[:, :-1].square().addcmul_(half.imag[:, :-1], half.imag[:, :-1])
        # Peaks hardly move the mean of the logarithms, which lies below the mean's logarithm by Euler's constant.
        self._noise = F.avg_pool2d(self._power[None].add(1e-9).log_(), _BLOCK).add_(0.5772).exp_()

    def _sampled(self, lattices: Tensor) -> tuple[Tensor, Tensor]:
        """For lattices [..., 2, 2]: each wave's value and the noise's power there, or 0 for too fine a wave."""
        frequencies = combinations(lattices.new_tensor(WAVES), torch.linalg.inv_ex(lattices).inverse.mT)
        side = torch.where(frequencies[..., 1] < 0, -1.0, 1.0)
        bins = frequencies * side[..., None] * lattices.new_tensor(self.size)
        bins[..., 0] += self.size[0] / 2
        real, imaginary = sample(self._values, bins, "bicubic", (0, _MARGIN))
        blocks = ((bins + 0.5) / _BLOCK - 0.5).clamp_(min=0)
        inside = frequencies.abs().amax(-1) < 0.47
        return torch.complex(real, imaginary * side) * inside, sample(self._noise, blocks)[0] * inside

    def waves(self, lattices: Tensor) -> Tensor:
        """Complex [..., 400], each weighted by how far it can be trusted."""
        return self._sampled(lattices)[0] * self.amplitudes

    def prominence(self, lattices: Tensor) -> Tensor:
        """How far the power at each lattice's waves exceeds the noise, roughly as a z-score."""
        values, noise = self._sampled(lattices)
        weights = noise * self.amplitudes.square()  # The decoder is loud where it is sure.
        excess = _excess((values.real.square() + values.imag.square()) / (noise + 1e-12))
        return (excess * F.normalize(weights, dim=-1)).sum(-1)

    def autocorrelations(self, periods: list[float]) -> Tensor:
        """[periods, H, W], with the shift 0 in the middle: each for the frequencies of a tile of about that side."""
        rows, columns = self.size
        noise = F.interpolate(self._noise[None], scale_factor=_BLOCK, mode="bilinear")[0, 0]
        excess = _excess(self._power / noise)
        excess[:, :2] = excess[rows // 2 - 1 : rows // 2 + 2] = 0  # Horizons and walls crowd the axes.
        down, across = ((torch.arange(count, device=noise.device) + 0.5) * _BLOCK for count in self._noise.shape[1:])
        radii = torch.hypot(down[:, None] / rows - 0.5, across / columns)
        cycles, planes = noise.new_tensor(WAVES).norm(dim=1), []
        for period in periods:
            nearness = torch.exp(-8 * (radii[..., None] * period / cycles[::20]).log().square())
            strength = (nearness * (self.amplitudes / cycles)[::20].square()).sum(-1)
            weights = F.normalize((strength * self._noise).flatten(), dim=0).view(1, *self._noise.shape)
            weighted = excess * F.interpolate(weights, scale_factor=_BLOCK, mode="bilinear")[0, 0]
            plane = torch.fft.irfft2(weighted.roll(rows // 2, 0), self.size)
            planes.append(plane.roll((rows // 2, columns // 2), (0, 1)))
        return torch.stack(planes)
