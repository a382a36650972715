"""The dispatch mode: it gives each operator's results their inputs' GPU, and refuses what CUDA refuses."""

from functools import partial

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from pretend_gpu.events import counts, note, note_transfer
from pretend_gpu.memory import is_pinned, place, tag, tensors_in
from pretend_gpu.randomness import run_on
from pretend_gpu.state import HOST, state, without_functions

_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_WAITING = {
    *("_local_scalar_dense", "item", "is_nonzero", "equal", "allclose", "nonzero", "masked_select", "bincount"),
    *("histc", "_unique2", "unique_dim", "unique_consecutive", "_linalg_check_errors", "_linalg_svd"),
}
_ANY_DEVICES = {"set_", "_has_compatible_shallow_copy_type", "is_same_size"}


class Operators(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        with without_functions():
            return _dispatch(op, args, kwargs or {})


def _dispatch(op, args, kwargs):
    name, inputs = op.overloadpacket.__name__, tensors_in(args, kwargs)
    places = [place(tensor) for tensor in inputs]
    where = max(places, default=state.ambient)
    if name == "lift_fresh" and state.makes_constants and state.ambient != HOST:
        note("upload", args[0].nbytes)
        return tag(op(*args), state.ambient)
    if where == HOST and state.forced in (None, HOST):
        return op(*args, **kwargs)
    if name == "_to_copy" and state.forced is not None and state.raw_copy:
        note_transfer(places[0], state.forced, args[0].nbytes)
    elif name == "copy_":
        non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking")
        note_transfer(places[1], places[0], args[0].nbytes, non_blocking and is_pinned(args[1]))
    elif state.forced is None:
        if name in _WAITING or (name in _INDEXING and any(index.dtype == torch.bool for index in tensors_in(args[1]))):
            note("wait")
        _check_layouts(name, args)
        _check_devices(name, args, inputs, places)
    counts["torch op"] += not op.is_view and "empty" not in name
    return _run(where if state.forced is None else state.forced, op, args, kwargs, inputs)


def _run(where, op, args, kwargs, inputs):
    recording = state.graph is not None and not op.is_view and torch.Tag.inplace_view not in op.tags
    if recording:
        pairs = zip(op._schema.arguments, args, strict=False)
        written = [value for argument, value in pairs if argument.alias_info and argument.alias_info.is_write]
        state.graph.will_write(tensors_in(written, kwargs.get("out")))
    result = run_on(where, op, args, kwargs)
    given = {id(tensor.untyped_storage()) for tensor in inputs if tensor.layout == torch.strided}
    made = [
        None if tensor.layout == torch.strided and id(tensor.untyped_storage()) in given else tag(tensor, where)
        for tensor in tensors_in(result)
    ]
    if recording:
        args, kwargs, made = tree_map_only(Tensor, Tensor.detach, (args, kwargs, made))
        state.graph.record(partial(run_on, where, op, args, kwargs), made)
    return result


def _check_layouts(name, args):
    """On CUDA, a fused optimiser wants a parameter, its gradient and its states laid out alike."""
    if not name.startswith(("_fused_adam", "_fused_sgd")):
        return
    lists = [tensors for tensors in args[: 4 if "adam" in name else 3] if tensors]
    for tensors in zip(*lists, strict=True):
        if len({_layout(tensor) for tensor in tensors}) > 1:
            raise RuntimeError("pretend GPU: params, grads and states must have same dtype, device, and layout")


def _layout(tensor):
    return tensor.dtype, *(stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)


def _check_devices(name, args, inputs, places):
    """Only indices and scalars may come from the host."""
    where = max(places, default=HOST)
    strays = [tensor for tensor, own in zip(inputs, places, strict=True) if own != where]
    if not strays or state.lenient or name in _ANY_DEVICES:
        return
    if name in _INDEXING and places[0] == where:
        if all(any(stray is index for index in args[1]) or not stray.ndim for stray in strays):
            note("upload", sum(stray.nbytes for stray in strays))
            return
    elif all(not stray.ndim and place(stray) == HOST for stray in strays):
        writes_to_host = name.endswith("_") and places[0] == HOST
        if name not in ("cat", "stack") and not writes_to_host:
            return
    raise RuntimeError(f"pretend GPU: Expected all tensors to be on the same device, but {name} got {places}")
