"""Proof of ownership from a suspect's answers alone.

report = sf.srdw.verify(predict, key, receipt)      # predict: a model, or any batch -> logits or labels
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from srdw_fast.errors import InputError
from srdw_fast.files import PathLike
from srdw_fast.keys import Key
from srdw_fast.protection.receipt import Receipt
from srdw_fast.protection.report import convinces, p_value
from srdw_fast.results import plain
from srdw_fast.srdw.loading import runnable
from srdw_fast.srdw.samples.key_samples import KeySamples
from srdw_fast.vision.classifier import logits_of
from srdw_fast.vision.modes import evaluating
from srdw_fast.vision.pixels import to_picture


@dataclass(frozen=True)
class KeyReport:
    """`p_value` is the exact chance of this many matches or more, for answers that do not depend on the key's labels.

    That holds for any model that does not descend from the marked one, provided that the key and the receipt were fixed
    before its answers were seen. Whoever tried several keys, receipts or ways of asking must multiply by their number.
    """

    matches: int
    total: int
    classes: int

    @property
    def log10_p(self) -> float:
        return binomial_log10_tail(self.matches, self.total, self.classes)

    @property
    def p_value(self) -> float:
        return p_value(self.log10_p)

    @property
    def owned(self) -> bool:
        return convinces(self.log10_p)

    def to_dict(self) -> dict[str, Any]:
        return {"owned": self.owned, "p_value": self.p_value, "log10_p": self.log10_p, **plain(self)}


def binomial_log10_tail(matches: int, total: int, classes: int) -> float:
    """log10 P(X >= matches) for X ~ Binomial(total, 1 / classes), summed in whole numbers."""
    ways = sum(math.comb(total, k) * (classes - 1) ** (total - k) for k in range(matches, total + 1))
    return math.log10(ways) - math.log10(classes**total)


def verify(
    predict: Callable[[Any], Any] | PathLike,
    key: Key,
    receipt: Receipt | PathLike,
    *,
    batch_size: int = 16,
    pil: bool = False,
    architecture: str | None = None,
) -> KeyReport:
    """Ask `predict` about each key sample once, and count the answers that are the key's labels.

    `predict` gets batches like those of the data given to `protect`: float32 CPU tensors, already normalised. With
    `pil`, it gets lists of PIL images. It returns class scores or class numbers. A module is run in evaluation mode, on
    its own device and in its own type, and is left as it was. So is the classifier at a path or a hub id, which needs
    `architecture` if it is a bare weight file.
    """
    samples = KeySamples.of(key, receipt)
    return query(runnable(predict, architecture), key, samples, batch_size, pil)


def query(
    predict: Callable[[Any], Any], key: Key, samples: KeySamples, batch_size: int = 16, pil: bool = False
) -> KeyReport:
    if not callable(predict):
        raise InputError(f"predict must be a model or a function of a batch, not {type(predict).__name__}")
    if batch_size < 1:
        raise InputError(f"batch_size must be 1 or more; found {batch_size}")
    answers = []
    with _ready(predict) as place, torch.no_grad():
        for pixels in samples.pixels.split(batch_size):
            batch = (
                [to_picture(image) for image in pixels] if pil else place(samples.format.to_input(pixels).contiguous())
            )
            answers += _labels_of(predict(batch), len(pixels))
    return judge(answers, key, samples)


def judge(answers: Sequence[int | None], key: Key, samples: KeySamples) -> KeyReport:
    """A missing answer is a miss: leaving it out would let a claimant drop the samples that failed."""
    labels = samples.labels(key).tolist()
    return KeyReport(sum(a == label for a, label in zip(answers, labels, strict=True)), len(samples), samples.classes)


@contextmanager
def _ready(predict: Callable[[Any], Any]) -> Iterator[Callable[[Tensor], Tensor]]:
    """Gives the function that puts a batch where `predict` wants it."""
    if not isinstance(predict, nn.Module):
        yield lambda batch: batch
        return
    weight = next((parameter for parameter in predict.parameters() if parameter.is_floating_point()), torch.zeros(0))
    with evaluating(predict):
        yield lambda batch: batch.to(weight)


def _labels_of(output: Any, count: int) -> list[int]:
    def to_numpy(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [to_numpy(item) for item in value]
        return value.detach().to("cpu", torch.float64).numpy() if isinstance(value, Tensor) else value

    rule = f"predict must return scores of shape [{count}, classes] or {count} class numbers"
    try:
        answers = np.asarray(to_numpy(logits_of(output)), dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{rule}; its {type(output).__name__} is not an array of numbers") from error
    if answers.ndim == 2 and len(answers) == count and answers.shape[1] > 1:
        return answers.argmax(1).tolist()
    if answers.shape not in ((count,), (count, 1)):
        raise InputError(f"{rule}; found shape {answers.shape}")
    if not (np.isfinite(answers) & (answers == answers.round())).all():
        raise InputError(f"{rule}; found values that are not whole")
    return [int(answer) for answer in answers.flat]
