"""Changes the basis of the residual stream: once for all, or for each half of each layer."""

import functools
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from srdw_fast import progress
from srdw_fast.attacks.decoders import layout
from srdw_fast.attacks.decoders.layout import EMBEDDING, HALVES, HEAD, LAST_NORM, State, layer
from srdw_fast.attacks.graphs.probe import Probe
from srdw_fast.attacks.stack import MAX_SEED, Attack
from srdw_fast.errors import InputError
from srdw_fast.transfer.ranges import check_number
from srdw_fast.vision.modes import evaluating

_LENGTH = 128  # of each text of random tokens


@dataclass(frozen=True)
class Rotate(Attack):
    """Folds each norm's gains into the matrices after it, and rotates the residual stream at random, as QuaRot does.

    The outputs stay the same. A head that was tied to the embedding becomes a matrix of its own.
    """

    seed: int = 0  # seeds the rotation

    def __post_init__(self) -> None:
        check_number("seed", self.seed, 0, MAX_SEED, whole=True)

    def _apply(self, model: Any) -> Any:
        state, config = layout.state_of(model, self), model.config
        normal = torch.randn(config.hidden_size, config.hidden_size, generator=torch.Generator().manual_seed(self.seed))
        _rebase(state, [torch.linalg.qr(normal).Q.to(model.device)] * (2 * config.num_hidden_layers + 1))
        rotated = layout.built(type(model), layout.configured(model, tie_word_embeddings=False), state, model)
        Probe(model).require_same(rotated, "rotating")
        return rotated


@dataclass(frozen=True)
class Slice(Attack):
    """Gives each half of each layer the basis of its input's principal directions, less the weakest `amount` of them.

    That is SliceGPT's method. The directions come from `tokens`, a batch of token ids, or else from random tokens.
    The result has a matrix on each shortcut, which the transformers library cannot load again.
    """

    amount: float  # the share of the residual stream to drop, up to 0.9
    seed: int = 0  # seeds the random tokens
    tokens: Tensor | None = field(default=None, repr=False)  # token ids to calibrate on, with a row for each text

    def __post_init__(self) -> None:
        check_number("amount", self.amount, 0, 0.9)
        check_number("seed", self.seed, 0, MAX_SEED, whole=True)
        tokens = self.tokens
        if tokens is not None and not (isinstance(tokens, Tensor) and tokens.ndim == 2 and tokens.dtype == torch.int64):
            raise InputError("tokens must be a tensor of token ids, with a row for each text")

    def _apply(self, model: Any) -> Any:
        state, config = layout.state_of(model, self), model.config
        width = layout.whole_multiple((1 - self.amount) * config.hidden_size, config.num_attention_heads)
        bases = [torch.linalg.eigh(moments).eigenvectors.flip(1)[:, :width] for moments in self._moments(model)]
        _rebase(state, bases)
        config = layout.configured(model, hidden_size=width, tie_word_embeddings=False)
        sliced = layout.built(type(model), config, state, model)
        shortcuts = [(after.T @ before).to(model.dtype) for before, after in pairwise(bases)]
        for number, block in enumerate(sliced.model.layers):
            sliced.model.layers[number] = _SlicedLayer(block, *shortcuts[2 * number : 2 * number + 2])
        sliced.__class__ = _sliced_class(model.__class__)
        return sliced

    def _moments(self, model: Any) -> list[Tensor]:
        """The second moments of the normalised stream before each norm."""
        config, generator = model.config, torch.Generator().manual_seed(self.seed)
        shape = (1 + 2 * config.hidden_size // _LENGTH, _LENGTH)
        tokens = torch.randint(config.vocab_size, shape, generator=generator) if self.tokens is None else self.tokens
        if not tokens.numel() or tokens.min() < 0 or tokens.max() >= config.vocab_size:
            raise InputError(f"tokens must be one or more ids from 0 to {config.vocab_size - 1:,}")
        norms = [*(getattr(block, half[0]) for block in model.model.layers for half in HALVES), model.model.norm]
        moments = {norm: torch.zeros(config.hidden_size, config.hidden_size, device=model.device) for norm in norms}

        def note(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            stream = nn.functional.normalize(inputs[0].float().flatten(0, -2))
            moments[norm].addmm_(stream.T, stream)

        hooks = [norm.register_forward_pre_hook(note) for norm in norms]
        try:
            with evaluating(model), torch.no_grad(), progress.steps("calibrate", len(tokens), "text") as step:
                for text in tokens.to(model.device):
                    model.model(text[None], use_cache=False)
                    step("")
        finally:
            for hook in hooks:
                hook.remove()
        return list(moments.values())


def _rebase(state: State, bases: list[Tensor]) -> None:
    """`bases` has orthonormal columns for the stream before each norm."""

    def fold(norm: str, readers: list[str], basis: Tensor) -> None:
        for name in readers:
            state[name] = (state[name] * state[norm]) @ basis
        state[norm] = torch.full_like(basis[0], (len(basis) / basis.shape[1]) ** 0.5)  # the mean is now over fewer

    state[EMBEDDING] = state[EMBEDDING] @ bases[0]
    for at in range(len(bases) - 1):
        (norm, readers, writer), prefix = HALVES[at % 2], layer(at // 2)
        fold(f"{prefix}{norm}.weight", [f"{prefix}{name}.weight" for name in readers], bases[at])
        for name in state.keys() & {f"{prefix}{writer}.weight", f"{prefix}{writer}.bias"}:
            state[name] = bases[at + 1].T @ state[name]
    fold(LAST_NORM, [HEAD], bases[-1])


class _SlicedLayer(nn.Module):
    """Each shortcut carries the stream into the next basis."""

    def __init__(self, block: Any, attention_shortcut: Tensor, mlp_shortcut: Tensor) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = block.input_layernorm, block.self_attn
        self.post_attention_layernorm, self.mlp = block.post_attention_layernorm, block.mlp
        self.attention_shortcut, self.mlp_shortcut = nn.Parameter(attention_shortcut), nn.Parameter(mlp_shortcut)

    def forward(self, stream: Tensor, **options: Any) -> Tensor:
        stream = stream @ self.attention_shortcut.T + self.self_attn(self.input_layernorm(stream), **options)[0]
        return stream @ self.mlp_shortcut.T + self.mlp(self.post_attention_layernorm(stream))


@functools.cache
def _sliced_class(kind: type) -> type:
    """Its name goes into a saved config, so that the checkpoint is not taken for one without shortcuts."""
    return type(f"Sliced{kind.__name__}", (kind,), {"__module__": __name__})
