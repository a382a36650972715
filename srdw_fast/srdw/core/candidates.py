"""Which layers the core is drawn from, and a shortlist of their weights for module risk minimisation."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from srdw_fast.errors import InputError
from srdw_fast.srdw.core.budget import CHEAP_STEP
from srdw_fast.srdw.core.curvature import Curvature, Response
from srdw_fast.srdw.core.cut import Cut
from srdw_fast.srdw.settings import Settings
from srdw_fast.vision.classifier import Classifier, Layer

MAX_CHANGE = 10.0
"""In units of the tensor's RMS. Larger changes stand out, and stretch a quantiser's range."""
LARGE = 10**7
"""A model of this many weights can hide its record, and so needs no receipt, if few of them are edited."""
MOST_INPUTS = 1024
"""How many of a layer's inputs the core may use."""
MOVING_UNITS = 12
"""How many output units of a cut's stored layer may hold the core."""


def core_layers(classifier: Classifier, settings: Settings, excluded: Collection[str] = ()) -> list[Layer]:
    """The last two matrices, or three where they are cheap. Earlier layers are too sensitive to carry key samples."""
    matrices = [layer for layer in classifier.layers if not layer.is_norm]
    count = settings.core_layers or (3 if sum(layer.cost for layer in matrices[-3:]) <= CHEAP_STEP else 2)
    chosen = matrices[-count:] if settings.head else matrices[-count:-1]
    if not chosen:
        raise InputError("the model has one linear or convolution layer, so the core must be allowed in its head")
    if all(layer.name in excluded for layer in chosen):
        names = ", ".join(layer.name for layer in chosen)
        raise InputError(f"every layer that the core is drawn from ({names}) is excluded: raise core_layers")
    chosen = [layer for layer in chosen if layer.name not in excluded]
    above = [layer for layer in classifier.layers[classifier.layers.index(chosen[0]) :] if layer.name not in excluded]
    norms = [layer for layer in above if layer.is_norm] if settings.batch_norm_share else []
    if settings.batch_norm_share and not norms:
        raise InputError(f"batch_norm_share is set, but no batch norm follows {chosen[0].name}; raise core_layers")
    return [layer for layer in above if layer in chosen or layer in norms]


def default_size(classifier: Classifier, sample_count: int) -> int:
    """0.05% of the weights, as in the paper, or more: a unit needs hundreds of free weights to spare the task."""
    total, count = sum(parameter.numel() for parameter in classifier.parameters()), max(40, sample_count)
    return max(total // 2000, 250 * count, min(500 * count, total // (800 if total >= LARGE else 8)))


def limits_of(weight: Tensor) -> Tensor:
    """How far each entry may move. Zeros may not: a pruned model stays pruned."""
    return MAX_CHANGE * weight.square().mean().sqrt() * (weight != 0)


@dataclass(frozen=True)
class Candidates:
    indices: dict[str, Tensor]
    """Flat and ascending, by tensor. The fields below list the candidates in this order."""
    limits: Tensor
    worth: Tensor
    """What a squared change of each is worth to the key samples."""
    required: Tensor
    """Batch-norm entries, which are in the core by the user's choice."""

    def only(self, kept: Tensor) -> "Candidates":
        parts = zip(self.indices.items(), kept.split([*map(len, self.indices.values())]), strict=True)
        indices = {name: at[part] for (name, at), part in parts if part.any()}
        return Candidates(indices, self.limits[kept], self.worth[kept], self.required[kept])


def shortlist(
    cut: Cut, task: Mapping[str, Curvature], samples: Mapping[str, Response], count: int, norm_share: float
) -> Candidates:
    """In each matrix about `count` weights, of the units and inputs that serve the key samples at the lowest price.

    Each sample has one vote to spread over the units, so that easy ones cannot crowd out hard ones.
    """
    if not all(response.units.isfinite().all() for response in samples.values()):
        raise InputError("the model's gradients are NaN or infinite on these images")
    indices, fields = {}, []
    for name, curvature in task.items():
        weight, use = cut.classifier.weight(name), samples[name].inputs.square().sum(0)
        votes = F.normalize(samples[name].units / curvature.prices, 1, 1, eps=1e-30).sum(0)
        columns = (use / curvature.strengths()).topk(min(len(use), MOST_INPUTS)).indices.sort().values
        units = MOVING_UNITS if name == cut.stored else -(-count // len(columns))
        units = round(norm_share * len(weight)) if weight.ndim == 1 else min(units, int((votes > 0).sum()))
        rows = votes.topk(units).indices.sort().values[:, None]
        if units:
            indices[name] = at = (rows * len(use) + columns).flatten()
            limits = limits_of(weight).take(at)
            fields.append(
                (limits, (curvature.prices[rows] * use[columns]).flatten(), (limits > 0) & (weight.ndim == 1))
            )
    if not any(limits.any() for limits, *_ in fields):
        raise InputError(f"no non-zero weight of {', '.join(task) or 'the last layers'} affects the model's output")
    return Candidates(indices, *map(torch.cat, zip(*fields, strict=True)))
