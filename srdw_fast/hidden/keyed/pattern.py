"""Version 1 of the keyed mark: how 64 bits and a key become the 400 waves of one tile.

The bits are enciphered, so a word that the key's holder did not write deciphers to uniformly random bits. They are
then coded, and the key deals the code's signs to the waves' real and imaginary parts. One wave in five is a pilot,
which depends on the key alone and shows where the tile begins and which way up it lies.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from srdw_fast.hidden.keyed import trellis
from srdw_fast.keys import Key, checked

BITS = trellis.BITS
PERIOD = 64
"""The side of the tile, in a picture that is not zoomed."""
BANDS = len(trellis.GENERATORS)
REACH = 16
"""The most cycles that a wave makes along one side of the tile."""
WAVES = np.array(
    sorted(
        (
            (down, across)
            for down in range(-REACH, REACH + 1)
            for across in range(REACH + 1)
            if (across > 0 or down > 0) and 8 <= down**2 + across**2 <= 260
        ),
        key=lambda wave: (wave[0] ** 2 + wave[1] ** 2, wave),
    )
)
"""[400, 2]: each wave's cycles down and across the tile, the slowest first. Each run of 40 is a band."""

_IN_BAND, _CODED = len(WAVES) // BANDS, BITS // 2
_ROUNDS = 10
_ZOOM_AREA = 750_000


def zoom_for(width: int, height: int) -> int:
    """The tile grows with a large picture, so that the mark outlives the shrinking that large pictures get."""
    return max(1, math.isqrt(width * height // _ZOOM_AREA))


def _feistel(key: Key, bits: np.ndarray, rounds: range) -> np.ndarray:
    left, right = np.packbits(bits).view(">u4").tolist()
    for index in rounds:
        left, right = right, left ^ key.seed("hidden keyed 1 cipher", bytes([index]) + right.to_bytes(4)) % 2**32
    return np.unpackbits(np.array([right, left], ">u4").view(np.uint8))


def encipher(key: Key, bits: str) -> np.ndarray:
    return _feistel(key, np.array([int(bit) for bit in bits]), range(_ROUNDS))


def decipher(key: Key, word: np.ndarray) -> str:
    return "".join(map(str, _feistel(key, word, range(_ROUNDS)[::-1]).tolist()))


@dataclass(frozen=True)
class Layout:
    """What a key decides. A chip is the real or the imaginary part of a wave: wave n has chips 2n and 2n + 1."""

    signs: np.ndarray
    """[800]: what each chip is multiplied by."""
    places: np.ndarray
    """[10, 64]: the chip that holds each of the code's outputs."""
    pilot: np.ndarray
    """Complex [400]: the pilot's waves, and 0 for the others."""

    @classmethod
    def of(cls, key: Key) -> "Layout":
        draws = np.frombuffer(checked(key).stream("hidden keyed 1 layout", 4 * 5 * len(WAVES)), "<u4")
        for_waves, for_chips, for_signs = np.split(draws, [len(WAVES), 3 * len(WAVES)])
        waves = for_waves.reshape(BANDS, -1).argsort(1, "stable") + _IN_BAND * np.arange(BANDS)[:, None]
        chips = (2 * waves[:, :_CODED, None] + [0, 1]).reshape(BANDS, BITS)
        places = np.take_along_axis(chips, for_chips[chips].argsort(1, "stable"), 1)
        signs = 1 - 2 * (for_signs & 1).astype(np.float32)
        pilot = signs.copy()
        pilot[places] = 0
        return cls(signs, places, pilot.view(np.complex64))

    def waves(self, word: np.ndarray) -> np.ndarray:
        """Complex [400], with both parts +1 or -1."""
        chips = self.signs.copy()
        chips[self.places] *= trellis.encode(word)
        return chips.view(np.complex64)

    def likeliest_word(self, waves: np.ndarray) -> np.ndarray:
        return trellis.decode((waves.astype(np.complex64).view(np.float32) * self.signs)[self.places])


def tiles_of(waves: Tensor, zoom: int = 1) -> Tensor:
    """The sum of the waves, complex [N, 400], as tiles [N, 64 x zoom, 64 x zoom]."""
    side, (down, across) = PERIOD * zoom, torch.as_tensor(WAVES.T, device=waves.device)
    spectrum = waves.new_zeros(len(waves), side, side // 2 + 1)
    spectrum[:, down, across] = torch.where(across > 0, waves, 2 * waves)  # The other columns count twice anyway.
    return torch.fft.irfft2(spectrum, (side, side), norm="forward") / 2
