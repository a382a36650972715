"""The models and images that the measurements use, and the fine-tuning that they measure."""

import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import srdw_fast as sf
from srdw_fast.checkpoints import Checkpoint, locate
from srdw_fast.reproduction import markdown
from srdw_fast.vision.datasets import ImageTree
from srdw_fast.vision.pixels import InputFormat, from_picture

RESNET50, RESNET18 = "timm/resnet50.a1_in1k", "timm/resnet18.a1_in1k"
MESSAGE = "Acme / licensee 17"
IMAGENET = InputFormat(3, 224, 224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
State = dict[str, torch.Tensor]


def key(seed: int = 0) -> sf.Key:
    return sf.Key(seed.to_bytes(32, "little"))


def load(hub_id: str, dtype: torch.dtype | None = None) -> State:
    tensors = Checkpoint(locate(hub_id)).tensors()
    return {
        name: tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor for name, tensor in tensors.items()
    }


def cloned(state: State) -> State:
    return {name: tensor.clone() for name, tensor in state.items()}


def identical(left: Any, right: Any) -> bool:
    return torch.equal(sf.ops.hash_blocks(left), sf.ops.hash_blocks(right))


def classifier(hub_id: str, state: State) -> torch.nn.Module:
    import timm

    model = timm.create_model(hub_id.removeprefix("timm/"))
    model.load_state_dict(state)
    return model.eval().to(memory_format=torch.channels_last)


def imagenet(
    every: int = 1, form: InputFormat = IMAGENET, data: Path | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The validation sample under `data` or SRDW_FAST_DATA: 224 x 224 images in a folder for each class."""
    root = Path(data or os.environ["SRDW_FAST_DATA"], "imagenet-sample")
    numbers, tree = json.loads((root / "wnid_to_index.json").read_text()), ImageTree(root / "val")
    chosen = range(0, len(tree), every)
    images = form.to_input(torch.stack([from_picture(tree[index][0], form.shape) for index in chosen]))
    return images, torch.tensor([numbers[tree.classes[tree.labels[index]]] for index in chosen])


def fine_tuned(model: torch.nn.Module, loss: Callable[[int], torch.Tensor], steps: int, rate: float) -> float:
    """Trains every parameter with AdamW, in place, and gives the matrices' median relative change."""
    matrices = [parameter for parameter in model.parameters() if parameter.dim() > 1]
    before, optimiser = (
        [matrix.detach().clone() for matrix in matrices],
        torch.optim.AdamW(model.parameters(), rate, fused=True),
    )
    for step in range(steps):
        optimiser.zero_grad()
        loss(step).backward()
        optimiser.step()
    return float(
        np.median([float((new.detach() - old).norm() / old.norm()) for new, old in zip(matrices, before, strict=True)])
    )


def fine_tuned_on_images(model: torch.nn.Module, steps: int, rate: float) -> float:
    images, labels = imagenet(4)

    def loss(step: int) -> torch.Tensor:
        batch = torch.randint(len(images), (8,), generator=torch.Generator().manual_seed(step))
        return torch.nn.functional.cross_entropy(model(images[batch][..., 48:176, 48:176]), labels[batch])

    return fine_tuned(model.train(), loss, steps, rate)


def table(headings: str | Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Prints Markdown, a row at a time. Bars separate the headings in a string."""
    cells = ([("yes" if cell else "no") if isinstance(cell, bool) else str(cell) for cell in row] for row in rows)
    print()
    for line in markdown.lines(headings.split(" | ") if isinstance(headings, str) else list(headings), cells):
        print(line, flush=True)


def bound(log10_p: float) -> str:
    return f"1e{int(log10_p)}" if log10_p <= -2 else f"{10**log10_p:.1g}"
