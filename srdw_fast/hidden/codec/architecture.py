"""Which networks a model has."""

from dataclasses import dataclass

from srdw_fast.errors import InputError
from srdw_fast.hidden.codec.tiles import MAX_BITS

_MAX_PAPER_BITS = 256


def require_psnr(psnr: object) -> None:
    if not isinstance(psnr, int | float) or not 20 <= psnr <= 55:
        raise InputError(f"the PSNR must be from 20 to 55 dB, not {psnr!r:.40}")


@dataclass(frozen=True)
class Architecture:
    bits: int = 30
    tiled: bool = True
    """The tiled networks, or else the paper's."""
    psnr: float = 35.0
    """The strength of a tiled mark on a small image, in dB over RGB. The paper's encoder learns its own."""

    def __post_init__(self) -> None:
        if not isinstance(self.tiled, bool):
            raise InputError(f"tiled must be true or false, not {self.tiled!r:.40}")
        limit = MAX_BITS if self.tiled else _MAX_PAPER_BITS
        if type(self.bits) is not int or not 1 <= self.bits <= limit:
            raise InputError(f"this kind of model carries 1 to {limit} bits, not {self.bits!r:.40}")
        require_psnr(self.psnr)
