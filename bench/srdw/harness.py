"""What the measurements share: their arguments and their keys."""

import argparse
import hashlib
import os
from pathlib import Path

import torch
from torch import Tensor, nn

import srdw_fast as sf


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
