"""Proof of ownership from a suspect's answers alone.

report = sf.srdw.verify(predict, key, receipt)      # predict: a model, or any batch -> logits or labels
report = sf.srdw.verify(predict, key, receipt, original=model, data=images)     # also finds a distilled student
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from srdw_fast import progress
from srdw_fast.checkpoints import is_stored, locate
from srdw_fast.errors import InputError
from srdw_fast.files import PathLike
from srdw_fast.keys import Key
from srdw_fast.marks import chance
from srdw_fast.protection.receipt import Receipt
from srdw_fast.protection.report import convinces, p_value
from srdw_fast.results import plain
from srdw_fast.srdw.loading import runnable
from srdw_fast.srdw.samples.key_samples import KeySamples
from srdw_fast.srdw.samples.scores import score_log10_p
from srdw_fast.srdw.tilt.directions import Directions, Seen, digest_of, head_inputs
from srdw_fast.srdw.tilt.reading import TiltEvidence, evidence, readings
from srdw_fast.stored.schema import insist
from srdw_fast.transfer.training import device_of
from srdw_fast.vision.classifier import Classifier, logits_of, unwrap
from srdw_fast.vision.modes import evaluating
from srdw_fast.vision.pixels import InputFormat, read_images, to_picture
from srdw_fast.vision.seeding import seeded

MAX_IMAGES, MAX_PIXELS = 20_000, 5000 * 224 * 224
"""Of `data`. More are sampled."""
SCORES_SHARE = 0.1
"""Of the chance of a false verdict from the key samples. The count of matches has the rest."""


@dataclass(frozen=True)
class KeyReport:
    """What a suspect's answers show.

    The p-value holds for any model that does not descend from the marked one, provided that the key, the receipt and
    any `data` were fixed before its answers were seen. Whoever tried several keys, receipts, sets of images or ways of
    asking must multiply by their number.
    """

    matches: int  # the key samples that were answered with their labels
    total: int  # how many key samples there are
    classes: int  # how many classes their labels were drawn from
    tilt: TiltEvidence | None = None  # the test for a student, if `original` and `data` were given
    score_log10_p: float | None = None
    """The logarithm of the bound from the key samples' scores alone, if the suspect gave scores."""

    @property
    def log10_p(self) -> float:
        """The base-10 logarithm of `p_value`."""
        keys = binomial_log10_tail(self.matches, self.total, self.classes)
        if self.score_log10_p is not None and self.matches < self.total:  # No scores can be rarer than a full match.
            keys = min(0, keys - math.log10(1 - SCORES_SHARE), self.score_log10_p - math.log10(SCORES_SHARE))
        return keys if self.tilt is None else chance.among(min(keys, self.tilt.log10_p), 2)

    @property
    def p_value(self) -> float:
        """The chance of this many matches or more, or of such scores or such a tilt, allowing for each test made."""
        return p_value(self.log10_p)

    @property
    def owned(self) -> bool:
        """Whether `p_value` is at most 1e-9."""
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
    original: nn.Module | PathLike | None = None,
    data: Any = None,
    *,
    batch_size: int = 16,
    pil: bool = False,
    architecture: str | None = None,
    original_architecture: str | None = None,
) -> KeyReport:
    """Ask `predict` about each key sample once, and count the answers that are the key's labels.

    Class scores are also tested for leaning towards those labels, which outlasts far more than the labels' winning.

    `predict` gets batches like those of the data given to `protect`: float32 CPU tensors, already normalised. With
    `pil`, it gets lists of PIL images. It returns class scores or class numbers. A module is run in evaluation mode, on
    its own device and in its own type, and is left as it was. So is the classifier at a path or a hub id, which needs
    `architecture` if it is a bare weight file.

    With `original`, the unmarked model, and `data`, a dataset of a few thousand of the task's images, it also tests the
    tilt, which a distilled student inherits. Logits or probabilities show it far better than class numbers do. An
    original that is a bare weight file needs `original_architecture`, unless `architecture` fits it too.
    """
    if (original is None) != (data is None):
        raise InputError("the test for students needs both `original` and `data`: give both, or neither")
    receipt = Receipt.of(receipt)
    samples, suspect = KeySamples.of(key, receipt), runnable(predict, architecture)
    if original is None:
        return query(suspect, key, samples, batch_size, pil)
    is_bare = is_stored(original) and not (locate(str(original)) / "config.json").is_file()
    original = runnable(original, original_architecture or (architecture if is_bare else None))
    directions, pixels, seen = _prepared(original, data, key, receipt, samples.format)
    report = query(suspect, key, samples, batch_size, pil)
    answers = _ask(suspect, pixels, samples.format, batch_size, pil, partial(_as_logits, classes=samples.classes))
    leans = readings(directions, seen, torch.cat(answers))
    return replace(report, tilt=evidence(leans, directions.signs(key), len(pixels)))


