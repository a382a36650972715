"""Adaptation against a domain classifier: DANN (Ganin et al.), and RFA (Awais et al.), which adds a frozen teacher."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from srdw_fast.transfer.features import Extractor, blocks_of
from srdw_fast.transfer.training import Schedule, images_of, optimise, training
from srdw_fast.vision.pixels import Images, InputFormat

DOMAIN_UNITS, DOMAIN_RATE = 256, 1e-3
SIMILARITY_WEIGHT = 100.0
"""The similarity loss is a mean over pairs of images, of entries below 1, so it needs a large weight to count."""


def dann(
    model: nn.Module,
    source: Any,
    target: Any,
    schedule: Schedule | None = None,
    *,
    input_format: InputFormat | None = None,
) -> nn.Module:
    """A copy whose features fit the source's labels and do not tell the source from the target, which needs none."""
    schedule, images = schedule or Schedule(), images_of(model, source, input_format, "source")
    with training(model, schedule):
        learner = Extractor(model, images)
        _adapt(learner, images, target, schedule, lambda pixels: (*learner.with_features(pixels), 0.0), "DANN")
        return learner.finished()


def rfa(
    model: nn.Module,
    source: Any,
    target: Any,
    schedule: Schedule | None = None,
    teacher: nn.Module | None = None,
    *,
    input_format: InputFormat | None = None,
) -> nn.Module:
    """DANN, while each block keeps the similarities between images that a frozen teacher's block has.

    The teacher takes the same input, and may have any classes and widths. By default it is the model as given. RFA's
    own is adversarially trained.
    """
    schedule, images = schedule or Schedule(), images_of(model, source, input_format, "source")
    with training(model, schedule):
        learner, master = Extractor(model, images), Extractor(model if teacher is None else teacher, images)
        master.model.eval().to(learner.device)
        master.device = learner.device

        def run(pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            with torch.no_grad(), blocks_of(master.model) as theirs:
                wanted = master.with_features(pixels)[1]
            with blocks_of(learner.model) as ours:
                logits, features = learner.with_features(pixels)
            pairs = [(features, wanted), *zip(reversed(ours.values()), reversed(theirs.values()), strict=False)]
            errors = [F.mse_loss(similarities(found), similarities(goal)) for found, goal in pairs]
            return logits, features, SIMILARITY_WEIGHT * torch.stack(errors).mean()

        _adapt(learner, images, target, schedule, run, "RFA")
        return learner.finished()


def similarities(activations: Tensor) -> Tensor:
    """The batch's Gram matrix, with unit rows."""
    if activations.ndim == 4 and activations.is_contiguous(memory_format=torch.channels_last):
        activations = activations.movedim(1, -1)  # The order within an image does not matter, and this one is free.
    flat = activations.flatten(1)
    return F.normalize((flat @ flat.T).float(), dim=1)


def reversed_gradient(features: Tensor, scale: float) -> Tensor:
    """The same values, whose gradient is multiplied by -scale."""
    return (1 + scale) * features.detach() - scale * features


def _adapt(
    learner: Extractor,
    source: Images,
    target: Any,
    schedule: Schedule,
    run: Callable[[Tensor], tuple[Tensor, Tensor, Tensor | float]],
    title: str,
) -> None:
    learner.checked(source, "source")
    unlabelled, size = images_of(learner.model, target, source.format, "target"), schedule.batch
    judge = nn.Sequential(
        *(nn.Linear(learner.head.in_features, DOMAIN_UNITS), nn.BatchNorm1d(DOMAIN_UNITS), nn.ReLU()),
        nn.Linear(DOMAIN_UNITS, 1),
    ).to(learner.device)
    domains = torch.arange(2.0, device=learner.device).repeat_interleave(size)

    def loss(done: float) -> Tensor:
        pixels, labels = learner.batch(source, size)
        logits, features, extra = run(torch.cat([pixels, learner.batch(unlabelled, size)[0]]))
        guesses = judge(reversed_gradient(features, 2 / (1 + math.exp(-10 * done)) - 1))[:, 0]
        return F.cross_entropy(logits[:size], labels) + F.binary_cross_entropy_with_logits(guesses, domains) + extra

    judging = {"params": judge.parameters(), "lr": max(DOMAIN_RATE, schedule.rate)}
    optimise([*learner.groups(source, schedule), judging], loss, schedule, title)
