"""One launch of an optimiser's kernel, over some parameters on one device. Mirrors csrc/core/masked_step.h."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from srdw_fast import _native
from srdw_fast.errors import InputError
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.table import Span, Table
from srdw_fast.ops.tensors.torch_tensors import device_of

_SCATTERED_TILE, _CONSECUTIVE_TILE = 1024, 8192  # weights
_grad, _dtype = attrgetter("grad"), attrgetter("dtype")


class Slot:
    """A parameter and the weights inside its mask: those at the logical `indices`, or all if that is None."""

    def __init__(self, name: str, param: Tensor, indices: Tensor | None) -> None:
        self.name, self.param, self.view = name, param, param.detach()  # the view keeps the memory alive
        self.indices = None if indices is None else indices.to(param.device)
        self.count = param.numel() if indices is None else len(indices)
        real = torch.promote_types(param.dtype, torch.float32)
        # The outline of a state array. Under a full mask it follows the parameter's memory, as torch's states do.
        self._outline = torch.empty_like(self.view, dtype=real, device="meta")
        self.offsets = self.indices
        if indices is None and _same_layout(self._outline, param):
            return
        self._outline = self._outline.new_empty(param.shape if indices is None else self.count)
        if not param.is_contiguous():
            rest = torch.arange(self.count, device=param.device) if self.indices is None else self.indices
            self.offsets = torch.zeros_like(rest)
            for size, stride in zip(param.shape[::-1], param.stride()[::-1], strict=True):
                self.offsets += rest % size * stride
                rest = rest // size

    def state(self, values: Tensor | None) -> Tensor:
        """A state array with these values, or zeros. It is `values` itself if the kernel can use that."""
        if values is None:
            return torch.zeros_like(self._outline, device=self.view.device)
        if values.shape != self._outline.shape:
            raise InputError(
                f"the state of tensor {self.name!r} has shape {tuple(values.shape)}, "
                f"but its mask needs {tuple(self._outline.shape)}"
            )
        usable = (values.dtype, values.device) == (self._outline.dtype, self.view.device)
        if usable and _same_layout(values, self._outline) and values.data_ptr():
            return values
        return torch.empty_like(self._outline, device=self.view.device).copy_(values.detach())

    def packed(self, gradient: Tensor) -> Tensor | None:
        """The gradient laid out like a state array, or None if the kernel can read it where it lies."""
        if gradient.layout != torch.strided:
            gradient = gradient.to_dense()
        elif gradient.dtype == self.view.dtype and _same_layout(gradient, self.view):
            self._check(gradient)
            return None
        self._check(gradient)
        return self.state(gradient if self.indices is None else gradient.detach().take(self.indices))

    def _check(self, gradient: Tensor) -> None:
        device_of(f"gradient of {self.name}", gradient)
        if self.param.dtype != self.view.dtype or not _same_layout(self.param, self.view):
            raise InputError(f"tensor {self.name!r} was given another shape or dtype in place: make a new optimiser")
        if (gradient.shape, gradient.device) != (self.view.shape, self.view.device):
            raise InputError(
                f"the gradient of tensor {self.name!r} must be {tuple(self.view.shape)} on {self.view.device}, "
                f"not {tuple(gradient.shape)} on {gradient.device}"
            )

    def span(self) -> Span:
        view = self.view
        dtype, device = str(view.dtype).removeprefix("torch."), view.get_device()
        entry = Entry([self.name], dtype, (self.count,), self.count, view.itemsize, device, view.data_ptr(), view)
        return Span(entry, tile_bytes=view.itemsize * (_CONSECUTIVE_TILE if self.offsets is None else _SCATTERED_TILE))


class Batch:
    """Slots on one device, each with its step count and then its state arrays."""

    def __init__(self, slots: Sequence[Slot], states: Sequence[Sequence[Tensor]]) -> None:
        self._slots, self._states = slots, states  # the kernel has only their addresses, so they must live
        self._params, self._device = [slot.param for slot in slots], slots[0].view.device
        self._versioned = [param for param in self._params if not param.is_inference()]
        (self._segment,) = Table([slot.span() for slot in slots]).segments
        fields = np.zeros((len(slots), _native.SLOT_WORDS), np.int64)
        for row, slot, (step, *arrays) in zip(fields, slots, states, strict=True):
            row[0], row[3] = 0 if slot.offsets is None else slot.offsets.data_ptr(), step.data_ptr()
            row[1 : 1 + len(arrays)] = [array.data_ptr() for array in arrays]
        self._fields = self._segment.keep(fields)
        self._addresses = list(map(Tensor.data_ptr, self._params))
        self._readable: object = None  # the outlines of the last gradients that could all be read where they lay

    def has_moved(self) -> bool:
        return list(map(Tensor.data_ptr, self._params)) != self._addresses

    def gradients(self) -> tuple[list[int], list[Any]]:
        """Each gradient's address as the kernel takes it, and the tensors that must live until the launch."""
        gradients = list(map(_grad, self._params))
        try:
            addresses = list(map(Tensor.data_ptr, gradients))
            outlines = [list(map(of, gradients)) for of in (Tensor.stride, Tensor.numel, Tensor.get_device, _dtype)]
        except (TypeError, RuntimeError):  # one is missing or sparse
            outlines = None
        else:
            if outlines == self._readable and all(addresses):
                return addresses, gradients
        addresses = []
        for index, (slot, gradient) in enumerate(zip(self._slots, gradients, strict=True)):
            if gradient is None:
                addresses.append(0)
            elif (packed := slot.packed(gradient)) is None:
                addresses.append(gradient.data_ptr())
            else:
                addresses.append(-packed.data_ptr())
                gradients[index] = packed
        if min(addresses) > 0:
            self._readable = outlines
        return addresses, gradients

    def run(
        self,
        kernel: Callable[..., None],
        rule: tuple[Any, ...],
        group: dict[str, Any],
        gradients: list[int],
        scaler: tuple[Tensor | None, Tensor | None],
    ) -> None:
        lr = group["lr"]
        # A rate on the GPU is read there, so that a captured graph follows a scheduler.
        rates = (0.0, lr.to(self._device, torch.float64)) if getattr(lr, "is_cuda", False) else (float(lr), 0)
        scaling = [0 if value is None else value.to(self._device, torch.float32) for value in scaler]
        self._segment.run(kernel, (self._fields, *rates, *scaling, bool(group["maximize"])), gradients, *rule)
        if all(gradients):
            torch.autograd.graph.increment_version(self._versioned)
        else:
            stepped = zip(self._params, gradients, strict=True)
            torch.autograd.graph.increment_version([p for p, gradient in stepped if gradient and not p.is_inference()])


def _same_layout(left: Tensor, right: Tensor) -> bool:
    if left.shape != right.shape:
        return False
    strides = zip(left.shape, left.stride(), right.stride(), strict=True)
    return left.stride() == right.stride() or all(size == 1 or a == b for size, a, b in strides)
