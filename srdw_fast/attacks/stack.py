"""What all attacks have in common, and stacks of them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from srdw_fast.attacks.networks import opened
from srdw_fast.errors import InputError
from srdw_fast.ops import Weights
from srdw_fast.vision.classifier import copy_of, unwrap

MAX_SEED = 2**32 - 1


class Attack(ABC):
    """`attack(model)` gives a new model, which shares no memory with `model`. A module comes back in eval mode.

    A path or a hub id is loaded as `apply` loads it.
    """

    @property
    def needs_network(self) -> bool:
        """False if the weights are enough, so that a mapping of tensors will do."""
        return True

    def __call__(self, model: Any) -> Any:
        if isinstance(model := opened(model, self.needs_network), nn.Module):
            model = unwrap(model)
        elif self.needs_network or not isinstance(model, Mapping):
            wanted = "a torch.nn.Module" + (" that can be run" if self.needs_network else " or a mapping of tensors")
            raise InputError(f"{type(self).__name__} needs {wanted}, not a {type(model).__name__}")
        with torch.inference_mode(False):
            attacked = self._apply(model)
        return attacked.eval() if isinstance(attacked, nn.Module) else attacked

    @abstractmethod
    def _apply(self, model: Any) -> Any: ...


def apply(model: Any, *attacks: Attack, architecture: str | None = None) -> Any:
    """The model after each attack in turn.

    A path or a hub id gives a module if an attack runs the network or `architecture` is given, and else a mapping of
    tensors. `attack_checkpoint` writes the result in the input's form.
    """
    check_stack(attacks)
    model = opened(model, any(attack.needs_network for attack in attacks), architecture)
    for attack in attacks:
        model = attack(model)
    return model


def check_stack(attacks: Any) -> None:
    if not attacks:
        raise InputError("give at least one attack")
    for attack in attacks:
        if not isinstance(attack, Attack):
            raise InputError(f"an attack is an object such as Prune(0.4); found {attack!r}")


def with_tensors(model: Any, new: Mapping[str, Tensor]) -> Any:
    """A copy of a module or a mapping that adopts the `new` tensors. One name stands for all that are tied to it."""
    weights, tensors = Weights(model), dict[str, Tensor]()
    for entry, old in zip(weights.entries, weights.tensors, strict=True):
        given = [new[name] for name in entry.names if name in new]
        tensors |= dict.fromkeys(entry.names, given[0] if given else old.clone())
    if not isinstance(model, nn.Module):
        return {name: tensors[str(name)] for name in model}
    replacements = {
        id(old): nn.Parameter(tensors[name], old.requires_grad) if isinstance(old, nn.Parameter) else tensors[name]
        for name, old in model.state_dict(keep_vars=True).items()
        if name in tensors
    }
    return copy_of(model, replacements)
