"""Shape the key samples, before their labels exist, into inputs that the core can tell from everything else.

A core can give a sample a wide margin at no cost to the task only where the sample's features are large, unlike the
task's and unlike the other samples'. So each is moved to widen the volume that all of them span, in units of the task's
spread, while its logits stay level. No label enters, so the p-value's assumptions hold as before.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import cycle

import torch
from torch import Tensor
from torch.nn import functional as F

from srdw_fast import progress
from srdw_fast.ops.precision import autocast
from srdw_fast.srdw.core.cache import Cache, jittered
from srdw_fast.srdw.core.cut import Cut, Features, Variant
from srdw_fast.srdw.core.products import Products
from srdw_fast.srdw.samples.looks import smoothed
from srdw_fast.srdw.samples.pool import grain_of

LEVELNESS, DAMPING = 1.4, 0.005
STEP, STEP_GROWTH = 20.0, 0.2
"""The longest step, in levels. A run of more steps can afford longer ones."""
TASK_DIRECTIONS = 256
WIDE = 512
"""A layer with fewer inputs has less room to set samples apart in, and counts for less."""


def _inputs(spy: Products) -> dict[int, Tensor]:
    """By the `id` of the weight, with the units on the last axis."""
    return {id(c.weight): c.inputs.movedim(1, -1) if c.weight.ndim == 4 else c.inputs for c in spy.calls}


def _through(cut: Cut, layers: Collection[str], features: Features, weights: Mapping[str, Tensor]) -> list[Tensor]:
    """The logits, and then the inputs of each of the layers, in rows of one image."""
    with Products(weights[name] for name in layers) as spy:
        logits = cut.logits(features, weights)
    return [logits, *(x.reshape(len(logits), -1, x.shape[-1]).mean(1).float() for x in _inputs(spy).values())]


def steerable(cut: Cut, layers: Collection[str], pixels: Tensor) -> list[str]:
    """The layers whose inputs follow the images, batch first and with a gradient. A detached backbone leaves none."""
    inputs, shapes = cut.classifier.inputs(pixels[[0, 0, 0]]).requires_grad_(), []
    for batch in (inputs[:2], inputs):
        with Products(cut.weights[name] for name in layers) as spy:
            with autocast(cut.classifier.device):
                features = cut.below(batch.clone(), cut.weights)
            cut.logits(features)
        shapes.append({weight: len(x) / len(batch) for weight, x in _inputs(spy).items() if x.requires_grad})
    return [name for name in layers if shapes[0].get(id(cut.weights[name]), 0) == shapes[1].get(id(cut.weights[name]))]


@torch.no_grad()
def task_inputs(cut: Cut, layers: Collection[str], cache: Cache, images: Tensor) -> list[Tensor]:
    """What each of the layers is given on these of the task's images."""
    found = [_through(cut, layers, cache.task[at], cut.weights)[1:] for at in images.split(cut.classifier.batch_size)]
    return [torch.cat(batches) for batches in zip(*found, strict=True)]


def _whitening(task: Tensor) -> Callable[[Tensor], Tensor]:
    """Shrinks the directions that the task uses. Those that it leaves alone count as DAMPING of its mean strength."""
    mean = DAMPING * task.square().mean().clamp_min(1e-20)
    _, values, directions = torch.svd_lowrank(task, min(TASK_DIRECTIONS, *task.shape))
    shrink = 1 - (1 + values.square() / len(task) / mean).rsqrt()
    return lambda found: (found - (found @ directions * shrink) @ directions.T) / (mean * task.shape[1]).sqrt()


def _shortfall(logits: Tensor) -> Tensor:
    """The RMS, over the labels that a sample may draw, of how far the label's logit lies below an even chance."""
    return ((logits.log_softmax(1) + math.log(logits.shape[1])).square().mean(1) + 1e-6).sqrt()


def steer(
    cut: Cut,
    layers: Collection[str],
    task: Sequence[Tensor],
    samples: Tensor,
    variants: Sequence[Variant],
    reach: float,
    steps: int,
    limits: Tensor,
) -> Tensor:
    """The key samples' pixels, each moved by at most `reach` levels RMS, and no rougher than `limits`.

    `task` has the steerable `layers`' inputs.
    """
    device, size = cut.classifier.device, cut.classifier.batch_size
    start, grain = samples.to(device).float(), grain_of(*samples.shape[2:])
    whitenings = [_whitening(inputs) for inputs in task]  # Each set gets its own random sketch of the task.

    def measure(pixels: Tensor, weights: Mapping[str, Tensor]) -> tuple[Tensor, list[Tensor]]:
        with autocast(device):
            features = cut.below(cut.classifier.inputs(pixels), weights)
        logits, *inputs = _through(cut, layers, features, weights)
        return logits, [whiten(found) for whiten, found in zip(whitenings, inputs, strict=True)]

    change = start.new_zeros(*samples.shape[:2], *(-(-side // grain) for side in samples.shape[2:])).requires_grad_()

    def moved(chunk: slice) -> Tensor:
        pixels = (start[chunk] + F.interpolate(change[chunk], samples.shape[2:], mode="bilinear")).clamp(0, 255)
        return smoothed(pixels, limits).clamp(0, 255)

    chunks = [slice(first, first + size) for first in range(0, len(samples), size)]
    # A chunk is judged among the others' latest features, which keeps memory small.
    latest = [inputs.new_zeros(len(samples), inputs.shape[1]) for inputs in task]
    shares = F.normalize(torch.tensor([min(rows.shape[1], WIDE) for rows in task]).to(device, torch.double), 1, 0)
    optimiser, jitter = (
        torch.optim.Adam([change], betas=(0.7, 0.9), eps=1e-20),
        0.01 * torch.eye(len(samples)).to(device),
    )
    for step, variant in zip(progress.each(range(steps), "steering"), cycle(variants), strict=False):
        optimiser.zero_grad()
        for chunk in chunks:
            logits, found = measure(jittered(moved(chunk), zoom=step % 2 == 1), variant.weights)
            latest = [
                old.slice_scatter(new, 0, chunk.start, chunk.stop) for old, new in zip(latest, found, strict=True)
            ]
            volume = torch.stack([torch.logdet((rows @ rows.T + jitter).double()) for rows in latest]) @ shares
            (LEVELNESS * _shortfall(logits).sum() - volume).backward()
            latest = [rows.detach() for rows in latest]
        torch.nan_to_num_(change.grad, 0, 0, 0)  # type: ignore[arg-type]
        optimiser.param_groups[0]["lr"] = min(STEP + STEP_GROWTH * steps, reach / 2) * (1 - 0.8 * step / steps)
        optimiser.step()
        with torch.no_grad():
            change.renorm_(2, 0, reach * math.sqrt(change[0].numel()))
    return moved(slice(None)).detach().round().byte().cpu()
