"""The multipurpose paper's marks in a model: W2 in the decoder's digits, and W3, a keyed hash for each block.

protection = protect(codec, key, "Acme")
marked = codec.embed(image, pack(17, codec.bits, protection.validation))    # W1
verify(codec, key, marked).belong_together
"""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from srdw_fast import ops, protection
from srdw_fast.errors import InputError
from srdw_fast.files import PathLike
from srdw_fast.hidden.codec.model import Codec
from srdw_fast.hidden.codec.payload import VALIDATION_BITS
from srdw_fast.keys import Key, checked
from srdw_fast.marks import chance
from srdw_fast.marks.bearers.choosing import is_large
from srdw_fast.protection import Edit, Receipt, Report, SealSettings
from srdw_fast.protection.messages import encoded
from srdw_fast.protection.report import convinces

_FRAME = 128
"""W2 repeats a frame of validation bits and zeros under a keystream. The zeros thus become the owner's own bits."""


@dataclass(frozen=True)
class MarkSettings:
    """`verify` needs the settings that `protect` was given."""

    bits: int = 2048
    """The length of W2."""
    decimal: int = 4
    pair: tuple[int, int] = (2, 7)
    """The digits that stand for 0 and 1."""
    chunks: int | None = None
    """W3's blocks in each layer of the decoder. By default 5 in a convolution and 2 in the linear layer: 42 in all."""

    def __post_init__(self) -> None:
        if not isinstance(self.bits, int) or self.bits < _FRAME:
            raise InputError(f"W2 needs at least {_FRAME} bits, not {self.bits!r}")
        if self.chunks is not None and (not isinstance(self.chunks, int) or not 1 <= self.chunks <= 64):
            raise InputError(f"a layer can have 1 to 64 chunks, not {self.chunks!r}")


DEFAULT_MARKS = MarkSettings()


@dataclass(frozen=True)
class Block:
    """Elements `start` to `stop` of one of the decoder's layers. Numbers run from 1, from input to output."""

    number: int
    tensor: str
    start: int
    stop: int


@dataclass(frozen=True)
class Protection:
    validation: int
    """w12: what this model's images must carry to be paired with it."""
    receipt: Receipt


@dataclass(frozen=True)
class DigitReading:
    """W2."""

    agreement: float
    """The share of the owner's bits that read right."""
    log10_p: float
    validation: int | None
    """None if W2 is not there."""


@dataclass(frozen=True)
class Verification:
    model: Report
    """W3's verdict, the owner's message, and every change, also outside the decoder's blocks."""
    tampered: tuple[Block, ...]
    digits: DigitReading
    image_bits: str | None
    """W1, if an image was given."""
    number: int | None
    """The image's copyright number, if its validation bits are the model's."""

    @property
    def belong_together(self) -> bool:
        """Wrongly true for one unrelated image in 16,384."""
        return self.number is not None

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "model": self.model.to_dict(), "belong_together": self.belong_together}


def _layers(codec: Codec) -> dict[str, Tensor]:
    return {f"decoder.{name}": codec.decoder.get_parameter(name).detach() for name in codec.decoder.weight_names()}


def _seal(codec: Codec, marks: MarkSettings) -> SealSettings:
    layers = _layers(codec).items()
    return SealSettings(chunks={name: marks.chunks or (5 if weight.ndim == 4 else 2) for name, weight in layers})


def blocks(codec: Codec, marks: MarkSettings = DEFAULT_MARKS) -> list[Block]:
    """W3's blocks."""
    seal, spans = _seal(codec, marks), []
    for entry in ops.Weights.of(_layers(codec)).read():
        size = seal.layout(entry, entry.format if is_large(entry) else None).block
        spans += [(entry.name, start, min(start + size, entry.count)) for start in range(0, entry.count, size)]
    return [Block(number, *span) for number, span in enumerate(spans, 1)]


def _carriers(codec: Codec, count: int) -> dict[str, Tensor]:
    """Copies of W2's weights: the linear layer's, then those of ever earlier layers."""
    layers, carriers = _layers(codec), {}
    if count > (room := sum(weight.numel() for weight in layers.values())):
        raise InputError(f"W2 cannot have {count:,} bits: the decoder's layers have {room:,} weights")
    for name, weight in reversed(layers.items()):
        if count > 0:
            carriers[name] = weight.flatten()[:count].to("cpu", copy=True)
        count -= weight.numel()
    return carriers


def _keystream(key: Key, count: int) -> np.ndarray:
    return np.unpackbits(np.frombuffer(key.stream("hidden W2", math.ceil(count / 8)), np.uint8), count=count)


def protect(codec: Codec, key: Key, message: str, marks: MarkSettings = DEFAULT_MARKS) -> Protection:
    """Write W2 (Eq. 11) and then `sf.protect`'s marks, with W3 as the seal. In place; `sf.restore` undoes it."""
    # Zero is the validation value of images that are paired with no model.
    validation = 1 + checked(key).seed("hidden validation", encoded(message)) % (2**VALIDATION_BITS - 1)
    frame = np.zeros(_FRAME, np.uint8)
    frame[:VALIDATION_BITS] = (validation >> np.arange(VALIDATION_BITS)) & 1
    carriers = _carriers(codec, marks.bits)
    bits = np.resize(frame, marks.bits) ^ _keystream(key, marks.bits)
    ops.embed_digits(carriers, bits, marks.decimal, pair=marks.pair)
    edits = [Edit(name, torch.arange(len(values)), values) for name, values in carriers.items()]
    return Protection(validation, protection.protect(codec, key, message, edits=edits, seal=_seal(codec, marks)))


def read_digits(codec: Codec, key: Key, marks: MarkSettings = DEFAULT_MARKS) -> DigitReading:
    """Read W2 (Eq. 12). Each validation bit is the majority of its repeats."""
    digits = ops.extract_digits(_carriers(codec, marks.bits), marks.bits, marks.decimal, pair=marks.pair).numpy()
    signs = 1 - 2 * (digits ^ _keystream(checked(key), marks.bits)).astype(np.int64)
    places = np.arange(marks.bits) % _FRAME
    owners = signs[places >= VALIDATION_BITS]
    _, log10_p = chance.correlation(owners, np.ones_like(owners))
    ones = np.bincount(places, signs)[:VALIDATION_BITS] < 0
    validation = int(ones @ 2 ** np.arange(VALIDATION_BITS)) if convinces(log10_p) else None
    return DigitReading(float((owners > 0).mean()), log10_p, validation)


def verify(
    codec: Codec,
    key: Key,
    image: Image.Image | None = None,
    marks: MarkSettings = DEFAULT_MARKS,
    receipt: Receipt | PathLike | None = None,
) -> Verification:
    """Read W3, W2 and W1, in that order. The receipt matters only after damage to most of the model."""
    report = protection.verify(codec, key, receipt, seal=_seal(codec, marks))
    modified = {(change.tensor, change.start, change.stop) for change in report.changes if change.kind == "modified"}
    tampered = tuple(block for block in blocks(codec, marks) if (block.tensor, block.start, block.stop) in modified)
    digits = read_digits(codec, key, marks)
    if image is None:
        return Verification(report, tampered, digits, None, None)
    reading = codec.read(image)
    number = None if digits.validation is None else reading.number(digits.validation)
    return Verification(report, tampered, digits, reading.bits, number)
