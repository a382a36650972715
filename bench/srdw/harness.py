"""What the measurements share: their arguments, their keys, a stopwatch and the ImageNet sample."""

import argparse
import hashlib
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import srdw_fast as sf
from srdw_fast.vision.datasets import ImageTree
from srdw_fast.vision.pixels import InputFormat, from_picture


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(description=description)
    data = os.environ.get("SRDW_FAST_DATA")
    arguments.add_argument("--data", type=Path, default=data, required=not data, help="default: $SRDW_FAST_DATA")
    arguments.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments.add_argument("--device", type=torch.device, default="cpu")
    return arguments


def key_for(seed: int) -> sf.Key:
    """The key decides every random draw of a run."""
    return sf.Key(hashlib.sha256(f"bench {seed}".encode()).digest())


@dataclass
class Elapsed:
    wall: float = 0.0
    cpu: float = 0.0


@contextmanager
def stopwatch(device: torch.device) -> Iterator[Elapsed]:
    def now() -> tuple[float, float]:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter(), time.process_time()

    elapsed, start = Elapsed(), now()
    yield elapsed
    elapsed.wall, elapsed.cpu = (after - before for after, before in zip(now(), start, strict=True))


@torch.no_grad()
def predictions(model: nn.Module, images: Tensor) -> Tensor:
    """In float32."""
    device = next(model.parameters()).device
    batches = images.split(8 if images.shape[-1] > 64 else 256)
    return torch.cat([model(batch.to(device)).argmax(1).cpu() for batch in batches])


def resnet50(data: Path, device: torch.device) -> tuple[nn.Module, TensorDataset, TensorDataset]:
    """timm/resnet50.a1_in1k, and the ImageNet sample in halves: one to embed with, one held out."""
    import timm

    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval().to(device)
    form = InputFormat(3, 224, 224, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    tree = ImageTree(data / "imagenet-sample" / "val")
    numbers = json.loads((data / "imagenet-sample" / "wnid_to_index.json").read_text())
    images = form.to_input(torch.stack([from_picture(tree[i][0], form.shape) for i in range(len(tree))]))
    labels = torch.tensor([numbers[tree.classes[label]] for label in tree.labels])
    halves = torch.randperm(len(tree), generator=torch.Generator().manual_seed(0)).chunk(2)
    source, held_out = (TensorDataset(images[half], labels[half]) for half in halves)
    return model, source, held_out
