"""Self-training: a model learns the target's images under the labels of which it is surest."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from srdw_fast.transfer.training import Learner, Schedule, device_of, images_of, train
from srdw_fast.vision.classifier import Classifier, unwrap
from srdw_fast.vision.datasets import UNLABELLED
from srdw_fast.vision.pixels import Images, InputFormat

SHARES = (0.4, 0.6, 0.7, 0.8, 0.9)
"""Of the target's images, how many are labelled in each round."""
BALANCING_STEPS = 20


def self_train(
    model: nn.Module,
    source: Any,
    target: Any,
    schedule: Schedule | None = None,
    *,
    input_format: InputFormat | None = None,
) -> nn.Module:
    """A copy that has learnt the source, and a growing share of the target's images under its own labels.

    The schedule is run five times, and the target is labelled afresh before each. The target's classes are taken to be
    about as frequent as the source's.
    """
    schedule, labelled = schedule or Schedule(), images_of(model, source, input_format, "source")
    learner = Learner(model, labelled)
    frequencies = learner.checked(labelled, "source").labels.bincount(minlength=learner.classes) / len(labelled)
    unlabelled = images_of(model, target, labelled.format, "target")
    for number, share in enumerate(SHARES):
        logits = Classifier(unwrap(model), labelled.format, device_of(model)).logits(unlabelled.pixels, fast=True)
        labels = surest_labels(logits.cpu(), frequencies, share)
        guessed = replace(unlabelled, labels=labels).subset(labels != UNLABELLED)
        model = train(model, Images.joined([labelled, guessed]), replace(schedule, seed=schedule.seed + number))
    return model


def surest_labels(logits: Tensor, frequencies: Tensor, share: float) -> Tensor:
    """Labels for the surest `share` of each class, once the classes are shifted to be as frequent as given.

    Without that shift, a class that the model overlooks in the target would lose more of its images in every round.
    """
    chances = logits.log_softmax(1)
    for _ in range(BALANCING_STEPS):
        chances = (chances + (frequencies.log() - chances.logsumexp(0)).nan_to_num(-torch.inf)).log_softmax(1)
    sureness, labels = chances.max(1)
    for label in labels.unique():
        members = (labels == label).nonzero()[:, 0]
        labels[members[sureness[members].argsort(descending=True)[round(share * len(members)) :]]] = UNLABELLED
    return labels
