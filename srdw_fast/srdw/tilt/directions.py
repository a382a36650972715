"""The directions, among the inputs of a classifier's head, along which each class is tilted, and their keyed signs."""

import hashlib

import numpy as np
import torch
from torch import Tensor, nn

from srdw_fast import progress
from srdw_fast.errors import InputError
from srdw_fast.keys import Key
from srdw_fast.protection.receipt import Receipt
from srdw_fast.srdw.core.products import Products
from srdw_fast.stored import tilt as layout
from srdw_fast.vision.classifier import Classifier

Seen = tuple[Tensor, Tensor]
"""For some images, the head's inputs, [images, features], and the logits."""


class Directions:
    """Made from the stored bytes, so that marking and reading use the very same numbers."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.original, self.classes, axes, mixes = layout.from_bytes(data)
        self.axes, self.mixes = torch.from_numpy(axes).double(), torch.from_numpy(mixes).double()

    @classmethod
    def of(cls, key: Key, receipt: Receipt) -> "Directions":
        if (data := receipt.open(key).attachments.get(layout.ATTACHMENT)) is None:
            raise InputError(
                "the receipt holds no tilt, so students cannot be tested: leave out `original` and `data`. "
                "The model was marked by srdw-fast 0.2.0, with tilt=0, or with a head that cannot be tilted"
            )
        return cls(data)

    def signs(self, key: Key) -> Tensor:
        """[classes, directions]. Any change to a direction or to the original draws them all afresh.

        So a claimant cannot fit either of those to the signs and to a model that is not theirs.
        """
        classes, _, count = self.mixes.shape
        draws = key.stream("srdw tilt", classes * count, hashlib.sha256(self.data).digest())
        return torch.from_numpy(np.frombuffer(draws, np.uint8) % 2 * 2.0 - 1).view(classes, count)


def digest_of(model: nn.Module) -> bytes:
    """Of the values of its floating-point tensors. Their names, order and type vary with how it was loaded."""
    tensors = [t for t in model.state_dict().values() if isinstance(t, Tensor) and t.is_floating_point()]
    digests = {hashlib.sha256(t.to("cpu", torch.float32).contiguous().numpy().data).digest() for t in tensors}
    return hashlib.sha256(b"".join(sorted(digests))).digest()


def head_inputs(classifier: Classifier, pixels: Tensor) -> Seen:
    """A head that runs at every place of a map, or on every token, is taken to be averaged over them."""
    weight, features, logits = classifier.model.get_parameter(classifier.head), [], []
    for batch in progress.each(pixels.split(classifier.batch_size), "running the original", "batch"):
        with Products([weight]) as spy:
            logits.append(classifier.logits(batch).cpu())
        inputs = spy.calls[-1].inputs.movedim(1, -1) if weight.ndim == 4 else spy.calls[-1].inputs
        features.append(inputs.reshape(len(batch), -1, inputs.shape[-1]).mean(1).cpu())
    return torch.cat(features), torch.cat(logits)


def spread(coordinates: Tensor, shares: Tensor) -> Tensor:
    """The coordinates' second moments, over the images on which a class with these probabilities is in play."""
    weights = (shares * (1 - shares)).clamp_min(1e-12)
    return (coordinates.T * weights) @ coordinates / weights.sum()
