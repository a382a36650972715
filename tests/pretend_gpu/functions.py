"""The function mode: it shows a tag as the tensor's device, and turns each `device="cuda"` into a tag."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from pretend_gpu.events import note, note_transfer
from pretend_gpu.memory import pin, place, tag, tensors_in
from pretend_gpu.state import HOST, changed, number, state

_SHOWN = {
    Tensor.device.__get__: lambda gpu: torch.device("cuda", gpu),
    Tensor.is_cuda.__get__: lambda gpu: True,
    Tensor.is_cpu.__get__: lambda gpu: False,
    Tensor.get_device: lambda gpu: gpu,
}
_READING = {"tolist", "numpy", "__repr__", "__format__"}
_UNTOUCHED = {"__get__", "__set__", "data_ptr", "stride", "numel", "size", "dim", "_parse_to", "device"}
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)


class Functions(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        first = place(args[0]) if args and isinstance(args[0], Tensor) else HOST
        if first != HOST:
            if func in _SHOWN:
                return _SHOWN[func](first)
            if name in ("numpy", "__array__") and not kwargs.get("force"):
                raise TypeError(f"pretend GPU: can't convert cuda:{first} device type tensor to numpy")
            if name in _READING:
                note("download", args[0].nbytes)
                with _disable_current_modes():
                    return func(*args, **kwargs)
        if name in _UNTOUCHED:
            return func(*args, **kwargs)
        if func is Tensor.cpu:
            return _moved(args[0], HOST)
        if func is Tensor.cuda:
            return _moved(args[0], number(kwargs.get("device", args[1] if len(args) > 1 else None)))
        if func is Tensor.to or func is Tensor.type_as:
            return _converted(func, args, kwargs)
        if func is torch.empty and kwargs.pop("pin_memory", False):
            return pin(_call(func, name, args, kwargs))
        result = _call(func, name, args, kwargs)
        return tag(result, first) if name == "__deepcopy__" else result


def _moved(tensor, target, **options):
    if place(tensor) != target:
        note_transfer(place(tensor), target, tensor.nbytes if tensor.layout == torch.strided else 0)
        options["copy"] = True
    with changed(forced=target):
        return tensor.to(**options)


def _converted(func, args, kwargs):
    tensor, *wanted = args
    copy = kwargs.pop("copy", False)
    device, dtype, _, layout = torch._C._nn._parse_to(*wanted, **kwargs)
    target = place(wanted[0]) if tensors_in(wanted) else place(tensor) if device is None else number(device)
    if target is None or tensor.is_meta:
        return func(*args, **kwargs)
    return _moved(tensor, target, dtype=dtype, copy=copy, memory_format=layout or torch.preserve_format)


def _call(func, name, args, kwargs):
    named = None if kwargs.get("device") is None else number(kwargs["device"])
    if named is not None:
        kwargs["device"] = torch.device("cpu")
    ambient = max(map(place, tensors_in(args, kwargs)), default=HOST)
    target = ambient if named is None else named
    if func in _FROM_DATA:
        requires_grad = kwargs.pop("requires_grad", False)
        result = _moved(func(*args, **kwargs), target)
        return result.requires_grad_() if requires_grad else result
    generator = kwargs.get("generator")
    if generator is not None and (getattr(generator, "gpu", HOST) == HOST) != (target == HOST):
        raise RuntimeError("pretend GPU: the generator is for another device type")
    with changed(
        forced=named,
        ambient=ambient,
        lenient=state.lenient or name in ("backward", "grad", "__deepcopy__"),
        makes_constants=name == "unravel_index",
        raw_copy=func is torch.ops.aten._to_copy.default,
    ):
        return func(*args, **kwargs)
