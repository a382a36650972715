"""Attacks that need only the weights.

Pruning, quantisation and noise change the *matrices*: floating-point tensors of two or more dimensions, less a module's
buffers. Biases and norms stay as they are, as they do when a model is compressed for use.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from srdw_fast.attacks.networks import opened
from srdw_fast.attacks.stack import MAX_SEED, Attack, with_tensors
from srdw_fast.checkpoints import is_stored
from srdw_fast.errors import InputError
from srdw_fast.marks.names import plain_names
from srdw_fast.ops import Weights, pruning
from srdw_fast.ops.tensors.formats import FORMATS
from srdw_fast.ops.tensors.torch_tensors import named_tensors
from srdw_fast.transfer.ranges import check_number
from srdw_fast.vision.matrices import matrices_of

DTYPES = {name: getattr(torch, name) for name in FORMATS}


class WeightAttack(Attack):
    @property
    def needs_network(self) -> bool:
        return False


@dataclass(frozen=True)
class Prune(WeightAttack):
    """Zeroes the `amount` of least magnitude, among all matrices or (scope="tensor") in each."""

    amount: float  # the share of the weights to zero, from 0 to 1
    scope: str = "global"  # "global" or "tensor"

    def __post_init__(self) -> None:
        pruning.check_settings(self.amount, self.scope)

    def _apply(self, model: Any) -> Any:
        pruned = {name: tensor.clone() for name, tensor in matrices_of(model).items()}
        pruning.prune(pruned, self.amount, self.scope)
        return with_tensors(model, pruned)


@dataclass(frozen=True)
class Cast(WeightAttack):
    """Stores every floating-point tensor as float16, bfloat16, float32 or float64."""

    dtype: torch.dtype | str  # a torch dtype, or its name

    def __post_init__(self) -> None:
        if str(self.dtype).removeprefix("torch.") not in DTYPES:
            raise InputError(f"dtype must be one of {', '.join(DTYPES)}; found {self.dtype!r}")

    def _apply(self, model: Any) -> Any:
        dtype = DTYPES[str(self.dtype).removeprefix("torch.")]
        cast = with_tensors(model, {name: tensor.to(dtype, copy=True) for name, tensor in floats_of(model).items()})
        return cast.to(dtype) if isinstance(cast, nn.Module) else cast  # for buffers outside the state dict


@dataclass(frozen=True)
class Quantise(WeightAttack):
    """Rounds the matrices to signed integers of `bits` bits, with a scale for each row. They keep their dtype."""

    bits: int  # from 2 to 16

    def __post_init__(self) -> None:
        check_number("bits", self.bits, 2, 16, whole=True)

    def _apply(self, model: Any) -> Any:
        return with_tensors(model, {name: self._rounded(tensor) for name, tensor in matrices_of(model).items()})

    def _rounded(self, tensor: Tensor) -> Tensor:
        values, across = widened(tensor), tuple(range(1, tensor.ndim))
        result = values.abs()
        step = result.amax(across, keepdim=True).clamp_(min=1e-30) / (2 ** (self.bits - 1) - 1)
        return torch.div(values, step, out=result).round_().mul_(step).to(tensor.dtype)


@dataclass(frozen=True)
class Noise(WeightAttack):
    """Adds Gaussian noise to each matrix: `share` times its root mean square."""

    share: float  # the noise's standard deviation, over the matrix's root mean square
    seed: int = 0  # seeds the noise

    def __post_init__(self) -> None:
        check_number("share", self.share, 0, 100)
        check_number("seed", self.seed, 0, MAX_SEED, whole=True)

    def _apply(self, model: Any) -> Any:
        return with_tensors(model, {name: self._noisy(name, tensor) for name, tensor in matrices_of(model).items()})

    def _noisy(self, name: str, tensor: Tensor) -> Tensor:
        # Seeded by name, so that the order in which a container keeps its tensors does not matter.
        values, generator = widened(tensor), torch.Generator(tensor.device)
        generator.manual_seed(zlib.crc32(name.encode(errors="replace"), self.seed))
        noise = torch.randn(values.shape, generator=generator, dtype=values.dtype, device=values.device)
        size = torch.linalg.vector_norm(values) * (self.share / values.numel() ** 0.5)
        return torch.addcmul(values, noise, size, out=noise).to(tensor.dtype)


@dataclass(frozen=True)
class Average(WeightAttack):
    """The mean of the model and `others`: modules, mappings or checkpoints with the same floating-point tensors."""

    others: Sequence[Any]  # the further copies, each of which weighs as much as the model

    def __post_init__(self) -> None:
        if not isinstance(self.others, list | tuple) or not self.others:
            raise InputError("others must be a list of one or more models")

    def _apply(self, model: Any) -> Any:
        own, sums = floats_of(model), dict[str, Tensor]()
        plain = plain_names([name for name, _ in named_tensors(model)])
        for number, other in enumerate(self.others, 1):
            theirs = dict(named_tensors(opened(other, needs_network=False)))
            theirs = {new: theirs[old] for old, new in plain_names(list(theirs)).items()}
            for name, tensor in own.items():
                match = theirs.get(plain[name])
                if not isinstance(match, Tensor) or match.shape != tensor.shape:
                    what = other if is_stored(other) else f"copy {number}"
                    raise InputError(f"cannot average with {what}: it has no {name!r} of shape {tuple(tensor.shape)}")
                match = match.detach().to(tensor.device, wide_type(tensor))
                sums[name] = sums[name].add_(match) if name in sums else match + tensor
        count = 1 + len(self.others)
        return with_tensors(model, {name: total.div_(count).to(own[name].dtype) for name, total in sums.items()})


def floats_of(model: Any) -> dict[str, Tensor]:
    """Tied tensors stand once, under their first name."""
    weights = Weights(model)
    found = {e.name: tensor for e, tensor in zip(weights.entries, weights.tensors, strict=True) if e.is_float}
    if not found:
        raise InputError(f"the model has no tensor of {', '.join(DTYPES)}")
    return found


def widened(tensor: Tensor) -> Tensor:
    """In float32 at least. It may be the tensor itself."""
    return tensor.to(wide_type(tensor))


def wide_type(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
