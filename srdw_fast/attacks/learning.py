"""Attacks that train an image classifier. `data` yields (image, label), as for `sf.transfer`."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from srdw_fast import transfer
from srdw_fast.attacks.graphs.folding import batch_norms
from srdw_fast.attacks.graphs.probe import Probe
from srdw_fast.attacks.networks import opened
from srdw_fast.attacks.stack import Attack, with_tensors
from srdw_fast.errors import InputError
from srdw_fast.files import PathLike
from srdw_fast.transfer import Schedule
from srdw_fast.transfer.features import Extractor
from srdw_fast.transfer.ranges import check_number
from srdw_fast.transfer.training import Learner, device_of, drawn, head_of, images_of, optimise, thaw, training
from srdw_fast.vision.pixels import Images, InputFormat
from srdw_fast.vision.seeding import seeded

METHODS = ("dann", "mdda", "rfa")
HEAD_SCHEDULE, STUDENT_SCHEDULE = Schedule(rate=1e-2), Schedule(rate=1e-3)
MAX_CLASSES = 1_000_000


@dataclass(frozen=True)
class FineTune(Attack):
    """Trains every layer on labelled images, frozen ones included."""

    data: Any = field(repr=False)  # labelled images
    schedule: Schedule | None = None  # how to train
    input_format: InputFormat | None = field(default=None, kw_only=True)  # the model's input, if it declares none

    def _apply(self, model: nn.Module) -> nn.Module:
        return transfer.train(_thawed(model), self.data, self.schedule, input_format=self.input_format)


@dataclass(frozen=True)
class Adapt(Attack):
    """Cross-domain matching: adapts the model to the unlabelled `target` by "dann", "mdda" or "rfa"."""

    method: str  # one of those three
    source: Any = field(repr=False)  # labelled images of the domain that the model knows
    target: Any = field(repr=False)  # images of the new domain
    schedule: Schedule | None = None  # how to train
    teacher: nn.Module | PathLike | None = field(default=None, repr=False)
    """For "rfa". By default, the model as given."""
    input_format: InputFormat | None = field(default=None, kw_only=True)  # the model's input, if it declares none

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise InputError(f"method must be one of {', '.join(METHODS)}; found {self.method!r}")
        if self.teacher is not None and self.method != "rfa":
            raise InputError(f"only rfa has a teacher; found one with {self.method}")

    def _apply(self, model: nn.Module) -> nn.Module:
        extra = {} if self.teacher is None else {"teacher": opened(self.teacher)}
        method = getattr(transfer, self.method)
        return method(_thawed(model), self.source, self.target, self.schedule, input_format=self.input_format, **extra)


@dataclass(frozen=True)
class Distil(Attack):
    """Trains `student` on the model's outputs. By default the student is the same network with fresh weights."""

    data: Any = field(repr=False)  # images, with or without labels
    student: nn.Module | PathLike | None = field(default=None, repr=False)  # the network to start from
    schedule: Schedule | None = None  # how to train
    input_format: InputFormat | None = field(default=None, kw_only=True)  # the model's input, if it declares none

    def _apply(self, model: nn.Module) -> nn.Module:
        schedule = self.schedule or STUDENT_SCHEDULE
        student = _fresh(model, schedule.seed) if self.student is None else opened(self.student)
        return transfer.skd(student, model, self.data, schedule, input_format=self.input_format)