def _prepared(
    original: Any, data: Any, key: Key, receipt: Receipt, form: InputFormat
) -> tuple[Directions, Tensor, Seen]:
    """The owner's side of the tilt's test, so that its faults show before the suspect is asked anything."""
    if not isinstance(original, nn.Module):
        raise InputError(f"original must be a torch.nn.Module that can be run, not a {type(original).__name__}")
    directions, classifier = Directions.of(key, receipt), Classifier(unwrap(original), form, device_of(original))
    if digest_of(classifier) != directions.original:
        raise InputError("original is not the unmarked model of this receipt: `restore` makes that from the marked one")
    with seeded(0, torch.device("cpu")):
        pixels = read_images(data, form, min(MAX_IMAGES, MAX_PIXELS // (form.height * form.width)), "data").pixels
    features, logits = head_inputs(classifier, pixels)
    insist(features.shape[1] == len(directions.axes) and directions.classes[-1] < logits.shape[1], "the receipt's tilt")
    return directions, pixels, (features, logits)


def query(
    predict: Callable[[Any], Any], key: Key, samples: KeySamples, batch_size: int = 16, pil: bool = False
) -> KeyReport:
    batches = _ask(predict, samples.pixels, samples.format, batch_size, pil, lambda answers: answers)
    report = judge([answer for batch in batches for answer in _as_classes(batch)], key, samples)
    scored = all(batch.shape[1:] == (samples.classes,) and (batch < np.inf).all() for batch in batches)
    if samples.logits is None or not scored:
        return report
    logits = _logarithms(torch.from_numpy(np.concatenate(batches)))
    return replace(report, score_log10_p=score_log10_p(logits, samples.logits, samples.labels(key)))


def _ask(
    predict: Any, pixels: Tensor, form: InputFormat, batch_size: int, pil: bool, read: Callable[[np.ndarray], Any]
) -> list[Any]:
    """What `read` makes of each batch's answers. It runs as they come, so that a refusal wastes no more queries."""
    if not callable(predict):
        raise InputError(f"predict must be a model or a function of a batch, not {type(predict).__name__}")
    if batch_size < 1:
        raise InputError(f"batch_size must be 1 or more; found {batch_size}")
    answers = []
    with _ready(predict) as place, torch.no_grad():
        for images in progress.each(pixels.split(batch_size), "asking the suspect", "batch"):
            batch = [to_picture(image) for image in images] if pil else place(form.to_input(images).contiguous())
            answers.append(read(_answers_in(predict(batch), len(images))))
    return answers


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


def _answers_in(output: Any, count: int) -> np.ndarray:
    def to_numpy(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [to_numpy(item) for item in value]
        return value.detach().to("cpu", torch.float64).numpy() if isinstance(value, Tensor) else value

    rule = f"predict must return scores of shape [{count}, classes] or {count} class numbers"
    try:
        answers = np.array(to_numpy(logits_of(output)), dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{rule}; its {type(output).__name__} is not an array of numbers") from error
    if answers.ndim == 2 and len(answers) == count and answers.shape[1] > 1:
        return answers
    if answers.shape not in ((count,), (count, 1)):
        raise InputError(f"{rule}; found shape {answers.shape}")
    if not (np.isfinite(answers) & (answers == answers.round())).all():
        raise InputError(f"{rule}; found values that are not whole")
    return answers.reshape(count)


def _as_classes(answers: np.ndarray) -> list[int]:
    return [int(number) for number in (answers.argmax(1) if answers.ndim == 2 else answers)]


def _as_logits(answers: np.ndarray, classes: int) -> Tensor:
    """A class number is a certainty, or says nothing if there is no such class. Probabilities may be rounded or cut."""
    scores = torch.from_numpy(answers)
    if scores.ndim == 1:
        scores = (scores[:, None] == torch.arange(classes)).double()
    if scores.shape[1] != classes:
        rule = f"predict must return scores for the original's {classes} classes, in their order"
        raise InputError(f"{rule}, if the tilt is to be tested; found {scores.shape[1]}")
    scores = _logarithms(scores)
    if (scores.isnan() | scores.isposinf()).any():
        raise InputError("predict must return scores that are numbers; found NaN or infinity")
    return scores.clamp_min(-1e30)


def _logarithms(scores: Tensor) -> Tensor:
    """Of probabilities. Other scores are taken for logits."""
    return scores.log() if scores.min() >= 0 and scores.sum(1).max() <= 1.1 else scores
