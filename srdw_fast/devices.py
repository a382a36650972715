"""Which device does the work. That torch sees a GPU does not mean that its kernels, or ours, can run there."""

import os
import warnings
from functools import cache
from typing import TYPE_CHECKING

from srdw_fast import _native
from srdw_fast.errors import InputError, first_line

if TYPE_CHECKING:
    import torch


def choose_device(name: "str | torch.device | None" = None, *, kernels: bool = True) -> "torch.device":
    """The named device, or an `InputError` with the remedy. By default a GPU if it can be used, and else the CPU.

    "cuda" is torch's current GPU, or under `torchrun` this rank's. Work that torch does alone needs no `kernels`.
    """
    import torch

    if not name and not torch.cuda.is_available():
        return torch.device("cpu")
    try:
        device = torch.device(name or "cuda")
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f"the device must be cpu, cuda or cuda:N, not {name}")
    if device.type == "cpu":
        return torch.device("cpu")
    index = _own_gpu() if device.index is None else device.index
    problem = cuda_problem(index) if kernels else _torch_problem(index)
    if problem is None:
        return torch.device("cuda", index)
    # A rank on the CPU could not talk to its peers on their GPUs.
    if name or ("LOCAL_RANK" in os.environ and _torch_problem(index)):
        raise InputError(f"cannot use cuda:{index}: {problem}")
    warnings.warn(f"the CPU does the work in place of cuda:{index}: {problem}", stacklevel=2)
    return torch.device("cpu")


def cuda_problem(index: int) -> str | None:
    """Why this GPU cannot be used, with the remedy. None if it can."""
    return _torch_problem(index) or _kernel_problem(index)


@cache
def require_kernels(index: int) -> None:
    """For a GPU that already holds a tensor. Once it has passed, it is not asked again."""
    if problem := _kernel_problem(index):
        raise InputError(f"cannot use cuda:{index}: {problem}")


def _own_gpu() -> int:
    import torch

    if "LOCAL_RANK" in os.environ:
        return int(os.environ["LOCAL_RANK"])
    return torch.cuda.current_device() if torch.cuda.is_available() else 0


def _torch_problem(index: int) -> str | None:
    import torch

    if not torch.cuda.is_available():
        if torch.version.cuda is None:
            return "torch was built without CUDA: install a CUDA build of torch, or use the CPU"
        return "torch finds no GPU: check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or use the CPU"
    if index >= (count := torch.cuda.device_count()):
        return f"torch finds no GPU after cuda:{count - 1}: name one that it finds, and start one process for each"
    try:
        torch.ones(1, device=torch.device("cuda", index))
    except RuntimeError as error:
        return f"torch cannot run on it ({first_line(error)}): free it, install a torch that knows it, or use the CPU"
    return None


def _kernel_problem(index: int) -> str | None:
    problem = _native.cuda_problem(index)
    if problem is None:
        return None
    if _native.CUDA_ARCHITECTURES is None:
        return "srdw_fast was built without CUDA kernels: reinstall it with nvcc on PATH, or use the CPU"
    return (
        f"srdw_fast's kernels cannot run on it ({problem}): update the NVIDIA driver, reinstall srdw_fast with an nvcc "
        "that knows this GPU and is no newer than the driver, or use the CPU"
    )
