"""Runs a network once on a probe, to record its operations and to check later that its outputs are the same."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from srdw_fast.errors import InputError, first_line
from srdw_fast.ops import torch_private
from srdw_fast.ops.precision import exact_float32
from srdw_fast.vision.modes import evaluating

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_BATCH, _TOKENS = 2, 8
_SIDES = (32, 28, 64, 16, 96, 128, 224, 299)


@dataclass(frozen=True, eq=False)
class Call:
    """One ATen operation, as it ran."""

    op: Any
    arguments: dict[str, Any]
    """Under the names in the operation's schema, and in their order. Defaults are left out."""
    inputs: list[Tensor]
    outputs: list[Tensor]

    @property
    def name(self) -> str:
        return self.op.overloadpacket.__name__


class Probe:
    """`example` is a batch, or a tuple or mapping of the model's arguments. Without it, the input is guessed.

    The calls keep every tensor alive, so `id` tells tensors apart.
    """

    def __init__(self, model: nn.Module, example: Any = None) -> None:
        failure: Exception = ValueError("it has no convolution, linear layer or embedding")
        for self._example in _guesses(model) if example is None else [example]:
            self.calls: list[Call] = []
            try:
                with torch_private.watching_operations(self._note):
                    self.outputs = self._run(model)
                break
            except Exception as error:  # The model raises what it likes.
                failure = error
        else:
            if example is None:
                raise InputError(f"cannot guess the model's input, so give an example of it: {first_line(failure)}")
            raise InputError(f"the model fails on the example input: {first_line(failure)}") from failure

    def _note(self, op: Any, arguments: dict[str, Any], output: Any) -> None:
        self.calls.append(Call(op, arguments, _tensors(list(arguments.values())), _tensors(output)))

    def require_same(self, model: nn.Module, work: str) -> None:
        """Allows for rounding: half the digits of the least precise dtype."""
        pairs = [pair for pair in zip(self.outputs, self._run(model), strict=True) if pair[0].is_floating_point()]
        if not pairs or not all(before.isfinite().all() for before, _ in pairs):
            raise InputError(f"{work} cannot be checked: the model must return finite floating-point tensors")
        dtypes = {tensor.dtype for tensor in (*self.outputs, *model.parameters()) if tensor.is_floating_point()}
        allowed = max(torch.finfo(dtype).eps for dtype in dtypes) ** 0.5
        for before, after in pairs:
            error, size = (after.double() - before.double()).norm(), before.double().norm()
            if not error <= allowed * size:
                raise InputError(
                    f"{work} changed the model's outputs by {error / size:.2%}: it is random in eval mode, or it "
                    "computes outside PyTorch's operations"
                )

    def _run(self, model: nn.Module) -> list[Tensor]:
        with evaluating(model), _unfused(), torch.no_grad():
            if isinstance(self._example, Mapping):
                return _tensors(model(**self._example))
            return _tensors(model(*self._example) if isinstance(self._example, tuple) else model(self._example))


@contextmanager
def _unfused() -> Iterator[None]:
    """Attention as plain products, no rounding to TF32, and no cuDNN, which has operations of its own."""
    fast = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH), exact_float32():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast)


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in torch_private.leaves(value) if isinstance(leaf, Tensor)]


def _guesses(model: nn.Module) -> Iterator[Tensor]:
    """Inputs that the first layer of each kind would take. Small images come first, since they run faster."""
    generator = torch.Generator().manual_seed(0)
    firsts: dict[type, Any] = {}
    for layer in model.modules():
        kind = next((kind for kind in (*CONVOLUTIONS, nn.Linear, nn.Embedding) if isinstance(layer, kind)), None)
        if kind is not None:
            firsts.setdefault(kind, layer)
    declared = getattr(model, "pretrained_cfg", {}).get("input_size", [None])[-1]  # timm
    declared = declared or getattr(getattr(model, "config", None), "image_size", None)  # transformers
    for layer in firsts.values():
        if isinstance(layer, nn.Embedding):
            yield torch.randint(layer.num_embeddings, (_BATCH, _TOKENS), generator=generator).to(layer.weight.device)
        elif isinstance(layer, nn.Linear):
            yield torch.randn(_BATCH, layer.in_features, generator=generator).to(layer.weight)
        else:
            sides = _SIDES[:4] if isinstance(layer, nn.Conv3d) else _SIDES
            for side in sides + ((declared,) if isinstance(declared, int) else ()):
                shape = (_BATCH, layer.in_channels, *[side] * len(layer.kernel_size))
                yield torch.randn(shape, generator=generator).to(layer.weight)
