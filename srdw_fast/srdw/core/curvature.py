"""What a change of the core's layers costs the task, to second order (the task's term of SRDW Eq. 12).

A change d of one unit's weights costs that unit's price times the mean of (d . x)^2 over the task's inputs x. No unit
is credited for cancelling another, or for hiding below a ReLU: such changes come out when batch norms are recalibrated
or the model is trained. And a few hundred images are enough, since nothing is fitted to single ones.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from srdw_fast.srdw.core.cache import FeatureStore
from srdw_fast.srdw.core.cut import Cut
from srdw_fast.srdw.core.products import Product, Products
from srdw_fast.vision.classifier import Layer

TEMPERATURE = 1.5
"""Above 1, so that the runners-up count: predictions change between them and the winner."""
IMAGES, ROWS = 4096, 4096
"""The most images to measure, and about the most of their positions."""
LEAST_APART = 0.15
LEAST_PRICE = 0.1
"""Against the mean of the layer's units."""
DAMPING, DOUBT = 0.005, 0.5
"""The price of sheer distance, against the mean strength of the inputs, and the weight of a guess at unseen images."""


@dataclass(frozen=True)
class Response:
    """How some images' outputs respond to one layer. A batch norm's entry is a unit with a single input of 1."""

    inputs: Tensor
    """[rows, inputs]: their second moments are those of the layer's inputs, weighted by how much each one matters."""
    units: Tensor
    """[images, units]: the squared gradient of a score."""


@dataclass(frozen=True)
class Curvature:
    inputs: Tensor
    """[rows, inputs], as in `Response`."""
    prices: Tensor
    """By unit."""
    damping: float

    def strengths(self) -> Tensor:
        """The diagonal of `moments`."""
        return self.inputs.square().sum(0) + self.damping

    def moments(self, columns: Tensor) -> Tensor:
        chosen = self.inputs[:, columns]
        return chosen.T @ chosen + self.damping * torch.eye(len(columns), device=columns.device)


def curvatures(
    cut: Cut, layers: Sequence[Layer], task: FeatureStore, decoys: FeatureStore | None, locality: float
) -> dict[str, Curvature]:
    """The decoys together count for `locality` times as much as the task."""
    images, classes, found = min(IMAGES, task.count), cut.classifier.classes, {}
    aside = responses(cut, layers, decoys, _drift_probe) if decoys else {}
    for name, response in responses(cut, layers, task, _drift_probe).items():
        rows, prices = [response.inputs], response.units.mean(0)
        strength = float(response.inputs.square().sum().clamp_min(1e-20))
        if name in aside:
            rows.append(locality**0.5 * aside[name].inputs)
        # Few images leave most directions unseen. The layer's own weights show which of them its training used.
        doubt, weight = DOUBT * min(1, rows[0].shape[1] / len(rows[0])) ** 2, cut.classifier.weight(name)
        if weight.ndim > 1:
            rows.append(weight.flatten(1) * (doubt * strength) ** 0.5 / weight.norm().clamp_min(1e-20))
        prices = prices + (LEAST_PRICE + classes / images) * prices.mean().clamp_min(1e-20)
        damping = (DAMPING + doubt / 10) * strength / rows[0].shape[1]
        found[name] = Curvature(torch.cat(rows), prices, damping)
    return found


def responses(
    cut: Cut, layers: Sequence[Layer], images: FeatureStore, score: Callable[[Tensor, Tensor], Tensor]
) -> dict[str, Response]:
    """`score` is given a batch's logits and its images' numbers, and returns a sum over those images."""
    every = torch.arange(min(IMAGES, images.count), device=cut.classifier.device)
    found = {layer.name: list[Response]() for layer in layers}
    for batch in every.split(cut.classifier.batch_size):
        for name, response in _batch_responses(cut, layers, images, batch, score, ROWS * len(batch) // len(every) + 1):
            found[name].append(response)
    return {
        name: Response(torch.cat([r.inputs for r in parts]) / len(parts) ** 0.5, torch.cat([r.units for r in parts]))
        for name, parts in found.items()
        if parts
    }


def _batch_responses(
    cut: Cut,
    layers: Sequence[Layer],
    images: FeatureStore,
    batch: Tensor,
    score: Callable[[Tensor, Tensor], Tensor],
    most_rows: int,
) -> Iterator[tuple[str, Response]]:
    norms = {layer.name: cut.weights[layer.name].clone().requires_grad_() for layer in layers if layer.is_norm}
    names = {id(cut.weights[layer.name]): layer.name for layer in layers if not layer.is_norm}
    with Products(map(cut.weights.__getitem__, names.values()), nudged=True) as spy:
        total = score(cut.logits(images[batch], norms), batch)
    if not total.requires_grad:
        return
    gradients = torch.autograd.grad(total, [*norms.values(), *spy.nudges], materialize_grads=True)
    for name, gradient in zip(norms, gradients, strict=False):
        yield name, Response(gradient.new_ones(1, 1).float(), gradient.float().square()[None] / len(batch))
    for call, gradient in zip(spy.calls, gradients[len(norms) :], strict=True):
        gradient = gradient.float().movedim(1, -1) if call.weight.ndim == 4 else gradient.float()
        gradient = gradient.reshape(len(batch) if len(gradient) == len(batch) else 1, -1, gradient.shape[-1])
        # A change's effects at an image's positions are partly alike, and partly unrelated.
        alike, unrelated = gradient.sum(1).square(), gradient.square().sum(1)
        apart = (unrelated.sum() / alike.sum().clamp_min(1e-30)).clamp(LEAST_APART, 1)
        squares = (alike + unrelated) / 2 * len(gradient) / len(batch)
        yield names[id(call.weight)], Response(_weighted(call, gradient, apart, most_rows), squares)


def _weighted(call: Product, gradient: Tensor, apart: Tensor, most_rows: int) -> Tensor:
    """Half of the weight is spread evenly over the images, and half goes to those whose outputs respond most.

    Pooling averages out what sets an image's positions apart, so that counts only by the share `apart`.
    """
    sizes = gradient.norm(dim=2).nan_to_num(0, 0, 0) + 1e-20
    by_image = F.normalize(F.normalize(sizes.sum(1), dim=0, eps=1e-30).square(), 1, 0) + 1 / len(sizes)
    shares, rows = F.normalize(sizes, 1, 1, eps=1e-30), call.rows().float().reshape(*sizes.shape, -1)
    weights, rows = (shares * by_image[:, None] / 2).flatten(), (shares[:, None] @ rows).lerp(rows, apart.sqrt())
    if len(weights) <= most_rows:
        return rows.flatten(0, 1) * weights.sqrt()[:, None]
    return rows.flatten(0, 1)[weights.multinomial(most_rows, replacement=True)] / most_rows**0.5


def _drift_probe(logits: Tensor, _: Tensor) -> Tensor:
    """A random score whose squared gradient estimates the curvature of the softened outputs' KL divergence."""
    shares = (logits.detach() / TEMPERATURE).softmax(1)
    direction = torch.randn_like(shares) * shares.sqrt()
    return (logits * (direction - shares * direction.sum(1, keepdim=True))).sum()
