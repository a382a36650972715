"""A second try for the rare picture that drowns its mark: tiny, grey, clipped to white, or pure noise."""

import torch
import torch.nn.functional as F
from torch import Tensor

from srdw_fast.hidden.codec.colour import from_bytes, quantise
from srdw_fast.hidden.codec.tiles import TileDecoder, add_tiles, unit_power
from srdw_fast.hidden.codec.windows import SIDE

_STEPS = 60
_RATE = 0.04
_SAFE_MARGIN = 4.0


def margins(scores: Tensor, messages: Tensor) -> Tensor:
    """For each message, its weakest bit's score in favour of the right value."""
    return (scores * (2 * messages - 1)).amin(1)


def refine_tile(decoder: TileDecoder, pixels: Tensor, tile: Tensor, message: Tensor, grey: bool) -> Tensor:
    """Fit one image's tile to the decoder by gradient descent, at the same strength. Arguments are batches of one."""
    cover, strength = from_bytes(pixels[:, :, :SIDE, :SIDE]), tile.square().mean().sqrt()
    shape = (tile[:, :1] if grey else tile).div(strength).requires_grad_()
    with torch.enable_grad():
        for _ in range(_STEPS):
            tile = unit_power(shape).expand_as(tile) * strength
            scores = decoder(quantise(add_tiles(cover, tile)))
            if margins(scores, message) >= _SAFE_MARGIN:
                break
            (gradient,) = torch.autograd.grad(F.softplus(_SAFE_MARGIN - scores * (2 * message - 1)).sum(), shape)
            shape = (shape - _RATE * unit_power(gradient).nan_to_num()).detach().requires_grad_()
    return tile.detach()
