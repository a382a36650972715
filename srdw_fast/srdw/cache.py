"""The activations at the cut, computed once: for the task's images, and for the key samples under perturbation."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F
from tqdm import tqdm

from srdw_fast.errors import InputError
from srdw_fast.srdw.cut import Cut, Features

MAX_BYTES = 2**31
"""For the task's features, and again for the keys'."""
WEIGHT_NOISE = 0.03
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


@dataclass(frozen=True)
class Cache:
    task: FeatureStore
    task_logits: Tensor
    keys: FeatureStore
    """View v of key k is at v * key_count + k. View 0 is unperturbed, and the last is kept for validation."""
    key_count: int

    @property
    def views(self) -> int:
        return self.keys.count // self.key_count


def build_cache(cut: Cut, task: Tensor, keys: Tensor, views: int) -> Cache:
    """`task` and `keys` are pixels. `task` is in random order, and what does not fit in MAX_BYTES is left out."""
    size, device = cut.classifier.batch_size, cut.classifier.device
    capacity = MAX_BYTES // (sum(feature.nbytes for feature in cut.features(task[:2])) // 2)
    task, views = task[:capacity], min(views, capacity // len(keys))
    if views < 3:
        raise InputError(f"the activations of {len(keys)} key samples do not fit; this model takes {capacity // 3}")
    total = len(task) + views * len(keys)
    with tqdm(desc="caching activations", total=total, leave=False, disable=None) as progress:

        def run(pixels: Tensor, weights: dict[str, Tensor]) -> Iterator[Features]:
            for batch in pixels.split(size):
                yield cut.features(batch, weights)
                progress.update(len(batch))

        def run_views() -> Iterator[Features]:
            yield from run(keys, cut.weights)
            for view in range(1, views):
                yield from run(_jittered(keys.to(device), zoom=view % 2 == 0), _noisy(cut.weights))

        task_store = FeatureStore(run(task, cut.weights), len(task))
        key_store = FeatureStore(run_views(), views * len(keys))
    with torch.no_grad():
        logits = [cut.logits(task_store[part]) for part in torch.arange(len(task), device=device).split(size)]
    return Cache(task_store, torch.cat(logits), key_store, len(keys))


def _noisy(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Weights and batch-norm statistics as fine-tuning, quantisation or our own fingerprint might leave them."""
    return {
        name: (tensor * torch.empty_like(tensor, dtype=torch.float32).normal_(1, WEIGHT_NOISE)).to(tensor.dtype)
        if tensor.is_floating_point()
        else tensor
        for name, tensor in weights.items()
    }


def _jittered(pixels: Tensor, zoom: bool) -> Tensor:
    """The images as a service's preprocessing might leave them. Thumbnails are not zoomed: nobody crops those."""
    images = pixels.float()
    if zoom and min(images.shape[2:]) >= 64:
        scales = 1 / (1 + MAX_ZOOM * torch.rand(len(images), 1, 1, device=images.device))
        grid = F.affine_grid(scales * torch.eye(2, 3, device=images.device), list(images.shape), align_corners=False)
        images = F.grid_sample(images, grid, align_corners=False)
    return (images + PIXEL_NOISE * torch.randn_like(images)).clamp(0, 255)
