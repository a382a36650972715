"""Which networks a model has."""

from dataclasses import dataclass

from srdw_fast.errors import InputError
from srdw_fast.hidden.codec.tiles import MAX_BITS
from srdw_fast.hidden.keyed import pattern

_MAX_PAPER_BITS = 256


def require_psnr(psnr: object) -> None:
    if not isinstance(psnr, int | float) or not 20 <= psnr <= 55:
        raise InputError(f"the PSNR must be from 20 to 55 dB, not {psnr!r:.40}")


@dataclass(frozen=True)
class Architecture:
    """The kind of a model, and the length and strength of its mark."""

    bits: int = 30  # the length of a message
    tiled: bool = True
    """The tiled networks, or else the paper's."""
    psnr: float = 35.0
    """The strength of a tiled mark on a small image, in dB over RGB. The paper's encoder learns its own."""
    keyed: bool = False
    """The tiled mark that needs a key and finds its own geometry. Its `psnr` is the least from 512 x 512 up."""

    def __post_init__(self) -> None:
        for name, value in (("tiled", self.tiled), ("keyed", self.keyed)):
            if not isinstance(value, bool):
                raise InputError(f"{name} must be true or false, not {value!r:.40}")
        if self.keyed and (not self.tiled or self.bits != pattern.BITS):
            raise InputError(f"a keyed model is tiled, and carries {pattern.BITS} bits: a 32-bit number and its check")
        limit = MAX_BITS if self.tiled else _MAX_PAPER_BITS
        if type(self.bits) is not int or not 1 <= self.bits <= limit:
            raise InputError(f"this kind of model carries 1 to {limit} bits, not {self.bits!r:.40}")
        require_psnr(self.psnr)


KEYED_ARCHITECTURE = Architecture(pattern.BITS, psnr=42.0, keyed=True)
