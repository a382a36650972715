"""Twins of the digit kernels."""

from typing import Any

import torch

from srdw_fast.errors import InputError
from srdw_fast.reference.tensors import trainable_tensors

_LARGEST = 2.0**48


def with_digits(weight: torch.Tensor, digits: torch.Tensor, decimal: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The weights with their digits set (Eq. 11), and whether each digit reads back."""
    scale = 10.0**decimal

    def narrow(scaled: torch.Tensor) -> torch.Tensor:
        exact = scaled * (1 / scale)
        return exact if weight.dtype == torch.float64 else exact.float().to(weight.dtype)

    scaled = weight.double().abs() * scale
    change = digits - scaled.floor() % 10
    target = scaled.floor() + change
    kept = narrow(scaled + change)
    marked = torch.where((kept.double() * scale).floor() == target, kept, narrow(target + 0.5))
    return marked.copysign(weight), (scaled < _LARGEST) & ((marked.double() * scale).floor() == target)


def digit_bits(weight: torch.Tensor, decimal: int, pair: tuple[int, int]) -> torch.Tensor:
    """Eq. 12."""
    scaled = weight.double().abs() * 10.0**decimal
    digits = scaled.floor() % 10
    return ((scaled < _LARGEST) & ((digits - pair[1]).abs() < (digits - pair[0]).abs())).to(torch.uint8)


def embed_digits(
    weights: Any, bits: Any, decimal: int = 4, *, repeat: bool = False, pair: tuple[int, int] = (2, 7)
) -> None:
    tensors = trainable_tensors(weights)
    total = sum(tensor.numel() for tensor in tensors)
    bits = torch.as_tensor([int(bit) for bit in bits] if isinstance(bits, str) else bits).flatten().bool()
    if repeat:
        bits = bits.repeat(-(-total // len(bits)))[:total]
    if len(bits) > total:
        raise InputError(f"{len(bits):,} bits do not fit in {total:,} elements")
    results = []
    for tensor in tensors:
        own, bits = bits[: tensor.numel()].to(tensor.device), bits[tensor.numel() :]
        flat = tensor.flatten().clone()
        flat[: len(own)], held = with_digits(flat[: len(own)], torch.where(own, pair[1], pair[0]), decimal)
        if not held.all():
            raise InputError(f"a {tensor.dtype} tensor cannot hold decimal digit {decimal}")
        results.append(flat.view(tensor.shape))
    for tensor, result in zip(tensors, results, strict=True):
        tensor.copy_(result)


def extract_digits(
    weights: Any, count: int | None = None, decimal: int = 4, *, pair: tuple[int, int] = (2, 7)
) -> torch.Tensor:
    return torch.cat([digit_bits(tensor.flatten(), decimal, pair) for tensor in trainable_tensors(weights)])[:count]
