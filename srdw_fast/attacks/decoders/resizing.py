"""Makes a language model narrower or shallower, as Minitron does, or wider or deeper."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from srdw_fast.attacks.decoders import layout
from srdw_fast.attacks.decoders.layout import EMBEDDING, HALVES, HEAD, LAST_NORM, State, layer
from srdw_fast.attacks.stack import MAX_SEED, Attack
from srdw_fast.transfer.ranges import check_number

_MOST = 4
_NEW = -1  # in a choice of places


@dataclass(frozen=True)
class Resize(Attack):
    """Multiplies the residual stream's `width` and the numbers of MLP `units`, attention `heads` and `layers`.

    Below 1, the units with the least weights go, and the layers just before the last. Above 1, what is added writes
    nothing to the stream until it is trained. Heads that share their keys come and go together.
    """

    width: float = 1  # the factor for the residual stream's width
    units: float = 1  # the factor for each MLP's number of units
    heads: float = 1  # the factor for the number of attention heads
    layers: float = 1  # the factor for the number of layers
    seed: int = 0  # seeds what is added

    def __post_init__(self) -> None:
        for name in ("width", "units", "heads", "layers"):
            check_number(name, getattr(self, name), 0, _MOST, above=True)
        check_number("seed", self.seed, 0, MAX_SEED, whole=True)

    def _apply(self, model: Any) -> Any:
        old, config = layout.state_of(model, self), model.config
        groups, units, depth = (
            layout.whole_multiple(factor * count, 1)
            for factor, count in (
                (self.heads, config.num_key_value_heads),
                (self.units, config.intermediate_size),
                (self.layers, config.num_hidden_layers),
            )
        )
        heads = groups * config.num_attention_heads // config.num_key_value_heads
        width = layout.whole_multiple(self.width * config.hidden_size, heads)
        generator = torch.Generator().manual_seed(self.seed)
        writers = [layer(n, f"{half[2]}.weight") for n in range(config.num_hidden_layers) for half in HALVES]
        stream = _chosen(torch.stack([old[name].square().sum(1) for name in writers]).sum(0), width, generator)
        gain = (config.hidden_size / width) ** 0.5  # a norm's mean is now over more, or fewer
        state = {name: _taken(old[name], 1, stream) for name in (EMBEDDING, HEAD)}
        state[LAST_NORM] = gain * _taken(old[LAST_NORM], 0, stream)
        counts = (config.num_key_value_heads, groups), (config.intermediate_size, units)
        sources = _sources(config.num_hidden_layers, depth)
        for number, source in enumerate(sources):
            own = {name.removeprefix(layer(source)): old[name] for name in old if name.startswith(layer(source))}
            for half, sizes in zip(HALVES, counts, strict=True):
                _resize(own, half, sizes, stream, generator)
                own[f"{half[0]}.weight"] *= gain
                for name in own.keys() & {f"{half[2]}.weight", f"{half[2]}.bias"} if source in sources[:number] else ():
                    own[name].zero_()
            state |= {layer(number, name): tensor.clone() for name, tensor in own.items()}
        changes = {"num_key_value_heads": groups, "num_attention_heads": heads, "num_hidden_layers": depth}
        new = layout.configured(model, hidden_size=width, intermediate_size=units, **changes)
        if kinds := getattr(config, "layer_types", None):
            new.layer_types = [kinds[source] for source in sources]
        return layout.built(type(model), new, state, model)


def _resize(
    own: State, half: tuple[str, tuple[str, ...], str], sizes: tuple[int, int], stream: Tensor, generator: Any
) -> None:
    """One half of a layer, from the first number of units to the second."""
    (norm, readers, writer), (before, after) = half, sizes
    energy = own[f"{writer}.weight"].square().sum(0).view(before, -1).sum(1)
    chosen = _chosen(energy, after, generator)

    def places(length: int) -> Tensor:
        inner = torch.arange(length // before)
        return torch.where(chosen[:, None] == _NEW, _NEW, chosen[:, None] * len(inner) + inner).flatten()

    for name in readers:
        old, rows = own[f"{name}.weight"], places(len(own[f"{name}.weight"]))
        own[f"{name}.weight"] = new = _taken(_taken(old, 0, rows), 1, stream)
        fresh = torch.randn(int((rows == _NEW).sum()), len(stream), generator=generator)
        new[rows == _NEW] = fresh.to(old) * old.std()
        if f"{name}.bias" in own:
            own[f"{name}.bias"] = _taken(own[f"{name}.bias"], 0, rows)
    own[f"{writer}.weight"] = _taken(own[f"{writer}.weight"], 1, places(own[f"{writer}.weight"].shape[1]))
    for name in own.keys() & {f"{norm}.weight", f"{writer}.weight", f"{writer}.bias"}:
        own[name] = _taken(own[name], 0, stream)


def _chosen(energy: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """The strongest units in their order, with any new ones scattered among them."""
    kept = energy.cpu().topk(min(count, len(energy))).indices.sort().values
    places = torch.full((count,), _NEW)
    places[torch.randperm(count, generator=generator)[: len(kept)].sort().values] = kept
    return places


def _taken(tensor: Tensor, dim: int, places: Tensor) -> Tensor:
    """A copy, with zeros for what is new."""
    places = places.to(tensor.device)
    return tensor.index_select(dim, places.clamp(min=0)).index_fill_(dim, (places == _NEW).nonzero()[:, 0], 0)


def _sources(before: int, after: int) -> list[int]:
    """The layer that each new one is made from."""
    if after <= before:
        return [*range(after - 1), before - 1]
    return [number * before // after for number in range(after)]
