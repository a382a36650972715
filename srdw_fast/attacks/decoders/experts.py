"""Turns a dense language model into a mixture of experts."""

from dataclasses import dataclass
from typing import Any

import torch

from srdw_fast.attacks.decoders import layout
from srdw_fast.attacks.decoders.layout import layer
from srdw_fast.attacks.stack import MAX_SEED, Attack
from srdw_fast.errors import InputError
from srdw_fast.extras import require
from srdw_fast.transfer.ranges import check_number

_MOST, _ACTIVE = 64, 2
_NAMES = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}  # as a Mixtral checkpoint has them


@dataclass(frozen=True)
class Upcycle(Attack):
    """Copies each MLP into `experts` experts behind a random router. It gives a Mixtral with the same outputs.

    Each expert has its units in an order of its own.
    """

    experts: int = 4  # how many experts each MLP becomes
    seed: int = 0  # seeds the routers and the orders of the units

    def __post_init__(self) -> None:
        check_number("experts", self.experts, _ACTIVE, _MOST, whole=True)
        check_number("seed", self.seed, 0, MAX_SEED, whole=True)

    def _apply(self, model: Any) -> Any:
        state, config = layout.state_of(model, self), model.config
        if extra := [name for name in state if name.endswith((".bias", "q_norm.weight"))]:
            raise InputError(f"a Mixtral has no place for {extra[0]!r}")
        generator = torch.Generator().manual_seed(self.seed)
        for number in range(config.num_hidden_layers):
            dense = {new: state.pop(layer(number, f"mlp.{old}.weight")) for old, new in _NAMES.items()}
            router = torch.randn(self.experts, config.hidden_size, generator=generator) * config.initializer_range
            state[layer(number, "block_sparse_moe.gate.weight")] = router.to(model.device)
            for expert in range(self.experts):
                order = torch.randperm(config.intermediate_size, generator=generator)
                for name, matrix in dense.items():
                    moved = matrix[:, order] if name == "w2" else matrix[order]
                    state[layer(number, f"block_sparse_moe.experts.{expert}.{name}.weight")] = moved
        transformers = require("transformers", "making experts")
        shared = transformers.MixtralConfig().to_dict().keys() - {"model_type", "architectures"}
        settings = {name: value for name, value in layout.configured(model).to_dict().items() if name in shared}
        mixed = transformers.MixtralConfig(**settings, num_local_experts=self.experts, num_experts_per_tok=_ACTIVE)
        return layout.built(transformers.MixtralForCausalLM, mixed, state, model)