@dataclass(frozen=True)
class RecalibrateBatchNorm(Attack):
    """Replaces the batch norms' running statistics with those of `data`, which needs no labels."""

    data: Any = field(repr=False)  # images
    batch: int = 64  # images a pass
    input_format: InputFormat | None = field(default=None, kw_only=True)  # the model's input, if it declares none

    def __post_init__(self) -> None:
        check_number("batch", self.batch, 2, 2**20, whole=True)

    @torch.no_grad()
    def _apply(self, model: nn.Module) -> nn.Module:
        batch_norms(model)
        images = images_of(model, self.data, self.input_format)
        learner = Learner(model, images)
        learner.model.eval()  # Dropout would widen the statistics.
        for norm in batch_norms(learner.model).values():
            # A plain mean of the batches, in which the old values have no weight. A norm that never runs keeps them.
            norm.train().momentum = None
            norm.num_batches_tracked.zero_()
        order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
        for chosen in order.tensor_split(max(1, len(images) // self.batch)):
            learner(images.pixels[chosen])
        return learner.finished()


@dataclass(frozen=True)
class NewHead(Attack):
    """Replaces the last linear layer that runs with a random one. With `data`, it then trains that layer alone.

    `classes` is by default the old head's. `example` is as for `Permute`, and is needed only without `data`.
    """

    classes: int | None = None  # the new head's outputs
    data: Any = field(default=None, repr=False)  # labelled images to train it on
    schedule: Schedule | None = None  # how to train
    input_format: InputFormat | None = field(default=None, kw_only=True)  # the model's input, if it declares none
    example: Any = field(default=None, kw_only=True, repr=False)  # an input that the model can run on

    def __post_init__(self) -> None:
        if self.classes is not None:
            check_number("classes", self.classes, 2, MAX_CLASSES, whole=True)

    def _apply(self, model: nn.Module) -> nn.Module:
        schedule, model = self.schedule or HEAD_SCHEDULE, with_tensors(model, {})
        images = None if self.data is None else images_of(model, self.data, self.input_format)
        head = self._last_linear(model) if images is None else head_of(model, images)
        with seeded(schedule.seed, head.weight.device):
            classes, like = self.classes or head.out_features, head.weight
            new = nn.Linear(head.in_features, classes, head.bias is not None, like.device, like.dtype)
        if classes != head.out_features:
            _declare_classes(model, classes)
        head.weight, head.bias, head.out_features = new.weight, new.bias, classes
        if images is not None:
            head.load_state_dict(_fitted_head(model, images, schedule).state_dict())
        return model

    def _last_linear(self, model: nn.Module) -> nn.Linear:
        layers = {id(layer.weight): layer for layer in model.modules() if isinstance(layer, nn.Linear)}
        read = (id(tensor) for call in reversed(Probe(model, self.example).calls) for tensor in call.inputs)
        last = next(filter(layers.__contains__, read), None)
        if last is None:
            raise InputError("the model runs no torch.nn.Linear that could be its head")
        return layers[last]


def _fitted_head(model: nn.Module, images: Images, schedule: Schedule) -> nn.Linear:
    """The layers below do not change, so each image that the schedule draws passes through them once."""
    with training(model, schedule):
        learner = Extractor(model, images)
        learner.checked(images, "data")
        learner.model.eval()
        images, batches = drawn(images, schedule)
        features, labels = learner.features(images, schedule.batch), images.labels.to(learner.device)

        def loss(_: float) -> torch.Tensor:
            chosen = next(batches)
            return F.cross_entropy(learner.head(features[chosen]), labels[chosen])

        optimise(learner.head.parameters(), loss, schedule, "fitting the head")
    return learner.head


def _declare_classes(model: Any, classes: int) -> None:
    if hasattr(model, "num_classes"):  # timm
        model.num_classes = classes
    if hasattr(model, "num_labels") and hasattr(model, "config"):  # transformers
        model.num_labels = model.config.num_labels = classes


def _thawed(model: nn.Module) -> nn.Module:
    if all(parameter.requires_grad for parameter in model.parameters()):
        return model
    return thaw(with_tensors(model, {}))


@torch.no_grad()
def _fresh(model: nn.Module, seed: int) -> nn.Module:
    student = thaw(with_tensors(model, {}))
    with seeded(seed, device_of(model)):
        # Layers know how to start. What belongs to none, such as a class token, must not be inherited either.
        for layer in student.modules():
            reset = getattr(layer, "reset_parameters", None)
            if reset is not None:
                reset()
                continue
            for parameter in layer.parameters(recurse=False):
                if parameter.ndim > 1:
                    parameter.normal_(std=0.02)
                else:
                    parameter.fill_(parameter.mean())
    return student
