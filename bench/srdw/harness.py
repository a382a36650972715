"""What the measurements share: their arguments, their keys and ResNet-50."""

import argparse
import hashlib
import os
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import srdw_fast as sf
from bench.protection.subjects import imagenet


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
    images, labels = imagenet(data=data)
    halves = torch.randperm(len(images), generator=torch.Generator().manual_seed(0)).chunk(2)
    source, held_out = (TensorDataset(images[half], labels[half]) for half in halves)
    return model, source, held_out
