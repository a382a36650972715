"""Uchida et al.'s mark (Eqs. 6-10), the baseline that W2 is compared with. It is learnt, so it needs training.

mark = UchidaMark(key, "0110...")
codec = train(images, recipe, start=codec, regulariser=mark)
mark.extract(codec)
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from srdw_fast.errors import InputError
from srdw_fast.hidden.codec.model import Codec
from srdw_fast.hidden.codec.networks import CHANNELS
from srdw_fast.hidden.codec.payload import require_bits
from srdw_fast.keys import Key, checked

_MEANS = CHANNELS * 3 * 3
_MAX_BITS = 16_384


class UchidaMark:
    """Bits as the signs of keyed projections of one decoder kernel's mean filter.

    That filter has 576 numbers, so beyond about 1,100 bits some must read wrong.
    """

    def __init__(self, key: Key, bits: str, *, block: int = 6, strength: float = 0.01) -> None:
        require_bits(bits, len(bits))
        if not 1 <= len(bits) <= _MAX_BITS:
            raise InputError(f"Uchida's mark takes 1 to {_MAX_BITS:,} bits, not {len(bits):,}")
        if block not in range(1, 8):
            raise InputError(f"the block must be one of the decoder's 1 to 7, not {block!r}")
        self.kernel, self.strength = f"blocks.{block}.conv.weight", strength
        self.targets = torch.tensor([float(bit) for bit in bits])
        # NumPy promises never to change the legacy generator's stream.
        draws = np.random.RandomState(np.frombuffer(checked(key).derive("hidden Uchida"), "<u4"))
        self.projection = torch.from_numpy(draws.standard_normal((len(bits), _MEANS))).float()

    def _scores(self, codec: Codec) -> Tensor:
        self.projection, self.targets = self.projection.to(codec.device), self.targets.to(codec.device)
        return self.projection @ codec.decoder.get_parameter(self.kernel).mean(0).flatten()

    def __call__(self, codec: Codec) -> Tensor:
        """The second term of Eq. 6: the strength times Eq. 9."""
        scores = self._scores(codec)
        return self.strength * F.binary_cross_entropy_with_logits(scores, self.targets, reduction="sum") / math.log(2)

    def extract(self, codec: Codec) -> str:
        """Eqs. 7-8."""
        return "".join("01"[bit] for bit in (self._scores(codec) >= 0).tolist())
