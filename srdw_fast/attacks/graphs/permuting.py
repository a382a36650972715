"""Shuffles a network's hidden units without changing what it computes."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from srdw_fast.attacks.graphs.axes import Axis, Factor, factors
from srdw_fast.attacks.graphs.following import follow
from srdw_fast.attacks.graphs.probe import Probe
from srdw_fast.attacks.stack import MAX_SEED, Attack, with_tensors
from srdw_fast.attacks.weights import matrices_of
from srdw_fast.errors import InputError
from srdw_fast.ops import Weights
from srdw_fast.transfer.ranges import check_number


@dataclass(frozen=True)
class Permute(Attack):
    """Shuffles every set of units that can move: channels, residual streams, MLP units, attention heads.

    `example` is a batch, or a tuple or mapping of arguments, for a model whose input cannot be guessed.
    """

    seed: int = 0  # seeds the new orders
    example: Any = field(default=None, repr=False)  # an input for the model; by default one is guessed

    def __post_init__(self) -> None:
        check_number("seed", self.seed, 0, MAX_SEED, whole=True)

    def _apply(self, model: nn.Module) -> nn.Module:
        state = model.state_dict(keep_vars=True)
        tied = {entry.name: [state[name] for name in entry.names] for entry in Weights(model).entries}
        probe, orders, moved = Probe(model, self.example), _Orders(self.seed), dict[str, Tensor]()
        for name, axes in follow(probe, tied).items():
            for dim, axis in enumerate(axes):
                if not all(factor.pinned for factor in factors(axis)):
                    moved[name] = _reordered(moved.get(name, state[name].detach()), dim, orders.of(axis))
        matrices = matrices_of(model)
        left = [name for name in matrices if name not in moved]
        if len(left) == len(matrices):
            raise InputError(
                "no unit of this model can be permuted: each is an input or an output, or passes through an operation "
                "that depends on its place"
            )
        permuted = with_tensors(model, moved)
        probe.require_same(permuted, "permuting")
        if left:
            warnings.warn(
                f"{len(left)} of {len(matrices)} matrices keep their order, since they did not run in eval mode or "
                f"their units cannot move; the first is {left[0]!r}",
                stacklevel=3,
            )
        return permuted


class _Orders:
    def __init__(self, seed: int) -> None:
        self._generator = torch.Generator().manual_seed(seed)
        self._drawn: dict[Factor, Tensor] = {}

    def of(self, axis: Axis) -> Tensor:
        order = torch.zeros(1, dtype=torch.int64)
        for factor in factors(axis):
            if factor not in self._drawn:
                size = factor.size
                self._drawn[factor] = (
                    torch.arange(size) if factor.pinned else torch.randperm(size, generator=self._generator)
                )
            order = (order[:, None] * factor.size + self._drawn[factor]).flatten()
        return order


def _reordered(tensor: Tensor, dim: int, order: Tensor) -> Tensor:
    return tensor.index_select(dim, order.to(tensor.device))
