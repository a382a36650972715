"""The key samples, their labels, and how they are stored."""

import hashlib
import io
from dataclasses import astuple, dataclass

import torch
from PIL import Image
from torch import Tensor

from srdw_fast.errors import InputError
from srdw_fast.files import PathLike
from srdw_fast.keys import Key
from srdw_fast.protection.receipt import Receipt
from srdw_fast.stored import key_samples as layout
from srdw_fast.vision.classifier import Classifier
from srdw_fast.vision.pixels import InputFormat, from_picture, to_picture


@dataclass(frozen=True, eq=False)
class KeySamples:
    """The secret images of a receipt. Their labels follow from them and the key."""

    pixels: Tensor
    """uint8, [count, channels, height, width]."""
    format: InputFormat  # how the model takes them
    classes: int  # how many the model has
    logits: Tensor | None = None
    """[count, classes]: those of the unmarked model that they were made for. Receipts of 0.2.0 hold none."""

    @classmethod
    def made_for(cls, original: Classifier, pixels: Tensor) -> "KeySamples":
        """With the original's logits, unless those are too many to store."""
        if len(pixels) * original.classes > layout.MAX_LOGITS:
            return cls(pixels, original.format, original.classes)
        logits, most = original.logits(pixels).cpu(), torch.finfo(torch.float16).max
        logits = (logits - logits.mean(1, keepdim=True)).nan_to_num().clamp(-most, most).half().float()
        return cls(pixels, original.format, original.classes, logits)

    @classmethod
    def of(cls, key: Key, receipt: Receipt | PathLike) -> "KeySamples":
        """Reads them from a receipt of `sf.srdw.protect`."""
        attachments = Receipt.of(receipt).open(key).attachments
        if layout.ATTACHMENT not in attachments:
            raise InputError("the receipt holds no key samples: it comes from plain protect, not from srdw's")
        return cls.from_bytes(attachments[layout.ATTACHMENT])

    def __len__(self) -> int:
        return len(self.pixels)

    def _packed(self, pictures: list[bytes] | bytes) -> bytes:
        header = layout.Header(self.classes, *astuple(self.format))
        return layout.to_bytes(header, pictures, None if self.logits is None else self.logits.numpy())

    def labels(self, key: Key) -> Tensor:
        """Uniform over all classes, from the key and a hash of everything that shapes a query or its reading.

        Changing one pixel or one logit draws every label afresh, so samples cannot be tuned to a model one at a time.
        Labels that the original already gives are kept: leaving them out would make the labels depend on a model.
        """
        digest = hashlib.sha256(self._packed(self.pixels.contiguous().numpy().tobytes())).digest()
        draws = (key.derive("srdw labels", digest + index.to_bytes(4, "little")) for index in range(len(self)))
        return torch.tensor([int.from_bytes(draw, "little") % self.classes for draw in draws])

    def as_png(self) -> list[bytes]:
        """The contents of a PNG file for each."""
        files = [io.BytesIO() for _ in self.pixels]
        for pixels, file in zip(self.pixels, files, strict=True):
            to_picture(pixels).save(file, "PNG")
        return [file.getvalue() for file in files]

    def to_bytes(self) -> bytes:
        """As a receipt stores them."""
        return self._packed(self.as_png())

    @classmethod
    def from_bytes(cls, data: bytes) -> "KeySamples":
        """The inverse of `to_bytes`."""
        try:
            (classes, channels, height, width, mean, std), files, logits = layout.from_bytes(data)
            input_format = InputFormat(channels, height, width, tuple(mean), tuple(std))
            pictures = [Image.open(io.BytesIO(file), formats=["PNG"]) for file in files]
            if any(picture.size != (width, height) for picture in pictures):  # before any is decoded
                raise ValueError(f"one of them is not {width}x{height} pixels")
            pixels = [from_picture(picture, input_format.shape) for picture in pictures]
        except (ValueError, TypeError, OSError, SyntaxError, Image.DecompressionBombError) as error:
            raise InputError(f"the receipt's key samples cannot be read: {error}") from error
        return cls(torch.stack(pixels), input_format, classes, None if logits is None else torch.from_numpy(logits))
