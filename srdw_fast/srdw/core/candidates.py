"""Which layers the core is drawn from, and a shortlist of their weights for module risk minimisation."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from srdw_fast.errors import InputError
from srdw_fast.srdw.core.budget import CHEAP_STEP
from srdw_fast.srdw.core.cache import Cache, FeatureStore
from srdw_fast.srdw.core.cut import Cut
from srdw_fast.srdw.core.objective import drift_probe, lead
from srdw_fast.srdw.settings import Settings
from srdw_fast.vision.classifier import Classifier, Layer

FISHER_BATCHES, FISHER_BATCH = 16, 8
MOVING_UNITS = 48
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
    """0.05% of the weights, as in the paper. A small model needs a larger share to hold its samples at no cost."""
    total = sum(parameter.numel() for parameter in classifier.parameters())
    if total // 2000 >= 125 * max(40, sample_count):
        return total // 2000
    return max(250 * max(40, sample_count), min(total // 50, 20_000))


@dataclass(frozen=True)
class Candidates:
    indices: dict[str, Tensor]
    """Flat and ascending, by tensor. The fields below list the candidates in this order."""
    units: Tensor
    """The RMS of each candidate's tensor: changes are counted in it, so that one learning rate fits every model."""
    sensitivity: Tensor
    """The damped root of the task's Fisher information, per unit."""
    required: Tensor
    """Batch-norm entries, which are in the core by the user's choice."""


def shortlist(
    cut: Cut,
    cache: Cache,
    samples: FeatureStore,
    labels: Tensor,
    layers: Sequence[Layer],
    count: int,
    norm_share: float,
) -> Candidates:
    """The `count` weights with the highest squared sample gradient over task Fisher information, and the norms' share.

    Each sample has one vote to spread, so that easy ones cannot crowd out hard ones. Zeros are never chosen: a pruned
    model stays pruned.
    """
    originals = [cut.classifier.weight(layer.name) for layer in layers]
    sizes = [weight.numel() for weight in originals]
    units = torch.cat([weight.square().mean().sqrt().expand(weight.numel()) for weight in originals])
    free = {layer.name: cut.weights[layer.name].clone().requires_grad_() for layer in layers}

    def squared_gradient(scalar: Tensor) -> Tensor:
        gradients = torch.autograd.grad(scalar, list(free.values()), materialize_grads=True)
        return torch.cat([gradient.flatten().float() for gradient in gradients]).mul_(units).square_()

    fisher = torch.zeros_like(units)
    for images in torch.randint(cache.task.count, (FISHER_BATCHES, FISHER_BATCH), device=labels.device):
        fisher += squared_gradient(drift_probe(cut.logits(cache.task[images], free)))
    fisher = fisher / fisher.mean().clamp_min(1e-30) + 1
    votes = torch.zeros_like(units)
    for sample in torch.arange(len(labels), device=labels.device).split(1):
        worth = squared_gradient(lead(cut.logits(samples[sample], free), labels[sample]).sum()).div_(fisher)
        votes += worth.div_(worth.sum().clamp_min(1e-30))
    if not votes.isfinite().all():
        raise InputError("the model's gradients are NaN or infinite on these images")
    if cut.stored:
        by_unit = votes.split(sizes)[list(free).index(cut.stored)].view(len(free[cut.stored]), -1)
        by_unit[by_unit.sum(1).argsort(descending=True)[MOVING_UNITS:]] = 0

    is_norm = torch.cat([torch.full((size,), layer.is_norm) for layer, size in zip(layers, sizes, strict=True)]).to(
        votes.device
    )
    eligible = torch.cat([weight.flatten() != 0 for weight in originals]) & (votes > 0)
    chosen = torch.zeros_like(eligible)
    for among, wanted in ((eligible & ~is_norm, count), (eligible & is_norm, round(norm_share * int(is_norm.sum())))):
        chosen[votes.where(among, -1).topk(min(wanted, int(among.sum())), sorted=False).indices] = True
    if not chosen.any():
        raise InputError(f"no non-zero weight of {', '.join(free)} affects the model's output")
    indices = {
        name: piece.nonzero()[:, 0] for name, piece in zip(free, chosen.split(sizes), strict=True) if piece.any()
    }
    return Candidates(indices, units[chosen], fisher[chosen].sqrt(), is_norm[chosen])
