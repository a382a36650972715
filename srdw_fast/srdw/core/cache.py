"""The activations at the cut, computed once: for the task's images, and for the key samples under perturbation."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from srdw_fast import progress
from srdw_fast.errors import InputError
from srdw_fast.srdw.core.cut import Cut, Features, Variant, Weights
from srdw_fast.srdw.core.products import Product, Products

MAX_BYTES = 2**31
"""For the task's features, again for the key samples', and again for the variants' weights."""
PIXEL_NOISE = 3.0
MAX_ZOOM = 0.18
"""ImageNet's usual preprocessing, resize to 256 and crop 224, zooms in by 0.14."""


class FeatureStore:
    """Features by image, each kept in the memory layout in which the model produced it."""

    def __init__(self, batches: Iterable[Features], count: int) -> None:
        self.count = count
        self._stores: list[Tensor] = []
        start = 0
        for batch in batches:
            if not self._stores:
                self._orders = [(0, *sorted(range(1, f.ndim), key=f.stride().__getitem__, reverse=True)) for f in batch]
                shapes = [f.permute(order).shape[1:] for f, order in zip(batch, self._orders, strict=True)]
                self._stores = [f.new_empty(count, *shape) for f, shape in zip(batch, shapes, strict=True)]
            for store, feature, order in zip(self._stores, batch, self._orders, strict=True):
                store[start : start + len(feature)] = feature.permute(order)
            start += len(batch[0])

    def __getitem__(self, images: Tensor) -> Features:
        """A copy, which the model may overwrite."""
        return [
            store.index_select(0, images).movedim(tuple(range(store.ndim)), order)
            for store, order in zip(self._stores, self._orders, strict=True)
        ]

    def batches(self, size: int, most: int | None = None) -> Iterator[Features]:
        """Of the first `most` images, or of all."""
        images = torch.arange(min(most or self.count, self.count), device=self._stores[0].device)
        return map(self.__getitem__, images.split(size))


@dataclass(frozen=True)
class Cache:
    task: FeatureStore
    task_logits: Tensor


@dataclass(frozen=True)
class View:
    """The key samples as one variant of the model sees them."""

    samples: FeatureStore
    upper: Variant
    """That variant's weights above the cut."""


def cache_task(cut: Cut, task: Tensor) -> Cache:
    """`task` holds pixels in random order. What does not fit in MAX_BYTES is left out."""
    size, task = cut.classifier.batch_size, task[: _capacity(cut, task)]
    batches = progress.each(task.split(size), "caching activations", "batch")
    logits = []

    def features(pixels: Tensor) -> Features:
        found, outputs = _run(cut, pixels, cut.weights)
        logits.append(outputs)
        return found

    return Cache(FeatureStore(map(features, batches), len(task)), torch.cat(logits))


@torch.no_grad()
def _run(cut: Cut, pixels: Tensor, weights: Weights) -> tuple[Features, Tensor]:
    """What to cache for these images, and their logits."""
    features = cut.features(pixels, weights)
    with Products([weights[cut.stored]] if cut.stored else []) as spy:
        logits = cut.logits([feature.clone() for feature in features], weights)
    return [*features, *(call.outputs for call in spy.calls)], logits


@torch.no_grad()
def uses(cut: Cut, names: Sequence[str], images: FeatureStore, weights: Weights, most: int = 4096) -> list[Product]:
    """Each use of these layers, on up to `most` images together."""
    found = []
    for batch in images.batches(cut.classifier.batch_size, most):
        with Products(weights[name] for name in names) as spy:
            cut.logits(batch, weights)
        found.append(spy.calls)
    return [
        calls[0]._replace(inputs=torch.cat([c.inputs for c in calls]), outputs=torch.cat([c.outputs for c in calls]))
        for calls in zip(*found, strict=True)
    ]


def cache_samples(cut: Cut, samples: Tensor, variants: Iterable[Variant], count: int, noise: float) -> list[View]:
    """The first view is the model's own, of the very pixels. Up to `count` follow, as far as MAX_BYTES allows."""
    count, samples = view_count(cut, samples, len(samples), count), samples.to(cut.classifier.device)

    def view(pixels: Tensor, variant: Variant) -> View:
        batches = (_run(cut, batch, variant.weights)[0] for batch in pixels.split(cut.classifier.batch_size))
        upper = Variant({name: variant.weights[name] for name in cut.upper}, variant.floor)
        return View(FeatureStore(batches, len(pixels)), upper)

    shown = zip(progress.each(range(count), "caching key samples", "view"), variants, strict=False)
    varied = [view(jittered(samples, number % 3 == 1, noise), variant) for number, variant in shown]
    return [view(samples, Variant(cut.weights)), *varied]


def view_count(cut: Cut, pixels: Tensor, sample_count: int, wanted: int) -> int:
    """How many varied views fit, each with the key samples' features and two copies of the weights above the cut."""
    capacity, weights = _capacity(cut, pixels), 2 * sum(cut.weights[name].nbytes for name in cut.upper)
    if capacity // sample_count < 3:
        raise InputError(f"the activations of {sample_count} key samples do not fit; this model takes {capacity // 3}")
    return min(wanted, capacity // sample_count - 1, max(2, MAX_BYTES // weights))


def _capacity(cut: Cut, pixels: Tensor) -> int:
    """How many images' features fit."""
    return MAX_BYTES // (sum(feature.nbytes for feature in _run(cut, pixels[[0, 0]], cut.weights)[0]) // 2)


def jittered(pixels: Tensor, zoom: bool, noise: float = PIXEL_NOISE) -> Tensor:
    """The images as a service's preprocessing might leave them. Thumbnails are not zoomed: nobody crops those."""
    images = pixels.float()
    if zoom and min(images.shape[2:]) >= 64:
        scales = 1 / (1 + MAX_ZOOM * torch.rand(len(images), 1, 1, device=images.device))
        grid = F.affine_grid(scales * torch.eye(2, 3, device=images.device), list(images.shape), align_corners=False)
        images = F.grid_sample(images, grid, align_corners=False)
    return (images + noise * torch.randn_like(images)).clamp(0, 255)
