"""What the keyed model learns: to make its mark stand far above the picture's own noise, after handling."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from srdw_fast.hidden.codec.colour import LEVEL, luma, quantise
from srdw_fast.hidden.codec.tiles import cell_variances, spread
from srdw_fast.hidden.keyed.networks import KeyedDecoder, KeyedEncoder
from srdw_fast.hidden.keyed.pattern import PERIOD, WAVES, tiles_of
from srdw_fast.hidden.noise import Noise

_MOST_ENLARGED = 24


def _clarity(evidence: Tensor, sent: Tensor, amplitudes: Tensor, side: int) -> Tensor:
    """The z-score of the waves that were sent, when the patches are read together as one picture.

    However a patch was resized, a wave makes as many cycles across it as before. Between the waves lies only noise.
    """
    size = evidence.shape[-1]
    cycles = torch.as_tensor(WAVES, device=sent.device) * (side // PERIOD)
    weights = amplitudes * (cycles.abs().amax(1) + 1 < size / 2)
    spectrum, (down, across) = torch.fft.fft2(evidence[:, 0]), cycles.T
    centred = torch.exp(-1j * math.pi * (down + across) * (1 / size - 1 / side))  # Pixels' centres move in resizing.
    signal = (spectrum[:, down % size, across % size] * centred * sent.conj()).real
    power = torch.view_as_real(spectrum).square().sum(-1)
    noise = torch.stack([power[:, (down + y) % size, (across + x) % size] for y in (-1, 1) for x in (-1, 1)]).mean(0)
    return (signal * weights).sum() * torch.rsqrt((noise * weights.square()).sum() + 1e-6)


def _enlarged(covers: Tensor) -> Tensor:
    """Half of the time, a corner of each, enlarged and given some grain: large photographs have calm stretches."""
    side = covers.shape[-1]
    coin, amount, grain = torch.rand(3).tolist()
    if coin < 0.5:
        return covers
    corner = round(side / _MOST_ENLARGED**amount)
    large = F.interpolate(covers[..., :corner, :corner], (side, side), mode="bicubic")
    return quantise(large + torch.randn_like(large[:, :1]) * (2 * grain**2 * LEVEL))


def keyed_loss(encoder: KeyedEncoder, decoder: KeyedDecoder, cover: Tensor, noise: list[Noise], psnr: float) -> Tensor:
    """The batch is split among the noise layers. The loss falls with each piece's z-score, fastest for the weakest."""
    side, amplitudes = cover.shape[-1], encoder.amplitudes()
    cover = torch.cat([_enlarged(piece) for piece in cover.tensor_split(len(noise))])
    sent = torch.view_as_complex(torch.randint(2, (len(cover), len(WAVES), 2), device=cover.device) * 2.0 - 1)
    gains = encoder.gains(cell_variances(cover), psnr)
    marked = quantise(cover + spread(tiles_of(sent * amplitudes)[:, None], gains * LEVEL, side, side))
    losses = []
    pieces = (each.tensor_split(len(noise)) for each in (marked, cover, sent))
    for layer, images, covers, waves in zip(noise, *pieces, strict=True):
        evidence = decoder(luma(quantise(layer(images, covers))) / LEVEL)
        losses.append(-(F.softplus(_clarity(evidence, waves, amplitudes, side)) + 2).log())
    return torch.stack(losses).mean()
