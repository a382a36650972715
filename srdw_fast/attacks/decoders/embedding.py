"""Replaces a language model's embedding, as a change of tokeniser does."""

from dataclasses import dataclass
from typing import Any

import torch

from srdw_fast.attacks.decoders.layout import EMBEDDING, HEAD
from srdw_fast.attacks.stack import MAX_SEED, Attack, with_tensors
from srdw_fast.errors import InputError
from srdw_fast.transfer.ranges import check_number


@dataclass(frozen=True)
class NewEmbedding(Attack):
    """Draws the embedding and the head afresh. The model is of no use until they are trained."""

    seed: int = 0  # seeds the new weights

    def __post_init__(self) -> None:
        check_number("seed", self.seed, 0, MAX_SEED, whole=True)

    def _apply(self, model: Any) -> Any:
        state, generator = model.state_dict(), torch.Generator().manual_seed(self.seed)
        if missing := {EMBEDDING, HEAD} - state.keys():
            raise InputError(f"NewEmbedding needs a language model that is built like Llama; found no {min(missing)!r}")
        old = {name: state[name] for name in (EMBEDDING, HEAD)}
        new = {name: torch.randn(own.shape, generator=generator).to(own) * own.std() for name, own in old.items()}
        return with_tensors(model, new)
