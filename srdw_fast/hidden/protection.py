"""The multipurpose paper's marks in a model: W2 in the decoder's digits, and W3, a keyed hash for each block.

protection = protect(codec, key, "Acme")
marked = codec.embed(image, pack(17, codec.bits, protection.validation))    # W1
verify(codec, key, marked).belong_together
"""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from srdw_fast import ops, protection
from srdw_fast.errors import InputError
from srdw_fast.files import PathLike
from srdw_fast.forensics import examining
from srdw_fast.hidden.codec.model import Codec
from srdw_fast.hidden.codec.payload import VALIDATION_BITS
from srdw_fast.hidden.codec.storage import load, model_file, save
from srdw_fast.keys import Key, checked
from srdw_fast.marks import chance
from srdw_fast.marks.bearers.choosing import is_large
from srdw_fast.marks.changes import Change
from srdw_fast.protection import Edit, Receipt, Report, SealSettings
from srdw_fast.protection.applying.options import Options, Patterns
from srdw_fast.protection.messages import encoded
from srdw_fast.protection.report import Verdict, convinces
from srdw_fast.release.outputs import check_file
from srdw_fast.results import plain
from srdw_fast.staging import exclusive

_PERIOD = 128
"""W2 repeats this many validation bits and zeros under a keystream. The zeros thus become the owner's own bits."""


@dataclass(frozen=True)
class MarkSettings:
    """`verify` needs the settings that `protect` was given."""

    bits: int = 2048
    """The length of W2."""
    decimal: int = 4  # the decimal place that carries W2
    pair: tuple[int, int] = (2, 7)
    """The digits that stand for 0 and 1."""
    chunks: int | None = None
    """W3's blocks in each layer of the decoder. By default 5 in a convolution and 2 in a linear layer."""

    def __post_init__(self) -> None:
        if not isinstance(self.bits, int) or self.bits < _PERIOD:
            raise InputError(f"W2 needs at least {_PERIOD} bits, not {self.bits!r}")
        if self.chunks is not None and (not isinstance(self.chunks, int) or not 1 <= self.chunks <= 64):
            raise InputError(f"a layer can have 1 to 64 chunks, not {self.chunks!r}")


DEFAULT_MARKS = MarkSettings()


@dataclass(frozen=True)
class Block:
    """Elements `start` to `stop` of one of the decoder's layers. Numbers run from 1, from input to output."""

    number: int  # its place among all of the decoder's blocks
    tensor: str  # the name of the layer's weight
    start: int  # its first element, in the flattened weight
    stop: int  # the element after its last


@dataclass(frozen=True)
class Protection:
    """What `protect` gives the owner to keep."""

    validation: int
    """w12: what this model's images must carry to be paired with it."""
    receipt: Receipt  # the owner's note of this copy, for `sf.restore`


@dataclass(frozen=True)
class DigitReading:
    """W2."""

    agreement: float
    """The share of the owner's bits that read right."""
    log10_p: float  # the base-10 logarithm of the chance of such agreement without W2
    validation: int | None
    """None if W2 is not there."""


@dataclass(frozen=True)
class Verification:
    """The fields that it shares with `sf.Report` are those of `model`, and say nothing of the image."""

    model: Report
    """W3's verdict, the owner's message, and every change, also outside the decoder's blocks."""
    tampered: tuple[Block, ...]  # the decoder's blocks that were changed
    digits: DigitReading  # what was read of W2
    image_bits: str | None
    """W1, if an image was given."""
    number: int | None
    """The image's copyright number, if its validation bits are the model's."""

    @property
    def belong_together(self) -> bool:
        """Wrongly true for one unrelated image in 16,384, or in 2^32 with a keyed model."""
        return self.number is not None

    @property
    def verdict(self) -> Verdict:
        """What was found about the model, in one word."""
        return self.model.verdict

    @property
    def owned(self) -> bool:
        """Whether the model bears this key's marks."""
        return self.model.owned

    @property
    def intact(self) -> bool:
        """Whether the model is as it was when it was marked."""
        return self.model.intact

    @property
    def p_value(self) -> float:
        """The chance of such evidence in a model without this key's marks."""
        return self.model.p_value

    @property
    def log10_p(self) -> float:
        """The base-10 logarithm of `p_value`."""
        return self.model.log10_p

    @property
    def message(self) -> str | None:
        """The text that the model bears, if it could be read."""
        return self.model.message

    @property
    def changes(self) -> tuple[Change, ...]:
        """Every change to the model, by tensor and range."""
        return self.model.changes

    @property
    def notes(self) -> tuple[str, ...]:
        """What else the reader should know."""
        return self.model.notes

    def to_dict(self) -> dict[str, Any]:
        model = self.model.to_dict()
        shared = {name: value for name, value in model.items() if hasattr(self, name)}
        return {**shared, **plain(self), "model": model, "belong_together": self.belong_together}


