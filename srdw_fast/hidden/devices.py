"""Where a model runs: the device, its precision, and the processes that `torchrun` started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from srdw_fast.errors import InputError


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """By default a GPU if there is one; under `torchrun`, this process's."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f"the device must be cpu, cuda or cuda:N, not {name}")
    if device.type == "cuda":
        index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
        if index >= torch.cuda.device_count():
            raise InputError(f"cannot use cuda:{index}: torch finds {torch.cuda.device_count()} GPUs")
        return torch.device("cuda", index)
    return device


def is_first_process() -> bool:
    """Under `torchrun`, whether this is the process that reports and writes."""
    return os.environ.get("RANK", "0") == "0"


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    ours = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized()
    if ours:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        if ours:
            dist.destroy_process_group()
