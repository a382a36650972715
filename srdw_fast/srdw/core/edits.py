"""A core as a list of edits, and as the tensors that bear them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from srdw_fast.srdw.core.cut import Cut, Weights

Core = Mapping[str, tuple[Tensor, Tensor]]
"""Flat indices and new values, by tensor."""


def edited(cut: Cut, core: Core, variant: Weights | None = None) -> dict[str, Tensor]:
    """The cut's own weights or a variant's, with the core's changes added to copies of its tensors."""
    weights = dict(variant or cut.weights)
    for name, (indices, values) in core.items():
        new, old = weights[name].clone(), cut.classifier.weight(name)
        indices = indices.to(new.device)
        new[torch.unravel_index(indices, old.shape)] += (values.to(old) - old.take(indices)).to(new)
        weights[name] = new
    return weights


def written(old: Tensor, edits: tuple[Tensor, Tensor] | None) -> Tensor:
    """A contiguous copy of one tensor, with its edits if it has any."""
    new = old.clone(memory_format=torch.contiguous_format)
    if edits:
        new.view(-1)[edits[0].to(new.device)] = edits[1].to(new)
    return new


def differences(old: Weights, new: Weights) -> Core:
    """The edits that make the new tensors from the old."""
    changed = {name: (tensor != old[name]).flatten().nonzero()[:, 0] for name, tensor in new.items()}
    return {name: (at, new[name].take(at)) for name, at in changed.items() if len(at)}
