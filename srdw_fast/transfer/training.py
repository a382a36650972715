"""What every transfer method shares: a private copy to train, batches, and the optimiser's loop."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from srdw_fast import progress
from srdw_fast.errors import InputError
from srdw_fast.ops import torch_private
from srdw_fast.ops.precision import autocast
from srdw_fast.transfer.ranges import check_number
from srdw_fast.vision.classifier import Classifier, copy_of, logits_of, unwrap
from srdw_fast.vision.datasets import UNLABELLED
from srdw_fast.vision.pixels import Images, InputFormat, infer_format, read_images
from srdw_fast.vision.seeding import seeded

MAX_PIXEL_BYTES = 2**33
"""Of one dataset, which is held in memory as 8-bit pixels. A larger one is sampled at random."""
WARM_UP = 0.1


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The rate rises over the first tenth of the steps, and then falls as a cosine."""

    steps: int = 300  # of the optimiser
    batch: int = 64
    """Images a step, from each domain."""
    rate: float = 1e-4  # the learning rate at its peak
    head_rate: float | None = None
    """The last linear layer's rate, if it is new and must learn faster."""
    optimiser: Literal["adamw", "sgd"] = "adamw"
    """SGD has a momentum of 0.9."""
    weight_decay: float = 1e-5  # as the optimiser takes it
    seed: int = 0  # decides the batches and every other random draw

    def __post_init__(self) -> None:
        if self.optimiser not in ("adamw", "sgd"):
            raise InputError(f"optimiser must be 'adamw' or 'sgd'; found {self.optimiser!r}")
        for name, least in (("steps", 1), ("batch", 2), ("seed", 0)):
            check_number(name, getattr(self, name), least, whole=True)
        check_number("rate", self.rate, 0, above=True)
        if self.head_rate is not None:
            check_number("head_rate", self.head_rate, 0, above=True)
        check_number("weight_decay", self.weight_decay, 0)

    def optimiser_for(self, parameters: Iterable[Any]) -> torch.optim.Optimizer:
        if self.optimiser == "sgd":
            return torch.optim.SGD(parameters, self.rate, 0.9, weight_decay=self.weight_decay, fused=True)
        return torch.optim.AdamW(parameters, self.rate, weight_decay=self.weight_decay, fused=True)


