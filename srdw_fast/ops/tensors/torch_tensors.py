"""Turns torch tensors into entries, and keeps the two in step."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import filterfalse
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from srdw_fast.devices import require_kernels
from srdw_fast.errors import InputError
from srdw_fast.ops.tensors.entry import HOST, Entry

_SHORTEST_RUN = 1024  # bytes; each run takes a line of the launch table
_data_ptr = Tensor.data_ptr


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
    if not isinstance(tensor, Tensor):
        raise InputError(f"{name!r} is a {type(tensor).__name__}, not a tensor")
    if torch.nn.parameter.is_lazy(tensor):
        raise InputError(f"tensor {name!r} is not initialised yet: run the model once first")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise InputError(f"tensor {name!r} is sparse or nested ({tensor.layout}): only dense tensors are supported")
    if tensor.is_quantized or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise InputError(f"tensor {name!r} is quantised or wrapped ({type(tensor).__name__}): pass plain tensors")
    if not tensor.is_cpu and not tensor.is_cuda:
        raise InputError(f"tensor {name!r} is on device {tensor.device.type!r}: only CPU and CUDA are supported")
    if tensor.numel() and not tensor.untyped_storage().data_ptr():
        raise InputError(f"tensor {name!r} has no memory: its storage was freed")
    if tensor.is_cuda:
        require_kernels(tensor.get_device())
    return tensor.get_device() if tensor.is_cuda else HOST


def _devices(names: Sequence[str], tensors: Sequence[Any]) -> Iterable[int]:
    """`device_of` for each. Plain tensors that agree in kind need only one of them checked, but for their storage."""
    if set(map(type, tensors)) <= {Tensor, torch.nn.Parameter}:
        kinds = list(map(attrgetter("device", "layout", "is_nested", "is_quantized"), tensors))
        examples = {kind: kinds.index(kind) for kind in dict.fromkeys(kinds)}
        devices = {kind: device_of(names[at], tensors[at]) for kind, at in examples.items()}
        if all(map(torch.UntypedStorage.data_ptr, map(Tensor.untyped_storage, tensors))):
            return map(devices.__getitem__, kinds)
    return list(map(device_of, names, tensors))


class TorchTensors:
    """A tensor that is not contiguous gets a contiguous stand-in, filled before each call and copied back after.

    A kernel that `honours` "turn" or "pitch" in an entry gets transposed and channels_last tensors, or slices of
    columns, where they lie.
    """

    def __init__(self, source: Any, honours: Collection[str] = ()) -> None:
        again = isinstance(source, TorchTensors)
        named = list(zip(source._names, source._tensors, strict=True) if again else named_tensors(source))
        self._is_module: bool = source._is_module if again else isinstance(source, torch.nn.Module)
        self._names, self._tensors = [name for name, _ in named], [tensor for _, tensor in named]
        devices, self._addresses = _devices(self._names, self._tensors), list(map(_data_ptr, self._tensors))
        self.views = list(map(Tensor.detach, self._tensors))  # one for each entry; they also keep its memory alive
        dtypes = list(map(attrgetter("dtype"), self.views))
        labels = {dtype: str(dtype).removeprefix("torch.") for dtype in set(dtypes)}
        self.entries: list[Entry] = list(
            map(
                Entry,
                ([name] for name in self._names),
                map(labels.get, dtypes),
                map(tuple, map(attrgetter("shape"), self.views)),
                map(Tensor.numel, self.views),
                map(attrgetter("itemsize"), dtypes),
                devices,
                self._addresses,
                self.views,
            )
        )
        if self._is_module:
            for entry, tensor in zip(self.entries, self._tensors, strict=True):
                entry.is_buffer = not isinstance(tensor, torch.nn.Parameter)
        if len(set(self._addresses)) < len(self._addresses):
            self._join_ties()
        self.staged: list[tuple[Tensor, Entry]] = []
        for view, entry in zip(self.views, self.entries, strict=True):
            if not view.is_contiguous() or view.is_neg() or view.is_conj():
                self._arrange(view, entry, honours)

    def _join_ties(self) -> None:
        known: dict[object, Entry] = {}
        for entry in self.entries:
            identity = (entry.device, entry.address, entry.dtype, entry.shape, entry.memory.stride())
            if (first := known.setdefault(identity if entry.count else entry, entry)) is not entry:
                first.names += entry.names
        self.entries = list(known.values())
        self.views = [entry.memory for entry in self.entries]

    def _arrange(self, view: Tensor, entry: Entry, honours: Collection[str]) -> None:
        if not (view.is_neg() or view.is_conj()):
            if "turn" in honours and (turn := _turn(view)):
                entry.turn = turn
                return
            pitch = view.stride(0) * view.itemsize
            if "pitch" in honours and view[0].is_contiguous() and _SHORTEST_RUN <= view[0].nbytes <= pitch:
                entry.pitch = pitch
                return
        entry.memory = torch.empty(view.shape, dtype=view.dtype, device=view.device)
        entry.address = entry.memory.data_ptr()
        self.staged.append((view, entry))

    def check(self) -> None:
        if list(map(_data_ptr, self._tensors)) != self._addresses:
            places = zip(self._names, self._tensors, self._addresses, strict=True)
            name = next(name for name, tensor, address in places if tensor.data_ptr() != address)
            raise InputError(f"tensor {name!r} has moved since this Weights was made: make a new Weights")

    def open(self, write: bool) -> None:
        self.check()
        if write and self._overlap:
            raise InputError(f"{self._overlap}, so writing would corrupt it: clone it first")
        if self.staged:
            with torch.inference_mode():
                for view, entry in self.staged:
                    entry.memory.copy_(view)

    def commit(self) -> None:
        if self.staged:
            with torch.inference_mode():
                for view, entry in self.staged:
                    if entry.is_float:
                        view.copy_(entry.memory)
        torch.autograd.graph.increment_version(self._versioned)

    @cached_property
    def _versioned(self) -> list[Tensor]:
        return list(filterfalse(Tensor.is_inference, filter(Tensor.is_floating_point, self._tensors)))

    @cached_property
    def _overlap(self) -> str | None:
        return overlap([entry.name for entry in self.entries], self.views)


def _turn(view: Tensor) -> tuple[int, int] | None:
    """The shape of the matrices, if moving one dimension to the end makes the tensor contiguous."""
    moved = next((dim for dim in range(view.ndim - 1) if view.movedim(dim, -1).is_contiguous()), None)
    return None if moved is None else (view.shape[moved], view.shape[moved + 1 :].numel())


def overlap(names: Sequence[str], tensors: Sequence[Tensor]) -> str | None:
    """Describes a floating-point tensor that shares elements with another tensor or with itself, if there is one."""
    lengths = list(map(attrgetter("nbytes"), tensors))
    for index, tensor in enumerate(tensors):
        if not tensor.is_contiguous():
            steps = list(zip(tensor.shape, tensor.stride(), strict=True))
            if tensor.is_floating_point() and any(size > 1 and not stride for size, stride in steps):
                return f"tensor {names[index]!r} is an expanded view"
            lengths[index] = (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize
    starts = np.array(list(map(_data_ptr, tensors)), np.int64)
    order = starts.argsort(kind="stable")
    reached = starts[order].searchsorted((starts + lengths)[order])  # how many tensors start before each one's end
    for rank in np.flatnonzero(reached > np.arange(len(order)) + 1).tolist():
        for other in order[rank + 1 : reached[rank]].tolist():
            one, two = tensors[order[rank]], tensors[other]
            written = one.device == two.device and (one.is_floating_point() or two.is_floating_point())
            if written and np.shares_memory(_outline(one), _outline(two)):
                return f"tensor {names[order[rank]]!r} overlaps {names[other]!r} without being tied to it"
    return None


def _outline(view: Tensor) -> np.ndarray:
    """An array with the tensor's address and strides. It serves address arithmetic only, and is never read."""
    size = view.element_size()
    strides = tuple(stride * size for stride in view.stride())
    layout = {"data": (view.data_ptr(), True), "shape": tuple(view.shape), "strides": strides, "typestr": f"|V{size}"}
    return np.asarray(SimpleNamespace(__array_interface__=layout | {"version": 3}))
