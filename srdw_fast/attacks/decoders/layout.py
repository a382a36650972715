"""The tensors of a transformers model that is built like Llama, and a new model made from such tensors."""

import copy
from typing import Any

from torch import Tensor

from srdw_fast.errors import InputError

State = dict[str, Tensor]
KINDS = ("llama", "mistral", "qwen2", "qwen3")
EMBEDDING, LAST_NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
# The two halves of a layer: its norm, the matrices that read the residual stream, and the one that writes to it.
HALVES = (
    ("input_layernorm", ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), "self_attn.o_proj"),
    ("post_attention_layernorm", ("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj"),
)


def state_of(model: Any, attack: object) -> State:
    """A copy in float32, with no ties."""
    kind = getattr(getattr(model, "config", None), "model_type", None)
    state = model.state_dict()
    if kind not in KINDS or HEAD not in state or any("shortcut" in name for name in state):
        raise InputError(
            f"{type(attack).__name__} needs a causal language model of the transformers library, of type "
            f"{', '.join(KINDS)}; found a {type(model).__name__}"
        )
    return {name: tensor.detach().float().clone() for name, tensor in state.items()}


def layer(number: int, name: str = "") -> str:
    return f"model.layers.{number}.{name}"


def head_size(model: Any) -> int:
    return int(model.model.layers[0].self_attn.head_dim)


def configured(model: Any, **changes: Any) -> Any:
    config = copy.deepcopy(model.config)
    config.update({"head_dim": head_size(model), **changes})
    return config


def built(kind: Any, config: Any, state: State, like: Any) -> Any:
    """A model of that class, with the dtype and on the device of `like`."""
    state = {name: tensor.to(like.dtype).contiguous() for name, tensor in state.items()}
    if config.tie_word_embeddings:
        del state[HEAD]
    model, info = kind.from_pretrained(
        None, config=config, state_dict=state, dtype=like.dtype, output_loading_info=True
    )
    if odd := [*info["missing_keys"], *info["unexpected_keys"]]:
        raise InputError(f"a {kind.__name__} cannot be made from this model: they differ in {min(odd)!r}")
    return model.to(like.device)


def whole_multiple(wanted: float, step: int) -> int:
    """The nearest. The library wants a width that the number of heads divides."""
    return max(1, round(wanted / step)) * step
