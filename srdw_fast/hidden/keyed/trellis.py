"""The keyed mark's error correction: a tail-biting convolutional code of 256 states, with ten outputs for each bit."""

import numpy as np

BITS = 64
GENERATORS = (0o557, 0o663, 0o711, 0o561, 0o753, 0o765, 0o671, 0o513, 0o473, 0o637)
"""Neighbours in this list make a good code by themselves, since resizing and JPEG leave only some of the outputs."""

_MEMORY = 8
_STATES = 2**_MEMORY
_RUN_IN = 24  # The bits form a ring, so the decoder goes round it with this many steps to spare at each end.
# For each generator and each register of nine bits, the newest lowest: +1 for an even parity, and -1 for an odd one.
_OUTPUTS = np.array(
    [[1 - 2 * ((register & generator).bit_count() % 2) for register in range(2 * _STATES)] for generator in GENERATORS],
    np.float32,
)
_TAPS = (np.arange(BITS)[:, None] - np.arange(_MEMORY + 1)) % BITS
_RING = (np.arange(-_RUN_IN, BITS + _RUN_IN) % BITS).tolist()


def encode(bits: np.ndarray) -> np.ndarray:
    """The signs, [10, 64], of 64 zeros and ones."""
    return _OUTPUTS[:, bits[_TAPS] @ (1 << np.arange(_MEMORY + 1))]


def decode(soft: np.ndarray) -> np.ndarray:
    """The 64 bits whose signs agree best with `soft`, [10, 64], by Viterbi's algorithm."""
    gains = (soft.T.astype(np.float32) @ _OUTPUTS).reshape(BITS, 2, _STATES)
    paths, best = np.empty((len(_RING), 2, _STATES), np.float32), np.zeros(_STATES, np.float32)
    for registers, step in zip(paths, _RING, strict=True):
        np.add(best.repeat(2).reshape(2, _STATES), gains[step], out=registers)
        best = np.maximum(registers[0], registers[1])
    oldest, state, bits = paths[:, 1] > paths[:, 0], int(best.argmax()), np.zeros(BITS, np.int64)
    for place in reversed(range(_RUN_IN, len(_RING))):
        bits[_RING[place]] = state & 1  # The spare steps come first, and are written over.
        state = (oldest.item(place, state) << _MEMORY | state) >> 1
    return bits
