"""The models on which the paths are timed. Nothing was tuned on the ViT, the depthwise networks or SmolLM2."""

from collections.abc import Callable

import torch

from bench.kernels.cases import CASES
from bench.protection.subjects import RESNET50, State, load

VIT, SMOLLM = "google/vit-base-patch16-224", "HuggingFaceTB/SmolLM2-135M-Instruct"
MOBILENET, EFFICIENTNET = "timm/mobilenetv3_large_100.ra_in1k", "timm/efficientnet_b0.ra_in1k"
_LENET = [(6, 1, 5, 5), (6,), (16, 6, 5, 5), (16,), (120, 400), (120,), (84, 120), (84,), (10, 84), (10,)]


def _random(shapes: list[tuple[int, ...]]) -> State:
    generator = torch.Generator().manual_seed(0)
    return {f"layers.{n}.weight": 0.03 * torch.randn(shape, generator=generator) for n, shape in enumerate(shapes)}


def _ten_resnets() -> State:
    """Each with its rows in another order, or equal tensors would be marked only once."""
    state = load(RESNET50)
    return {f"{n}.{name}": t.roll(n, 0) if t.dim() else t.clone() for n in range(10) for name, t in state.items()}


MODELS: dict[str, Callable[[], State]] = {
    "lenet": lambda: _random(list(_LENET)),
    "mobilenet": lambda: load(MOBILENET),
    "resnet50": lambda: load(RESNET50),
    "vit": lambda: load(VIT),
    "smollm": lambda: load(SMOLLM),
    "resnet50x10": _ten_resnets,
    "10k-tensors": lambda: _random([*CASES["tiny"]()[:9996], *[(1024, 2048)] * 4]),
}