def _layers(codec: Codec) -> dict[str, Tensor]:
    return {f"decoder.{name}": codec.decoder.get_parameter(name).detach() for name in codec.decoder.weight_names()}


def _seal(codec: Codec, marks: MarkSettings, seal: SealSettings | None = None) -> SealSettings:
    """`marks` cuts the decoder's layers, and `seal` all other tensors."""
    seal = Options().updated(seal=seal).seal
    chunks = {name: marks.chunks or (5 if weight.ndim == 4 else 2) for name, weight in _layers(codec).items()}
    if both := chunks.keys() & seal.chunks.keys():
        raise InputError(f"the seal's settings name {min(both)!r}, which W3 cuts: set MarkSettings.chunks (--chunks)")
    return replace(seal, chunks={**chunks, **seal.chunks})


def blocks(codec: Codec, marks: MarkSettings = DEFAULT_MARKS) -> list[Block]:
    """W3's blocks. In a layer that was excluded, each may be one element shorter."""
    return _blocks(codec, marks, excluded=False)


def _blocks(codec: Codec, marks: MarkSettings, excluded: bool) -> list[Block]:
    seal, spans = _seal(codec, marks), []
    for entry in ops.Weights.of(_layers(codec)).read():
        size = seal.layout(entry, entry.format if is_large(entry) and not excluded else None).block
        spans += [(entry.name, start, min(start + size, entry.count)) for start in range(0, entry.count, size)]
    return [Block(number, *span) for number, span in enumerate(spans, 1)]


def _tampered(codec: Codec, marks: MarkSettings, report: Report) -> tuple[Block, ...]:
    """Finds the blocks of excluded layers too, so that nobody has to remember which those were."""
    modified = {(change.tensor, change.start, change.stop) for change in report.changes if change.kind == "modified"}
    either = {*_blocks(codec, marks, excluded=False), *_blocks(codec, marks, excluded=True)}
    found = (block for block in either if (block.tensor, block.start, block.stop) in modified)
    return tuple(sorted(found, key=lambda block: block.number))


def _opened(model: Codec | PathLike) -> Codec:
    if isinstance(model, Codec):
        return model
    if not isinstance(model, str | os.PathLike):  # Tensors alone do not give the architecture.
        raise InputError(f"expected a Codec, a path or a hub id, not {type(model).__name__}")
    return load(model)


def _digit_weights(codec: Codec, count: int) -> dict[str, Tensor]:
    """Copies of W2's weights: the linear layer's, then those of ever earlier layers."""
    layers, chosen = _layers(codec), {}
    if count > (room := sum(weight.numel() for weight in layers.values())):
        raise InputError(f"W2 cannot have {count:,} bits: the decoder's layers have {room:,} weights")
    for name, weight in reversed(layers.items()):
        if count > 0:
            chosen[name] = weight.flatten()[:count].to("cpu", copy=True)
        count -= weight.numel()
    return chosen


def _keystream(key: Key, count: int) -> np.ndarray:
    return np.unpackbits(np.frombuffer(key.stream("hidden W2", math.ceil(count / 8)), np.uint8), count=count)


