"""Finds the weights in the nested entries of a PyTorch checkpoint."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from srdw_fast.checkpoints.formats import SMALLEST_WEIGHTS, Groups, WeightFile
from srdw_fast.checkpoints.unpickling import NAMESPACES, NumberType, load
from srdw_fast.errors import InputError
from srdw_fast.ops.entry import Entry
from srdw_fast.ops.weights import Weights

MAX_DEPTH = 32
MAX_ITEMS = 2_000_000
_MAX_EXPANSION = 4  # views may repeat a file's bytes only so often
_OPTIMISER = {"state", "param_groups"}
_TWIN_SAMPLE, _TWIN_DISTANCE = 4096, 0.3

Slot = tuple[str, Any, Any]  # a tensor's dotted name, its container and its key there


class TorchFile:
    """`groups` has each set of weights that could be loaded alone, such as `state_dict` and an EMA of it."""

    def __init__(self, path: Path) -> None:
        self.path, self._items = path, 0
        self._root = load(path)
        if not isinstance(self._root, dict):
            raise InputError(f"{path} holds a {type(self._root).__name__}, not a dictionary of tensors")
        self._everything = list(self._walk(self._root, "", 0, weights_only=False))
        self._check_size()
        nested = {}
        if not _is_optimiser(self._root) and not any(map(_is_weight, self._root.values())):
            nested = {str(key): list(self._walk(value, "", 1, weights_only=True)) for key, value in self._root.items()}
            nested = {name: slots for name, slots in nested.items() if any(_is_weight(at[key]) for _, at, key in slots)}
            if nested:  # a small head beside its backbone, say, is sealed with the first group
                rest = (
                    slot
                    for slot in self._walk(self._root, "/", 0, weights_only=True)
                    if _is_small_weight(slot[1][slot[2]])
                )
                grouped = {id(at[key]) for slots in nested.values() for _, at, key in slots}
                next(iter(nested.values())).extend(slot for slot in rest if id(slot[1][slot[2]]) not in grouped)
        nested = nested or {"": list(self._walk(self._root, "", 0, weights_only=True))}
        taken: set[int] = set()
        self.groups = {name: self._own_tensors(slots, taken) for name, slots in nested.items()}

    def save(self, path: Path) -> None:
        with path.open("wb") as file:  # given a name, torch would write that name into the archive
            try:
                torch.save(self._root, file)
            except RuntimeError as error:
                raise error.__context__ if isinstance(error.__context__, OSError) else error from None

    def rest(self) -> dict[str, torch.Tensor]:
        """The tensors outside the groups, such as an optimiser's state."""
        grouped = {id(tensor) for group in self.groups.values() for tensor in group.values()}
        return {name: at[key] for name, at, key in self._everything if id(at[key]) not in grouped}

    def unmarked_twin(self) -> str | None:
        """The name of a tensor outside the groups that is nearly one of their weights, such as a master copy."""
        weights = [tensor for group in self.groups.values() for tensor in group.values() if _is_weight(tensor)]
        known, samples = {tensor.data_ptr() for tensor in weights}, dict[int, list[torch.Tensor]]()
        for tensor in weights:
            samples.setdefault(tensor.numel(), []).append(_sample(tensor))
        for name, tensor in self.rest().items():
            if not _is_weight(tensor) or tensor.data_ptr() in known:
                continue
            if tensor.numel() > max(samples, default=math.inf):  # all the weights, flattened into one buffer
                return name
            if tensor.numel() in samples:
                near = torch.stack(samples[tensor.numel()])
                if ((near - _sample(tensor)).norm(dim=1) < _TWIN_DISTANCE * near.norm(dim=1)).any():
                    return name
        return None

    def _walk(self, value: Any, prefix: str, depth: int, weights_only: bool) -> Iterator[Slot]:
        if depth > MAX_DEPTH:
            raise InputError(f"{self.path} nests entries more than {MAX_DEPTH} deep")
        if isinstance(value, tuple(NAMESPACES)):
            value = vars(value)
        if not isinstance(value, dict | list | tuple):
            return
        if weights_only and _is_optimiser(value):
            return
        self._items += len(value)
        if self._items > MAX_ITEMS:
            raise InputError(f"{self.path} has more than {MAX_ITEMS:,} entries")
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if torch.is_tensor(item):
                yield f"{prefix}{key}", value, key
            elif isinstance(item, NumberType):
                raise InputError(
                    f"{self.path} holds a numpy dtype ({prefix}{key}), which is not loaded: save it without"
                )
            elif not isinstance(item, int | float | str):
                yield from self._walk(item, f"{prefix}{key}.", depth + 1, weights_only)

    def _own_tensors(self, slots: list[Slot], taken: set[int]) -> dict[str, torch.Tensor]:
        """Each group gets marks of its own, so what it shares with an earlier group is cloned. Its ties are kept."""
        tensors, clones = {}, dict[object, torch.Tensor]()
        for name, container, key in slots:
            tensor = container[key]
            if name in tensors or not name.isprintable():
                raise InputError(f"{self.path}: the tensor name {name!r} is not printable, or stands twice")
            if tensor.layout == torch.strided and tensor.numel() and tensor.data_ptr() in taken:
                if isinstance(container, tuple):
                    raise InputError(
                        f"{self.path} keeps its weights a second time, in a tuple ({name!r}): drop that entry"
                    )
                if _identity(tensor) not in clones:
                    clones[_identity(tensor)] = tensor.detach().clone()
                container[key] = clones[_identity(tensor)]
            tensors[name] = container[key]
        taken.update(tensor.data_ptr() for tensor in tensors.values() if tensor.layout == torch.strided)
        return tensors

    def _check_size(self) -> None:
        dense = (container[key] for _, container, key in self._everything if container[key].layout == torch.strided)
        claimed = sum({_identity(tensor): tensor.numel() * tensor.element_size() for tensor in dense}.values())
        if claimed > _MAX_EXPANSION * self.path.stat().st_size + (1 << 26):
            raise InputError(f"{self.path} claims {claimed:,} bytes of tensors, far more than the file holds")


