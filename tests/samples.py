"""Tensors and models that the tests share."""

import torch
from torch import nn


def raw(tensor):
    return tensor.detach().cpu().clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8)


def same_bits(left, right):
    if isinstance(left, dict):
        return left.keys() == right.keys() and same_bits([left[name] for name in right], list(right.values()))
    return all(torch.equal(raw(a), raw(b)) for a, b in zip(left, right, strict=True))


def cloned(tensors):
    if isinstance(tensors, nn.Module):
        tensors = tensors.state_dict()
    if isinstance(tensors, dict):
        return {name: tensor.clone() for name, tensor in tensors.items()}
    return [tensor.clone() for tensor in tensors]


def misaligned(tensor, by=1):
    """The same values, `by` elements past an aligned address."""
    return torch.cat([tensor.new_zeros(by), tensor.flatten()])[by:].view(tensor.shape)


def with_specials(shape, dtype, device):
    """Weights strewn with zeros, subnormals, extremes, infinities and NaN."""
    tensor = (torch.randn(shape) * 0.05).to(dtype)
    limits = torch.finfo(dtype)
    specials = [0.0, -0.0, limits.tiny, -limits.tiny, limits.tiny / 4, limits.max, 1e-20, torch.inf, torch.nan]
    at = torch.randperm(tensor.numel())[: min(tensor.numel() // 40, 45)]
    tensor.view(-1)[at] = torch.tensor(specials * 5, dtype=torch.float64)[: len(at)].to(dtype)
    return tensor.to(device)
