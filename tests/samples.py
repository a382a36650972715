"""Tensors and models that the tests share."""

import torch
from torch import nn
from torch.utils.data import TensorDataset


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


def network(width=1024, dtype=torch.float32, device="cpu"):
    """A state dict with bell-shaped weights. At the default width it is large enough for every mark."""
    tensors = {
        "stem.weight": torch.randn(16, 3, 3, 3),
        "body.0.weight": torch.randn(width, width // 8, 3, 3) * 0.03,
        "body.2.weight": torch.randn(width, width) * 0.02,
        "body.10.weight": torch.randn(width, width) * 0.05,
        "norm.running_var": torch.rand(width) + 0.5,
        "head.weight": torch.randn(20, width) * 0.04,
        "head.bias": torch.randn(20),
    }
    tensors = {name: tensor.to(device, dtype) for name, tensor in tensors.items()}
    return tensors | {"norm.steps": torch.tensor(7, device=device), "empty": torch.empty(0, 3, device=device)}


def lenet():
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


def flip(tensor, element, bit=0):
    """Flips one bit of a contiguous tensor, in place."""
    tensor.view(-1)[element : element + 1].view(torch.uint8)[bit // 8] ^= 1 << bit % 8


def with_matrices(tensors, change):
    return {name: change(t) if t.dim() > 1 and t.numel() else t.clone() for name, t in tensors.items()}


def blobs(count, seed):
    """Ten classes of 16x16 images, each a coarse pattern under noise, on the 8-bit grid."""
    patterns = torch.rand(10, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(count) % 10
    coarse = patterns[labels] + 0.15 * torch.randn(count, 3, 4, 4, generator=torch.Generator().manual_seed(seed))
    images = nn.functional.interpolate(coarse, 16, mode="bilinear").clamp(0, 1)
    return TensorDataset((images * 255).round() / 255, labels)
