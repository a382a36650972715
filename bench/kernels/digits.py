"""Digit embedding and extraction, and torch doing the same."""

from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch import Tensor

import srdw_fast as sf
from bench.clock import Call
from bench.kernels.cases import Model, in_pieces
from bench.kernels.timing import OURS, Contender, require
from srdw_fast.reference.digits import digit_bits, with_digits

_PERIOD = 2048
_DECIMALS = {torch.float32: 4, torch.float64: 4, torch.float16: 3, torch.bfloat16: 2}


# The peers do less than the kernels: they neither refuse a weight nor mend a digit that rounding spoils.
def _embed(weight: Tensor, wanted: Tensor) -> None:
    scale = 10.0 ** _DECIMALS[weight.dtype]
    scaled = weight.double().abs() * scale
    weight.copy_(((scaled + (wanted - scaled.floor() % 10)) * (1 / scale)).to(weight.dtype).copysign(weight))


def _embed_tuned(weight: Tensor, wanted: Tensor) -> None:
    """Without the remainder, which compiles to a slow library call."""
    scale = 10.0 ** _DECIMALS[weight.dtype]
    scaled = weight.double().abs() * scale
    marked = scaled - scaled.floor() + (scaled * 0.1).floor() * 10 + wanted
    weight.copy_((marked * (1 / scale)).to(weight.dtype).copysign(weight))


def _extract(weight: Tensor) -> Tensor:
    return (weight.double().abs() * 10.0 ** _DECIMALS[weight.dtype]).floor() % 10 >= 5


@cache
def _compiled(function: Callable, dtype: torch.dtype, device: str) -> Callable:
    """Compiled for any length, on a long example so that the loop is parallel."""
    compiled = torch.compile(function, dynamic=True)
    example = [torch.ones(1 << 22, dtype=dtype, device=device), torch.ones(1 << 22, dtype=torch.int8, device=device)]
    compiled(*example[: function.__code__.co_argcount])
    return compiled


def _flat(tensors: list[Tensor] | tuple[Tensor, ...]) -> list[Tensor]:
    return [tensor.view(-1).detach() for tensor in tensors]


def embed_digits(model: Model) -> Iterator[Contender]:
    decimal, bits = _DECIMALS[model.dtype], torch.randint(2, (_PERIOD,), dtype=torch.uint8)
    wanted = (2 + 5 * bits).to(model.device, torch.int8).repeat(model.count // _PERIOD + 1)[: model.count]
    pairs = list(zip(_flat(model.tensors), _flat(wanted.split(model.sizes)), strict=True))

    def ours() -> None:
        sf.ops.embed_digits(model.weights, bits, decimal, repeat=True)

    ours()
    for marked, digits, original in in_pieces(model.tensors, wanted.split(model.sizes), model.originals):
        require(torch.equal(marked, with_digits(original, digits, decimal)[0]), "embed_digits equals its twin")
    yield Contender(OURS, lambda: ours)

    def each(function: Callable) -> Callable[[], Call]:
        return lambda: lambda: [function(*pair) for pair in pairs]

    def together() -> None:
        compiled(joined := model.joined(), wanted.detach())
        model.assign(joined)

    yield Contender("tuned torch.compile", each(_compiled(_embed_tuned, model.dtype, model.device)))
    yield Contender("torch eager", each(_embed), warms_up=False)
    compiled = _compiled(_embed, model.dtype, model.device)
    yield Contender("torch.compile", each(compiled))
    yield Contender("cat + torch.compile", lambda: together)


def extract_digits(model: Model) -> Iterator[Contender]:
    decimal, flat = _DECIMALS[model.dtype], _flat(model.tensors)
    for bits, tensor in in_pieces(sf.ops.extract_digits(model.weights, None, decimal).split(model.sizes), flat):
        require(torch.equal(bits, digit_bits(tensor, decimal, (2, 7))), "extract_digits equals its twin")
    yield Contender(OURS, lambda: lambda: sf.ops.extract_digits(model.weights, None, decimal))
    yield Contender("torch eager", lambda: lambda: torch.cat([_extract(tensor) for tensor in flat]), warms_up=False)
    compiled = _compiled(_extract, model.dtype, model.device)
    yield Contender("torch.compile", lambda: lambda: torch.cat([compiled(tensor) for tensor in flat]))