def protect(
    codec: Codec | PathLike,
    key: Key,
    message: str,
    marks: MarkSettings = DEFAULT_MARKS,
    *,
    max_change: float | None = None,
    payload: bytes | None = None,
    seal: SealSettings | None = None,
    exclude: Patterns = (),
    output: PathLike | None = None,
    overwrite: bool = False,
) -> Protection:
    """Write W2 (Eq. 11) and then `sf.protect`'s marks, with W3 as the seal. `sf.restore` undoes it.

    A codec is marked in place. For a path or a hub id, the marked copy goes to `output`, beside OUTPUT.receipt.
    The options are `sf.protect`'s, but `marks` cuts the decoder's layers, and those that hold W2 cannot be excluded.
    """
    options, model = Options().updated(max_change, payload, seal, exclude), _opened(codec)
    if isinstance(codec, Codec):
        if output is not None:
            raise InputError("a codec is marked in place and takes no output: write it with sf.hidden.save")
        return _mark(model, key, message, marks, options)
    if output is None:
        raise InputError(f"{codec} is never changed: give output=, the file for its marked copy")
    output, receipt = Path(output), Path(f"{output}.receipt")
    for path in (output, receipt):
        check_file(path, overwrite, [model_file(codec)])
    done = _mark(model, key, message, marks, options)
    with exclusive(output):
        check_file(output, overwrite)
        done.receipt.save(receipt, overwrite)
        save(model, output, overwrite=overwrite)
    return done


def _mark(codec: Codec, key: Key, message: str, marks: MarkSettings, options: Options) -> Protection:
    # Zero is the validation value of images that are paired with no model.
    validation = 1 + checked(key).seed("hidden validation", encoded(message)) % (2**VALIDATION_BITS - 1)
    period = np.zeros(_PERIOD, np.uint8)
    period[:VALIDATION_BITS] = (validation >> np.arange(VALIDATION_BITS)) & 1
    weights = _digit_weights(codec, marks.bits)
    if clash := next((name for name in weights if options.excludes([name])), None):
        raise InputError(f"{clash!r} cannot be excluded: W2's {marks.bits:,} bits lie in {', '.join(weights)}")
    bits = np.resize(period, marks.bits) ^ _keystream(key, marks.bits)
    ops.embed_digits(weights, bits, marks.decimal, pair=marks.pair)
    receipt = protection.protect(
        codec,
        key,
        message,
        max_change=options.max_change,
        payload=options.payload,
        seal=_seal(codec, marks, options.seal),
        exclude=options.exclude,
        edits=[Edit(name, torch.arange(len(values)), values) for name, values in weights.items()],
    )
    return Protection(validation, receipt)


def read_digits(codec: Codec, key: Key, marks: MarkSettings = DEFAULT_MARKS) -> DigitReading:
    """Read W2 (Eq. 12). Each validation bit is the majority of its repeats."""
    digits = ops.extract_digits(_digit_weights(codec, marks.bits), marks.bits, marks.decimal, pair=marks.pair).numpy()
    signs = 1 - 2 * (digits ^ _keystream(checked(key), marks.bits)).astype(np.int64)
    places = np.arange(marks.bits) % _PERIOD
    owners = signs[places >= VALIDATION_BITS]
    _, log10_p = chance.correlation(owners, np.ones_like(owners))
    ones = np.bincount(places, signs)[:VALIDATION_BITS] < 0
    validation = int(ones @ 2 ** np.arange(VALIDATION_BITS)) if convinces(log10_p) else None
    return DigitReading(float((owners > 0).mean()), log10_p, validation)


def verify(
    codec: Codec | PathLike,
    key: Key,
    image: Image.Image | None = None,
    marks: MarkSettings = DEFAULT_MARKS,
    receipt: Receipt | PathLike | None = None,
    *,
    seal: SealSettings | None = None,
) -> Verification:
    """Read W3, W2 and W1, in that order, with a codec, a path or a hub id. A keyed model reads W1 under `key` too.

    The receipt, or else `protect`'s `seal`, matters only after damage to most of the model.
    """
    codec = _opened(codec)
    report = examining.verify(codec, key, receipt, seal=_seal(codec, marks, seal))
    tampered = _tampered(codec, marks, report)
    digits = read_digits(codec, key, marks)
    if image is None:
        return Verification(report, tampered, digits, None, None)
    reading = codec.read(image, key=key if codec.architecture.keyed else None)
    number = None if digits.validation is None else reading.number(digits.validation)
    return Verification(report, tampered, digits, reading.bits, number)
