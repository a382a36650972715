"""Writing the keyed mark into 8-bit pixels."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from srdw_fast.hidden.codec.colour import TO_YCBCR
from srdw_fast.hidden.images import reduced_pixels, to_image
from srdw_fast.hidden.keyed.networks import KeyedEncoder
from srdw_fast.hidden.keyed.pattern import Layout, encipher, tiles_of, zoom_for
from srdw_fast.keys import Key
from srdw_fast.ops import pictures


def mark(encoder: KeyedEncoder, pixels: Tensor, key: Key, bits: str, psnr: float, exact: bool) -> Tensor:
    """For uint8 [3, H, W] on the CPU. All three channels change alike, so colours stay, and grey stays grey."""
    height, width = pixels.shape[1:]
    zoom = zoom_for(width, height)
    waves = torch.from_numpy(Layout.of(key).waves(encipher(key, bits))) * encoder.amplitudes().cpu()
    small = pixels[None] if zoom == 1 else reduced_pixels(to_image(pixels), zoom)
    gains = encoder.gains(pictures.cell_variances(small, TO_YCBCR[0]).to(encoder.bands.device), psnr, exact).cpu()
    if zoom > 1:
        rows, columns = (math.ceil(side / pictures.CELL) for side in (height, width))
        gains = F.interpolate(gains, scale_factor=zoom, mode="bilinear")[..., :rows, :columns]
    return pictures.add_repeats(pixels[None], tiles_of(waves[None], zoom)[:, None], gains)[0]
