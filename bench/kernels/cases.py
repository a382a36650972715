"""The sets of tensors that are timed. They have real models' shapes and random values."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

import torch

import srdw_fast as sf

Shapes = list[tuple[int, ...]]


def _hidden_decoder() -> Shapes:
    widths = [3, *[64] * 7, 30]
    blocks = [[(out, into, 3, 3), (out,), (out,), (out,)] for into, out in pairwise(widths)]
    return [*(shape for block in blocks for shape in block), (30, 30), (30,)]


def _resnet50() -> Shapes:
    import torchvision

    with torch.device("meta"):
        return [tuple(param.shape) for param in torchvision.models.resnet50().parameters()]


def _gpt2() -> Shapes:
    block: Shapes = [(768,)] * 4
    for into, out in ((768, 2304), (768, 768), (768, 3072), (3072, 768)):
        block += [(into, out), (out,)]
    return [(50257, 768), (1024, 768), *block * 12, (768,), (768,)]


CASES: dict[str, Callable[[], Shapes]] = {
    "hidden": _hidden_decoder,
    "resnet50": _resnet50,
    "gpt2": _gpt2,
    "tiny": lambda: [(2 + number % 7, 8 + number % 57) for number in range(10_000)],
    "large": lambda: [(4096, 4096)] * 8,
    "resnet50x4": lambda: _resnet50() * 4,
    "billion": lambda: [(4096, 4096)] * 60,
    "resnet50x64": lambda: _resnet50() * 64,
}
DEFAULT_CASES = {
    "cpu": ["hidden", "resnet50", "gpt2", "tiny", "large", "resnet50x4"],
    "cuda": ["hidden", "resnet50", "gpt2", "tiny", "billion", "resnet50x64"],
}


def in_pieces(*columns: Iterable[torch.Tensor]) -> Iterator[tuple[torch.Tensor, ...]]:
    """Matching flat pieces of matching tensors, so that a check's temporaries stay small."""
    for tensors in zip(*columns, strict=True):
        yield from zip(*(tensor.view(-1).split(1 << (24 if tensor.is_cuda else 16)) for tensor in tensors), strict=True)


class Model:
    """A case's tensors, and the values that they are reset to."""

    def __init__(self, case: str, dtype: torch.dtype, device: str) -> None:
        self.dtype, self.device = dtype, device
        shapes = CASES[case]()
        self.sizes = [math.prod(shape) for shape in shapes]
        self.count, self.nbytes = sum(self.sizes), sum(self.sizes) * dtype.itemsize
        # The originals are overlapping windows on one array, so that a large case is not held twice.
        torch.manual_seed(0)
        slack = min(self.count, 1 << 24)
        pool = (torch.randn(max(self.sizes) + slack, device=device) * 0.03).to(dtype)
        starts = torch.randint(slack, (len(shapes),)).tolist()
        self.originals = [pool[at:][: math.prod(shape)].view(shape) for at, shape in zip(starts, shapes, strict=True)]
        self.tensors = [original.clone() for original in self.originals]
        self.weights = sf.Weights(self.tensors)

    def reset(self) -> None:
        torch._foreach_copy_(self.tensors, self.originals)

    def joined(self) -> torch.Tensor:
        return torch.cat([tensor.view(-1) for tensor in self.tensors])

    def assign(self, joined: torch.Tensor) -> None:
        torch._foreach_copy_([tensor.view(-1) for tensor in self.tensors], joined.split(self.sizes))
