"""Which of a network's tensors `exclude` covers. Loading renames tensors and saving unties them, so contents decide."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from srdw_fast.marks.names import plain_names
from srdw_fast.ops import Weights
from srdw_fast.protection.applying.options import Options, spellings


def excluded_in(network: nn.Module, named: Any, options: Options, part: str = "") -> tuple[str, ...]:
    """The network's names for the tensors that `options` excludes in `named`: itself, or what it was loaded from."""
    weights, state = Weights(named), network.state_dict()
    options.check_names({part: weights.entries})
    plain = plain_names([name for entry in weights.entries for name in entry.names])
    return tuple(
        own
        for entry, tensor in zip(weights.entries, weights.tensors, strict=True)
        if options.excludes(spelt for name in entry.names for spelt in spellings(part, name, plain[name]))
        for own in holding(tensor, state)
    )


def holding(tensor: Tensor, among: Mapping[str, Any]) -> list[str]:
    """The names of those that have the same values."""
    alike = {name: other for name, other in among.items() if isinstance(other, Tensor) and other.shape == tensor.shape}
    return [name for name, other in alike.items() if torch.equal(other.to(tensor), tensor)]
