"""Turns torch tensors into entries, and keeps the two in step."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from srdw_fast import _native
from srdw_fast.errors import InputError
from srdw_fast.ops.entry import HOST, Entry

_data_ptr = torch.Tensor.data_ptr


def named_tensors(source: Any) -> Iterator[tuple[str, Any]]:
    """The tensors of a module, a mapping, an iterable or a single tensor. Unnamed ones are numbered."""
    if isinstance(source, torch.nn.Module):
        state = source.state_dict(keep_vars=True).items()
        return ((name, value) for name, value in state if torch.is_tensor(value) or not name.endswith("_extra_state"))
    if isinstance(source, Mapping):
        return ((str(name), value) for name, value in source.items())
    if torch.is_tensor(source):
        return iter([("0", source)])
    if isinstance(source, Iterable) and not isinstance(source, str | bytes):
        return ((str(index), value) for index, value in enumerate(source))
    raise InputError(f"expected a module, a mapping of tensors or tensors, not {type(source).__name__}")


def device_of(name: str, tensor: Any) -> int:
    """The tensor's device as the kernels number it. Refuses any tensor whose memory they cannot address."""
    if not isinstance(tensor, torch.Tensor):
        raise InputError(f"{name!r} is a {type(tensor).__name__}, not a tensor")
    if torch.nn.parameter.is_lazy(tensor):
        raise InputError(f"tensor {name!r} is not initialised yet: run the model once first")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise InputError(f"tensor {name!r} is sparse or nested ({tensor.layout}): only dense tensors are supported")
    if tensor.is_quantized or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise InputError(f"tensor {name!r} is quantised or wrapped ({type(tensor).__name__}): pass plain tensors")
    if not tensor.is_cpu and not tensor.is_cuda:
        raise InputError(f"tensor {name!r} is on device {tensor.device.type!r}: only CPU and CUDA are supported")
    if tensor.numel() and not tensor.untyped_storage().data_ptr():
        raise InputError(f"tensor {name!r} has no memory: its storage was freed")
    if tensor.is_cuda and _native.CUDA_ARCHITECTURES is None:
        raise InputError(f"tensor {name!r} is on CUDA, but srdw_fast was built without nvcc: see `srdw-fast doctor`")
    return tensor.get_device() if tensor.is_cuda else HOST


class TorchTensors:
    """A tensor that is not contiguous gets a contiguous stand-in, filled before each call and copied back after.

    With `turned`, for a kernel that honours `Entry.turn`, transposed and channels_last tensors stay where they are.
    """

    def __init__(self, source: Any, turned: bool = False) -> None:
        self.entries: list[Entry] = []
        self.views: list[torch.Tensor] = []  # one for each entry; they also keep its memory alive
        self._named = list(named_tensors(source))
        self._staged: list[tuple[torch.Tensor, Entry]] = []
        is_module = isinstance(source, torch.nn.Module)
        known: dict[object, Entry] = {}
        for name, tensor in self._named:
            device = device_of(name, tensor)
            identity = (device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
            if tensor.numel() and identity in known:
                known[identity].names.append(name)
                continue
            memory = view = tensor.detach()
            turn = _turn(view) if turned and not view.is_contiguous() else None
            if not (turn or view.is_contiguous()) or view.is_conj() or view.is_neg():
                memory = torch.empty(view.shape, dtype=view.dtype, device=view.device)
            dtype, shape = str(view.dtype).removeprefix("torch."), tuple(view.shape)
            entry = Entry([name], dtype, shape, view.numel(), view.element_size(), device, memory.data_ptr(), memory)
            entry.is_buffer = is_module and not isinstance(tensor, torch.nn.Parameter)
            if turn and memory is view:
                entry.turn = turn
            known[identity] = entry
            self.entries.append(entry)
            self.views.append(view)
            if memory is not view:
                self._staged.append((view, entry))
        self._tensors = [tensor for _, tensor in self._named]
        self._addresses = list(map(_data_ptr, self._tensors))

    def open(self, write: bool) -> None:
        if list(map(_data_ptr, self._tensors)) != self._addresses:
            name = next(n for (n, t), at in zip(self._named, self._addresses, strict=True) if t.data_ptr() != at)
            raise InputError(f"tensor {name!r} has moved since this Weights was made: make a new Weights")
        if write and self._overlap:
            raise InputError(f"{self._overlap}, so writing would corrupt it: clone it first")
        if self._staged:
            with torch.inference_mode():
                for view, entry in self._staged:
                    entry.memory.copy_(view)

    def commit(self) -> None:
        if self._staged:
            with torch.inference_mode():
                for view, entry in self._staged:
                    if entry.is_float:
                        view.copy_(entry.memory)
        torch.autograd.graph.increment_version(self._versioned)

    @cached_property
    def _versioned(self) -> list[torch.Tensor]:
        return [tensor for tensor in self._tensors if tensor.is_floating_point() and not tensor.is_inference()]

    @cached_property
    def _overlap(self) -> str | None:
        return overlap([entry.name for entry in self.entries], self.views)


def _turn(view: torch.Tensor) -> tuple[int, int] | None:
    """The shape of the matrices, if moving one dimension to the end makes the tensor contiguous."""
    moved = next((dim for dim in range(view.ndim - 1) if view.movedim(dim, -1).is_contiguous()), None)
    return None if moved is None else (view.shape[moved], view.shape[moved + 1 :].numel())


def overlap(names: Sequence[str], tensors: Sequence[torch.Tensor]) -> str | None:
    """Describes a floating-point tensor that shares elements with another tensor or with itself, if there is one."""
    extents = []
    for index, tensor in enumerate(tensors):
        length = tensor.nbytes
        if not tensor.is_contiguous():
            steps = list(zip(tensor.shape, tensor.stride(), strict=True))
            if tensor.is_floating_point() and any(size > 1 and not stride for size, stride in steps):
                return f"tensor {names[index]!r} is an expanded view"
            length = (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize
        if length:
            extents.append((tensor.get_device(), tensor.data_ptr(), index, length))
    extents.sort()
    for rank, (device, start, index, length) in enumerate(extents):
        for later in range(rank + 1, len(extents)):
            if extents[later][:2] >= (device, start + length):
                break
            other = extents[later][2]
            written = tensors[index].is_floating_point() or tensors[other].is_floating_point()
            if written and np.shares_memory(_outline(tensors[index]), _outline(tensors[other])):
                return f"tensor {names[index]!r} overlaps {names[other]!r} without being tied to it"
    return None


def _outline(view: torch.Tensor) -> np.ndarray:
    """An array with the tensor's address and strides. It serves address arithmetic only, and is never read."""
    size = view.element_size()
    strides = tuple(stride * size for stride in view.stride())
    layout = {"data": (view.data_ptr(), True), "shape": tuple(view.shape), "strides": strides, "typestr": f"|V{size}"}
    return np.asarray(SimpleNamespace(__array_interface__=layout | {"version": 3}))
