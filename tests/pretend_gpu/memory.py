"""The tags that say which storage is on which GPU."""

import bisect
import weakref

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from pretend_gpu.state import HOST, without_functions

_live = weakref.WeakValueDictionary()


def tensors_in(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def place(tensor):
    with without_functions():
        if tensor.layout == torch.sparse_coo:
            with _disable_current_modes():
                return place(tensor._values())
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
            return HOST
        return getattr(tensor.untyped_storage(), "gpu", HOST) if torch._C._has_storage(tensor) else HOST


def tag(tensor, where):
    with without_functions():
        if tensor.layout == torch.sparse_coo:
            with _disable_current_modes():
                tag(tensor._values(), where)
                tag(tensor._indices(), where)
        if where != HOST and tensor.layout == torch.strided and tensor.is_cpu and not tensor.is_nested:
            storage = tensor.untyped_storage()
            storage.gpu = where
            _live[id(storage)] = storage
    return tensor


def pin(tensor):
    with without_functions():
        tensor.untyped_storage().pinned = True
    return tensor


def is_pinned(tensor):
    return getattr(tensor.untyped_storage(), "pinned", False)


def owners(addresses):
    """The GPUs whose live memory holds these addresses, with HOST for any address that none holds."""
    with without_functions():
        storages = [storage for reference in _live.valuerefs() if (storage := reference()) is not None]
        regions = sorted([(0, 0, HOST), *((own.data_ptr(), own.nbytes(), own.gpu) for own in storages)])
    found = set()
    for address in addresses:
        start, size, gpu = regions[bisect.bisect(regions, (address + 1,)) - 1]
        found.add(gpu if address < start + size else HOST)
    return found
