"""The images that an embedding works with: Algorithm 1's first loop."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from srdw_fast.keys import Key
from srdw_fast.srdw.samples.pool import Group, Pool, add_texture, composites, generate_pool
from srdw_fast.srdw.settings import Settings
from srdw_fast.vision.classifier import Classifier
from srdw_fast.vision.pixels import read_images, renumbered

POOL_SIZE = 512
MAX_TASK_PIXELS = 1000 * 224 * 224
MOST_HELD_OUT, LEAST_HELD_OUT = 1000, 100
"""Of each domain. It is a fifth, or up to a third where that would be too few."""
SYNTHETIC = -1


@dataclass(frozen=True)
class Material:
    samples: Tensor
    """The key samples' pixels, before steering."""
    domains: list[Tensor]
    """The source's images and the target's, each shuffled, less those held out."""
    task: Tensor
    """Those and the available samples, shuffled together."""
    origins: Tensor
    """For each of those, the number of its domain, or SYNTHETIC."""
    held_out: list[Tensor]
    """By domain."""
    pool: Pool | None


def prepare(
    classifier: Classifier,
    key: Key,
    source: Any,
    target: Any,
    samples: int | Tensor,
    settings: Settings,
    most_images: int,
) -> Material:
    """`samples` is how many key samples to make, or the pixels of some that exist."""
    form, (low, high) = classifier.format, settings.thresholds
    limit = settings.task_samples or min(most_images, MAX_TASK_PIXELS // (form.height * form.width))
    source_images = read_images(source, form, limit, "source")
    target_images = None if target is None else renumbered(read_images(target, form, limit, "target"), target, source)
    given = [images.pixels[torch.randperm(len(images))] for images in (source_images, target_images) if images]
    held, domains = zip(*(p.tensor_split([_held_out(len(p))]) for p in given), strict=True)
    task, pool = torch.cat(domains), None
    if isinstance(samples, int):
        size = max(POOL_SIZE, math.ceil((samples + 1) / (high - low)))
        pool = generate_pool(source_images, target_images, size, (low, high), settings.vae_steps, classifier.device)
        if settings.composite:
            halves = task[torch.randperm(len(task))[: 4 * samples]]
            drawn = composites(halves, classifier.predict(halves), samples)
        else:
            drawn = pool.pixels(Group.KEY, samples)
        samples = add_texture(drawn, settings.texture, np.random.default_rng(list(key.derive("srdw textures"))))
        task = torch.cat([task, pool.pixels(Group.AVAILABLE, len(task) // 10)])
    origins = torch.cat([torch.full((len(pixels),), number) for number, pixels in enumerate(domains)])
    origins, order = F.pad(origins, (0, len(task) - len(origins)), value=SYNTHETIC), torch.randperm(len(task))
    return Material(samples, list(domains), task[order], origins[order], list(held), pool)


def _held_out(images: int) -> int:
    return min(MOST_HELD_OUT, max(images // 5, min(LEAST_HELD_OUT, images // 3)))
