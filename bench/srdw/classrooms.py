"""Teachers for bench.srdw.students, with their images and the networks that a thief distils them into."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from srdw_fast.reproduction.srdw.cases import CASES
from srdw_fast.reproduction.srdw.scales import SCALES
from srdw_fast.reproduction.srdw.trial import SOURCE_NETWORKS, Trial, open_domain
from srdw_fast.reproduction.store import Store
from srdw_fast.transfer import Schedule, domains
from srdw_fast.transfer.training import optimise, training
from srdw_fast.vision.pixels import Images
from srdw_fast.vision.seeding import seeded

CPU = torch.device("cpu")
SCALE = SCALES["cpu"]
PACS_SIDE, PACS_TRAINING = 96, 2000
MOST_IMAGES = 15_000
"""That the thief has."""


@dataclass(frozen=True, eq=False)
class Classroom:
    teacher: nn.Module
    blank: Callable[[], nn.Module]  # the teacher's network
    seen: Images  # what the owner marks with, and the thief distils on. The target's images have no labels
    unseen: Images  # test images, which neither has trained on
    scored: int  # how many of those, from the first, are the target's: accuracy is measured on them
    front: Callable[[Tensor], Tensor]  # the student's frozen layers, from pixels
    back: Callable[[], nn.Module]  # its other layers, before training
    schedule: Schedule


def fitted(model: nn.Module, inputs: Tensor, loss: Callable[[Tensor, Tensor], Tensor], schedule: Schedule) -> nn.Module:
    """Trains in place. `loss` is given a batch's logits and its indices. The model ends in its head."""
    *body, head = model.to(memory_format=torch.channels_last).children()
    groups = [
        {"params": nn.Sequential(*body).parameters()},
        {"params": head.parameters(), "lr": schedule.head_rate or schedule.rate},
    ]

    def step(_: float) -> Tensor:
        chosen = torch.randint(len(inputs), (schedule.batch,))
        return loss(model(inputs[chosen]), chosen)

    with training(model, schedule):
        optimise(groups, step, schedule, "training")
    return model.eval()


def small_network(channels: int, side: int, classes: int) -> nn.Module:
    """It has no layer's shape in common with any teacher."""
    return nn.Sequential(
        *(nn.Conv2d(channels, 24, 5, 2, 2), nn.BatchNorm2d(24), nn.ReLU()),
        *(nn.Conv2d(24, 40, 3, 2, 1), nn.BatchNorm2d(40), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(40 * (side // 4) ** 2, 192), nn.ReLU(), nn.Linear(192, classes)),
    )


def _some(images: Images, count: int) -> Images:
    with seeded(0, CPU):
        return images.subset(torch.randperm(len(images))[:count])


@cache
def _domain(data: Path, name: str) -> domains.Domain:
    return open_domain(data, name, PACS_SIDE, download=False)


def trial_of(name: str, seed: int, data: Path, store: Store) -> Trial:
    return Trial(CASES[name], seed, SCALE, store, partial(_domain, data), CPU)


def of_the_paper(name: str, seed: int, data: Path, store: Store) -> Classroom:
    trial = trial_of(name, seed, data, store)
    form, classes = trial.test.format, int(trial.test.labels.max()) + 1
    return Classroom(
        trial.target_model(),
        trial.target_network,
        _some(trial.both, MOST_IMAGES),
        Images.joined([trial.target.test, _some(trial.source.test, 3000)]),
        len(trial.target.test),
        form.to_input,
        partial(small_network, form.channels, form.height, classes),
        Schedule(steps=1200, rate=3e-3),
    )


def with_fresh_twin(name: str, seed: int, data: Path, store: Store) -> Classroom:
    """The student is the teacher's network, from scratch."""
    room = of_the_paper(name, seed, data, store)
    return replace(room, back=SOURCE_NETWORKS[name], schedule=Schedule(steps=900, rate=2e-3))


def resnet18() -> nn.Module:
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(domains.PACS_CLASSES)).eval()


def _last_stage(model: nn.Module) -> nn.Module:
    return nn.Sequential(*list(model.children())[7:]).eval()


@cache
def _pacs(data: Path) -> tuple[Images, Callable[[Tensor], Tensor]]:
    """All four domains, and ResNet-18's first three stages, which remember each image that they have been shown."""
    pieces = [_domain(data, name) for name in domains.PACS_DOMAINS]
    images = Images.joined([part for piece in pieces for part in (piece.train, piece.validation)])
    known: dict[int, Tensor] = {}
    stages = nn.Sequential(*list(resnet18().children())[:7]).to(memory_format=torch.channels_last)

    @torch.no_grad()
    def front(pixels: Tensor) -> Tensor:
        names = [hash(image.numpy().tobytes()) for image in pixels]
        new = [number for number, name in enumerate(names) if name not in known]
        for batch in torch.tensor(new).split(32) if new else ():
            known.update(zip([names[n] for n in batch], stages(images.format.to_input(pixels[batch])), strict=True))
        return torch.stack([known[name] for name in names])

    return images, front


def on_pacs(seed: int, data: Path, store: Store) -> Classroom:
    """The teacher and the student each start from ImageNet's ResNet-18, and train its last stage and a new head."""
    images, front = _pacs(data)
    with seeded(seed, CPU):
        seen, unseen = map(images.subset, torch.randperm(len(images)).tensor_split([PACS_TRAINING]))
    schedule = Schedule(steps=100, batch=32, rate=3e-4, head_rate=1e-2, seed=seed)

    def make() -> nn.Module:
        with seeded(seed, CPU):
            model = resnet18()
        fitted(_last_stage(model), front(seen.pixels), lambda z, at: F.cross_entropy(z, seen.labels[at]), schedule)
        return model

    teacher, thief = store.model(f"pacs-{seed}/target", resnet18, make), replace(schedule, steps=450)
    return Classroom(teacher, resnet18, seen, unseen, len(unseen), front, lambda: _last_stage(resnet18()), thief)


CLASSROOMS: dict[str, Callable[[int, Path, Store], Classroom]] = {
    "skd": partial(of_the_paper, "skd"),
    "dann": partial(of_the_paper, "dann"),
    "mdda": partial(with_fresh_twin, "mdda"),
    "mdda-small": partial(of_the_paper, "mdda"),
    "pacs": on_pacs,
}
