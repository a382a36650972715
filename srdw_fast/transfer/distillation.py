"""SKD: standard knowledge distillation (Hinton, Vinyals and Dean)."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from srdw_fast.errors import InputError
from srdw_fast.transfer.training import Learner, Schedule, device_of, drawn, images_of, optimise, training
from srdw_fast.vision.classifier import Classifier, unwrap
from srdw_fast.vision.datasets import UNLABELLED
from srdw_fast.vision.pixels import InputFormat

TEMPERATURE, SOFT_SHARE = 4.0, 0.9


def softened_divergence(logits: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """The mean KL divergence at a temperature, scaled so that its gradient does not fade as that rises."""
    ours, theirs = ((z / temperature).log_softmax(1) for z in (logits, teacher))
    return F.kl_div(ours, theirs, log_target=True, reduction="batchmean") * temperature**2


def skd(
    student: nn.Module,
    teacher: nn.Module,
    data: Any,
    schedule: Schedule | None = None,
    *,
    input_format: InputFormat | None = None,
) -> nn.Module:
    """A copy of `student` that has learnt the teacher's softened outputs on `data`, and any labels that it has."""
    schedule, images = schedule or Schedule(rate=1e-3), images_of(teacher, data, input_format)
    with training(student, schedule):
        learner, master = Learner(student, images), Classifier(unwrap(teacher), images.format, device_of(teacher))
        if learner.classes != master.classes:
            raise InputError(f"the student has {learner.classes} classes, and the teacher {master.classes}")
        learner.checked(images, "data", labelled=False)
        images, batches = drawn(images, schedule)  # The teacher sees each of these once, and no other.
        soft, labels = master.logits(images.pixels, fast=True).to(learner.device), images.labels.to(learner.device)

        def loss(_: float) -> Tensor:
            chosen = next(batches)
            logits = learner(images.pixels[chosen])
            hard = F.cross_entropy(logits, labels[chosen], ignore_index=UNLABELLED, reduction="sum") / len(chosen)
            return SOFT_SHARE * softened_divergence(logits, soft[chosen], TEMPERATURE) + (1 - SOFT_SHARE) * hard

        optimise(learner.groups(images, schedule), loss, schedule, "distilling")
        return learner.finished()