def images_of(model: nn.Module, data: Any, input_format: InputFormat | None = None, name: str = "data") -> Images:
    """A dataset as pixels in the model's format. The caller's random state is neither used nor changed."""
    if not isinstance(model, nn.Module):
        raise InputError(f"the model must be a torch.nn.Module that can be run, not a {type(model).__name__}")
    with seeded(0, torch.device("cpu")):
        form = input_format or infer_format(unwrap(model), data)
        return read_images(data, form, MAX_PIXEL_BYTES // math.prod(form.shape), name)


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device


def head_of(model: nn.Module, images: Images) -> nn.Linear:
    """The last linear layer that runs."""
    ran: list[nn.Linear] = []
    probe = Classifier(model, images.format, device_of(model))
    twins = dict(zip(probe.model.modules(), model.modules(), strict=True))
    for twin, layer in twins.items():
        if isinstance(layer, nn.Linear):
            twin.register_forward_hook(lambda *_, layer=layer: ran.append(layer))
    probe.predict(images.pixels[:2])
    if not ran:
        raise InputError("the model must end in a torch.nn.Linear, whose inputs are taken as its features")
    return ran[-1]


def thaw(model: nn.Module) -> nn.Module:
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
    return model


class Learner:
    """A float32 copy of a classifier, in training mode. Frozen parameters stay frozen, unless all of them are."""

    def __init__(self, model: nn.Module, images: Images) -> None:
        self._given, self.format, self.device = unwrap(model), images.format, device_of(model)
        self.classes = Classifier(self._given, self.format, self.device).classes
        self.model = copy_of(self._given).float().eval()
        try:
            self._lay_out(torch.channels_last)
            with torch.no_grad():
                self(images.pixels[:2])
        except RuntimeError:  # The faster layout does not suit a model that calls `view` on a feature map.
            self._lay_out(torch.contiguous_format)
        self.model.train()
        if not self.parameters():
            thaw(self.model)

    def _lay_out(self, layout: torch.memory_format) -> None:
        for parameter in self.model.parameters():
            if parameter.ndim == 4:
                parameter.data = parameter.data.clone(memory_format=layout)

    def train_only_norms(self, *kinds: type[nn.Module]) -> None:
        """Puts batch norms, and layers of these kinds, in training mode, and all else in evaluation mode."""
        for module in self.model.modules():
            module.training = torch_private.is_batch_norm(module) or isinstance(module, kinds)

    def parameters(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]

    def groups(self, images: Images, schedule: Schedule) -> list[dict[str, Any]]:
        if schedule.head_rate is None:
            return [{"params": self.parameters()}]
        head = set(head_of(self.model, images).parameters())
        return [
            {"params": [parameter for parameter in self.parameters() if (parameter in head) == is_head], "lr": rate}
            for is_head, rate in ((False, schedule.rate), (True, schedule.head_rate))
        ]

    def __call__(self, pixels: Tensor) -> Tensor:
        with autocast(self.device):
            return logits_of(self.model(self.format.to_input(pixels.to(self.device)).contiguous())).float()

    def checked(self, images: Images, name: str, labelled: bool = True) -> Images:
        """Refuses labels that the model has no class for and, if `labelled`, images without one."""
        least, most = int(images.labels.min()), int(images.labels.max())
        if most >= self.classes or least < UNLABELLED:
            raise InputError(f"{name} has labels from {least} to {most}, and the model has {self.classes} classes")
        if labelled and least == UNLABELLED:
            raise InputError(f"{name} must be labelled: give (image, class number), or a folder for each class")
        return images

    def batch(self, images: Images, size: int) -> tuple[Tensor, Tensor]:
        chosen = torch.randint(len(images), (size,))
        return images.pixels[chosen], images.labels[chosen].to(self.device)

    def finished(self) -> nn.Module:
        """The model as it was given, in its own types and layouts, but with the trained values."""
        state = self.model.state_dict()
        if not all(tensor.isfinite().all() for tensor in state.values() if isinstance(tensor, Tensor)):
            raise InputError("training diverged to NaN or infinity: lower the schedule's rate")
        result = copy_of(self._given).eval()
        result.load_state_dict(state)
        return result


@contextmanager
def training(model: nn.Module, schedule: Schedule) -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad(), seeded(schedule.seed, device_of(model)):
        yield


def drawn(images: Images, schedule: Schedule) -> tuple[Images, Iterator[Tensor]]:
    """The images that the schedule will draw, each once, and every step's batch as indices into them."""
    used, batches = torch.randint(len(images), (schedule.steps, schedule.batch)).unique(return_inverse=True)
    return images.subset(used), iter(batches)


def optimise(parameters: Iterable[Any], loss: Callable[[float], Tensor], schedule: Schedule, title: str) -> None:
    """`loss` is given the share of the steps that is done. `parameters` may be groups, with rates of their own."""
    optimiser = schedule.optimiser_for(parameters)
    peaks = [group["lr"] for group in optimiser.param_groups]
    for step in progress.each(range(schedule.steps), title):
        done = step / schedule.steps
        share = min((step + 1) / (WARM_UP * schedule.steps), (1 + math.cos(math.pi * done)) / 2)
        for group, peak in zip(optimiser.param_groups, peaks, strict=True):
            group["lr"] = peak * share
        value = loss(done)
        optimiser.zero_grad()
        value.backward()
        optimiser.step()


def train(
    model: nn.Module, data: Any, schedule: Schedule | None = None, *, input_format: InputFormat | None = None
) -> nn.Module:
    """A copy of the classifier, trained on labelled images by cross-entropy."""
    schedule, images = schedule or Schedule(), images_of(model, data, input_format)
    with training(model, schedule):
        learner = Learner(model, images)
        learner.checked(images, "data")

        def loss(_: float) -> Tensor:
            pixels, labels = learner.batch(images, schedule.batch)
            return F.cross_entropy(learner(pixels), labels)

        optimise(learner.groups(images, schedule), loss, schedule, "training")
        return learner.finished()


def accuracy(model: nn.Module, data: Any, *, input_format: InputFormat | None = None) -> float:
    """The share of labelled images that the classifier gets right, in float32."""
    images = images_of(model, data, input_format)
    if (images.labels == UNLABELLED).any():
        raise InputError("accuracy needs a label for every image")
    return Classifier(unwrap(model), images.format, device_of(model)).accuracy(images)
