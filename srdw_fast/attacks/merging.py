"""What merging tools do with a fine-tune, an adapter and their base.

None of it shares code with the low-rank pattern: tensors are paired by name here, and decomposed by torch.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from srdw_fast.attacks.networks import opened
from srdw_fast.attacks.stack import with_tensors
from srdw_fast.attacks.weights import WeightAttack, floats_of, widened
from srdw_fast.checkpoints import is_stored, locate
from srdw_fast.errors import InputError
from srdw_fast.srdw.loading import read_json
from srdw_fast.transfer.ranges import check_number

_PEFT = "base_model.model."
_FIRST_FACTOR = re.compile(r"(.+)\.lora_A((?:\.[^.]+)?\.weight)")
_EMBEDDING = re.compile(r"embed|(^|\.)(wte|wpe|lm_head|shared)\.")
_OVERSAMPLING, _ROUNDS = 16, 4


@dataclass(frozen=True)
class MergeBase(WeightAttack):
    """Keeps `share` of the model's update to `base`, as a linear merge of the two does."""

    base: Any  # the public model of which this one is a fine-tune
    share: float = 0.5  # 0 gives the base, and 1 the fine-tune

    def __post_init__(self) -> None:
        check_number("share", self.share, 0, 2)

    def _apply(self, model: Any) -> Any:
        merged = {
            name: torch.lerp(base, widened(own), self.share).to(own.dtype)
            for name, own, base in _with_base(model, self.base)
        }
        return with_tensors(model, merged)


@dataclass(frozen=True)
class Extract(WeightAttack):
    """The base plus the leading `rank` directions of each matrix's update. Embeddings become the base's."""

    base: Any  # the public model of which this one is a fine-tune
    rank: int = 16  # how many directions of each update to keep

    def __post_init__(self) -> None:
        check_number("rank", self.rank, 1, 4096, whole=True)

    def _apply(self, model: Any) -> Any:
        rebuilt = {}
        for name, own, base in _with_base(model, self.base):
            if _EMBEDDING.search(name):
                rebuilt[name] = base.to(own.dtype, copy=True)
            elif own.ndim > 1:
                second, first = self._factors(own, base)
                rebuilt[name] = (base + (second @ first).view(own.shape)).to(own.dtype)
        return with_tensors(model, rebuilt)

    def _factors(self, own: Tensor, base: Tensor) -> tuple[Tensor, Tensor]:
        update = (own - base).flatten(1)
        with torch.random.fork_rng([]):  # on the host, so that the user's generators stay as they are
            torch.default_generator.manual_seed(0)
            left, values, right = torch.svd_lowrank(
                update.cpu(), min(self.rank + _OVERSAMPLING, *update.shape), _ROUNDS
            )
        roots = values[: self.rank].sqrt()
        second, first = left[:, : self.rank] * roots, (right[:, : self.rank] * roots).T
        return second.to(own.device).contiguous(), first.to(own.device).contiguous()


@dataclass(frozen=True)
class ExtractAdapter(Extract):
    """The factors alone, for each changed matrix of two dimensions: a mapping with the names of PEFT's files."""

    def _apply(self, model: Any) -> dict[str, Tensor]:
        adapter: dict[str, Tensor] = {}
        for name, own, base in _with_base(model, self.base):
            if own.ndim == 2 and not _EMBEDDING.search(name) and (own != base).any():
                module = _PEFT + name.removesuffix(".weight")
                second, first = self._factors(own, base)
                adapter |= {f"{module}.lora_A.weight": first, f"{module}.lora_B.weight": second}
        if not adapter:
            raise InputError("there is nothing to extract: no matrix differs from the base's")
        return adapter


@dataclass(frozen=True)
class MergeAdapter(WeightAttack):
    """Adds a LoRA adapter's updates to the model, which is its base. Other tensors of the adapter are left out.

    A folder's `adapter_config.json` gives the scale and the orientation, as in PEFT. Otherwise the scale is 1.
    """

    adapter: Any  # a path, a hub id or a mapping of tensors

    def _apply(self, model: Any) -> Any:
        path = locate(self.adapter) / "adapter_config.json" if is_stored(self.adapter) else None
        config = read_json(path) if path else {}
        if config.get("use_dora"):
            raise InputError(f"{self.adapter} is a DoRA adapter: merge it with PEFT")
        own, factors, merged = floats_of(model), floats_of(opened(self.adapter, needs_network=False)), {}
        for name, first in factors.items():
            if not (parts := _FIRST_FACTOR.fullmatch(name)):
                continue
            module, second = parts[1].removeprefix(_PEFT), factors.get(f"{parts[1]}.lora_B{parts[2]}")
            target = _namesake(f"{module}.weight", own)
            if target is None or second is None or second.numel() != len(second) * len(first):
                raise InputError(f"cannot merge {name!r}: it has no second factor, or the model has no such module")
            update = widened(second).flatten(1) @ widened(first).flatten(1) * _scale(config, module, len(first))
            if config.get("fan_in_fan_out") or len(update) != len(own[target]):
                update = update.T
            if (len(update), update.numel()) != (len(own[target]), own[target].numel()):
                raise InputError(f"cannot merge {name!r}: its update does not have the shape of {target!r}")
            update = update.to(own[target].device).reshape(own[target].shape)
            merged[target] = (widened(own[target]) + update).to(own[target].dtype)
        if not merged:
            raise InputError("the adapter has no LoRA factors under PEFT's names")
        return with_tensors(model, merged)


def _scale(config: Mapping[str, Any], module: str, rank: int) -> float:
    if "lora_alpha" not in config:
        return 1
    patterns = (config.get("alpha_pattern") or {}).items()
    alpha = next((one for key, one in patterns if re.fullmatch(rf"(.*\.)?({key})", module)), config["lora_alpha"])
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _with_base(model: Any, base: Any) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each tensor that the base has too, with the base's, in float32 at least."""
    theirs, found = floats_of(opened(base, needs_network=False)), False
    for name, own in floats_of(model).items():
        if (other := _namesake(name, theirs)) and theirs[other].shape == own.shape and own.numel():
            found = True
            yield name, own, theirs[other].to(own.device, torch.promote_types(own.dtype, torch.float32))
    if not found:
        raise InputError("the base has none of the model's tensors, under their names and in their shapes")


def _namesake(name: str, others: Iterable[str]) -> str | None:
    """The same name, or the only one that differs by a prefix, such as `distilbert.`."""
    if name in others:
        return name
    alike = [other for other in others if other.endswith(f".{name}") or name.endswith(f".{other}")]
    return alike[0] if len(alike) == 1 else None