def _is_optimiser(value: Any) -> bool:
    """Its other entries, if any, must hold no tensors: or weights could hide from examination behind these two keys."""
    if not isinstance(value, dict) or not value.keys() >= _OPTIMISER:
        return False
    return not any(torch.is_tensor(item) for key, item in value.items() if key not in _OPTIMISER)


def _is_weight(value: Any) -> bool:
    large = _is_small_weight(value) and value.numel() >= SMALLEST_WEIGHTS // 2
    return large and bool((_sample(value) < 0).any())


def _is_small_weight(value: Any) -> bool:
    dense = torch.is_tensor(value) and value.layout == torch.strided and value.is_cpu
    return dense and value.is_floating_point() and value.dim() > 0


def _identity(tensor: torch.Tensor) -> object:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().reshape(-1)[:: tensor.numel() // _TWIN_SAMPLE][:_TWIN_SAMPLE].float()


class PickleFile(WeightFile):
    def __init__(self, path: Path, writable: bool = False) -> None:
        super().__init__(path, writable)
        self._file = TorchFile(path)
        self._weights = {name: Weights(tensors) for name, tensors in self._file.groups.items()}
        self.groups = {name: _by_name(weights) for name, weights in self._weights.items()}

    @property
    def twin(self) -> str | None:
        name = self._file.unmarked_twin()
        return name and f"{self.path} keeps a further copy of its weights in {name!r}: save it without that entry"

    def rest(self) -> dict[str, Entry]:
        return _by_name(Weights(rest)) if (rest := self._file.rest()) else {}

    def save(self, path: Path) -> None:
        for weights in self._weights.values():
            if weights._torch:
                weights._torch.commit()
        path.unlink(missing_ok=True)
        self._file.save(path)

    def rewrite(self, groups: Groups, path: Path) -> None:
        raise InputError(f"{self.path} cannot be written with other tensors")


def _by_name(weights: Weights) -> dict[str, Entry]:
    return {name: entry for entry in weights.read() for name in entry.names}
