"""The paper's small tasks (its section 5.1): their data, their networks, and training that is cached on disk."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import TensorDataset
from tqdm import tqdm

from srdw_fast.vision.datasets import IdxImages, ImageTree

SHARED_CLASSES = ["airplane", "bird", "car", "cat", "deer", "dog", "horse", "ship", "truck"]


@dataclass(frozen=True)
class Domains:
    source: TensorDataset
    target: TensorDataset
    source_test: TensorDataset
    target_test: TensorDataset


def as_dataset(images: list[Image.Image], labels: list[int]) -> TensorDataset:
    pixels = torch.from_numpy(np.stack([np.atleast_3d(np.asarray(image)) for image in images]))
    return TensorDataset(pixels.permute(0, 3, 1, 2) / 255, torch.tensor(labels))


def rotated_mnist(data: Path) -> Domains:
    """15, 30, 45 and 60 degrees to 0 and 90. Each digit appears at one angle."""

    def rotated(split: str, angles: tuple[int, ...], part: slice = slice(None)) -> TensorDataset:
        digits = IdxImages(data / "mnist" / f"{split}-images-idx3-ubyte.gz")
        chosen = np.random.default_rng(0).permutation(len(digits))[part]
        images = [digits[i][0].rotate(angles[i % len(angles)], Image.Resampling.BILINEAR) for i in chosen]
        return as_dataset(images, digits.labels[chosen].astype(int).tolist())

    source, target = (15, 30, 45, 60), (0, 90)
    return Domains(
        rotated("train", source, slice(16_000)),
        rotated("train", target, slice(16_000, None)),
        rotated("t10k", source),
        rotated("t10k", target),
    )


def cifar_to_stl(data: Path) -> Domains:
    def shared(folder: str) -> TensorDataset:
        tree = ImageTree(data / folder)
        names = [tree.classes[label].replace("automobile", "car") for label in tree.labels]
        chosen = [i for i, name in enumerate(names) if name in SHARED_CLASSES]
        return as_dataset([tree[i][0].convert("RGB") for i in chosen], [SHARED_CLASSES.index(names[i]) for i in chosen])

    return Domains(shared("cifar10/train"), shared("stl10/train"), shared("cifar10/test"), shared("stl10/test"))


def lenet5() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


def skd_student() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 64, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)),
    )


def dann_classifier() -> nn.Module:
    """DANN's extractor and label head."""
    return nn.Sequential(
        *(nn.Conv2d(1, 64, 5), nn.BatchNorm2d(64), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(64, 50, 5), nn.BatchNorm2d(50), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(800, 100), nn.BatchNorm1d(100), nn.ReLU(), nn.Dropout(0.2)),
        *(nn.Linear(100, 100), nn.BatchNorm1d(100), nn.ReLU(), nn.Linear(100, 10)),
    )


def alexnet() -> nn.Module:
    """AlexNet's five convolutions at 32 pixels, with batch norm and 1,024 hidden units so that it trains on a CPU."""

    def convolution(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    return nn.Sequential(
        *(*convolution(3, 64, stride=2), nn.MaxPool2d(2), *convolution(64, 192), nn.MaxPool2d(2)),
        *(*convolution(192, 384), *convolution(384, 256), *convolution(256, 256), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Dropout(0.3), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 9)),
    )


@dataclass(frozen=True)
class Task:
    network: Callable[[], nn.Module]
    domains: Callable[[Path], Domains]
    epochs: int
    allowed_loss: dict[int, float]
    """Table 3's accuracy loss in percent, by the number of key samples."""


TASKS = {
    "lenet5": Task(lenet5, rotated_mnist, 3, {10: 0.00, 20: 0.04, 30: 0.06, 40: 0.09}),
    "skd-student": Task(skd_student, rotated_mnist, 2, {10: 0.00, 20: 0.04, 30: 0.06, 40: 0.09}),
    "dann": Task(dann_classifier, rotated_mnist, 2, {10: 0.01, 20: 0.03, 30: 0.07, 40: 0.11}),
    "alexnet": Task(alexnet, cifar_to_stl, 6, {10: 0.05, 20: 0.07, 30: 0.06, 40: 0.12}),
}


def trained(name: str, source: TensorDataset, seed: int, cache: Path) -> nn.Module:
    """The task's network, trained on the source domain alone."""
    torch.manual_seed(seed)
    model, epochs = TASKS[name].network(), TASKS[name].epochs
    path = cache / f"{name}-{seed}.safetensors"
    if not path.exists():
        images, labels = source.tensors
        model.to(memory_format=torch.channels_last)
        batches = [batch for _ in range(epochs) for batch in torch.randperm(len(images)).split(128)]
        optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2 if name == "lenet5" else 2e-3, len(batches))
        for batch in tqdm(batches, desc=f"training {name}", disable=None):
            with torch.autocast("cpu", torch.bfloat16):
                logits = model(images[batch].contiguous(memory_format=torch.channels_last))
            optimiser.zero_grad()
            nn.functional.cross_entropy(logits.float(), labels[batch]).backward()
            optimiser.step()
            schedule.step()
        cache.mkdir(parents=True, exist_ok=True)
        save_file({name: tensor.contiguous() for name, tensor in model.state_dict().items()}, path)
    model = TASKS[name].network()
    model.load_state_dict(load_file(path))
    return model.eval()
