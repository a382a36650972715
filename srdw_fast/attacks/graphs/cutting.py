"""Removes a network's weakest channels, and every weight that reads or writes them."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from srdw_fast.attacks.graphs.axes import Factor, factors
from srdw_fast.attacks.graphs.following import follow
from srdw_fast.attacks.graphs.probe import CONVOLUTIONS, Probe
from srdw_fast.attacks.stack import Attack, with_tensors
from srdw_fast.errors import InputError
from srdw_fast.ops import Weights
from srdw_fast.transfer.ranges import check_number


@dataclass(frozen=True)
class CutChannels(Attack):
    """Removes the `amount` of each set of hidden channels or units that has the least weights.

    `example` is as for `Permute`. A network whose code states a size, as attention does, is refused.
    """

    amount: float  # the share to remove, up to 0.95
    example: Any = field(default=None, repr=False)  # an input for the model, as for `Permute`

    def __post_init__(self) -> None:
        check_number("amount", self.amount, 0, 0.95, above=True)

    def _apply(self, model: nn.Module) -> nn.Module:
        state = model.state_dict(keep_vars=True)
        tied = {entry.name: [state[name] for name in entry.names] for entry in Weights(model).entries}
        probe = Probe(model, self.example)
        layouts = {name: [factors(axis) for axis in axes] for name, axes in follow(probe, tied).items()}
        for name, layer in model.named_modules():
            if isinstance(layer, CONVOLUTIONS) and (axes := layouts.get(f"{name}.weight".lstrip("."))):
                _keep_groups(layer, axes[0])
        energies: dict[Factor, Tensor] = {}
        for name, axes in layouts.items():
            squares, parts = _by_factor(state[name], axes).float().square(), [part for axis in axes for part in axis]
            for dim, part in enumerate(parts):
                if not part.pinned:
                    own = squares.movedim(dim, 0).reshape(part.size, -1).sum(1) * (len(axes) > 1)  # matrices decide
                    energies[part] = energies.get(part, 0) + own
        if not energies:
            raise InputError("no channel of this model can be removed: each is an input or an output, or has its place")
        counts = {part: max(1, round((1 - self.amount) * part.size)) for part in energies}
        kept = {part: energy.topk(counts[part]).indices.sort().values for part, energy in energies.items()}
        new = {}
        for name, axes in layouts.items():
            tensor = _by_factor(state[name], axes)
            for dim, part in enumerate(part for axis in axes for part in axis):
                tensor = tensor.index_select(dim, kept[part]) if part in kept else tensor
            new[name] = tensor.reshape([math.prod(counts.get(p, p.size) for p in axis) for axis in axes]).clone()
        cut: nn.Module = with_tensors(model, new)
        for layer, old in zip(cut.modules(), model.modules(), strict=True):
            _restate_sizes(layer, old)
        try:
            Probe(cut, self.example)
        except InputError:
            raise InputError(
                "this network does not run with fewer channels, since its code states their number; for a language "
                "model, use Resize"
            ) from None
        return cut


def _keep_groups(layer: Any, channels: list[Factor]) -> None:
    """A grouped convolution loses channels within its groups. A depthwise one has only whole groups to lose."""
    left = layer.groups if layer.groups != layer.out_channels else 1
    for part in channels:
        part.pinned |= left > 1
        left //= part.size


def _by_factor(tensor: Tensor, axes: list[list[Factor]]) -> Tensor:
    return tensor.detach().reshape([part.size for axis in axes for part in axis])


def _restate_sizes(layer: nn.Module, old: Any) -> None:
    if not isinstance(weight := getattr(layer, "weight", None), Tensor):
        return
    if isinstance(layer, CONVOLUTIONS):
        layer.groups = len(weight) if old.groups == old.out_channels else old.groups
        layer.out_channels, layer.in_channels = len(weight), weight.shape[1] * layer.groups
    elif isinstance(layer, nn.Linear):
        layer.out_features, layer.in_features = weight.shape
    elif isinstance(layer, nn.LayerNorm | nn.RMSNorm):
        layer.normalized_shape = tuple(weight.shape)
    for name in {"num_features", "num_channels"} & vars(layer).keys():
        setattr(layer, name, len(weight))
