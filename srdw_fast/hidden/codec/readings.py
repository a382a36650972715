"""What a codec reads from an image."""

from dataclasses import dataclass

from srdw_fast.hidden.codec.payload import KEYED_NUMBER_BITS, unpack


@dataclass(frozen=True)
class Reading:
    """What was read from one image."""

    bits: str  # the message, as zeros and ones; an unmarked image gives one too
    confidence: float
    """From 0.5 to 1: the share of bits that the decoder expects to have right. It is no test for a mark."""
    scale: float = 1.0
    """How the image was resized since it was marked."""

    def number(self, validation: int = 0) -> int | None:
        """The number that `Codec.embed_number` hid, or None if the check fails: there is no such watermark."""
        payload = unpack(self.bits)
        return payload.number if payload.validation == validation else None


@dataclass(frozen=True)
class KeyedReading(Reading):
    """A reading under a key. Its geometry means something only if it has a number.

    Here `confidence` is the share of the measured pattern that agrees with the bits, and `scale` assumes that the image
    was marked at about its present size: the pattern of an image of 3 megapixels or more is itself enlarged.
    """

    angle: float = 0.0  # the degrees by which the image was turned anticlockwise, from -180 to 180
    mirrored: bool = False  # whether its left and right were swapped before that
    stretch: float = 1.0  # the ratio of its greatest scale to its least

    def number(self, validation: int = 0) -> int | None:
        """The number that was hidden under this key, or None. Anything else gives a number with a chance of 2^-32."""
        number = super().number(validation)
        return number if number is not None and number < 2**KEYED_NUMBER_BITS else None
