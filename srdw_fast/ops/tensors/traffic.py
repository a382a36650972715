"""Small arrays on their way to and from a GPU. Uploads never make the host wait, and downloads wait together."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import accumulate
from typing import Any

import numpy as np

_ALIGNMENT = 16
_MOST_PINNED = 1 << 24  # bytes; torch keeps what it has pinned until the process ends

Download = tuple[int, Any, list[tuple[np.ndarray, int]]]  # a device, bytes on it, and each array with its place there
_waiting: ContextVar[list[Download] | None] = ContextVar("waiting", default=None)
_deferring = ContextVar("deferring", default=False)


@contextmanager
def together() -> Iterator[None]:
    """The arrays that the block's kernels write are not filled until it ends. Each GPU is then waited for once."""
    outer, was_deferring = _waiting.get(), _deferring.get()
    waiting = [] if outer is None else outer
    tokens = _waiting.set(waiting), _deferring.set(True)
    try:
        yield
    finally:
        _waiting.reset(tokens[0])
        _deferring.reset(tokens[1])
    if not was_deferring:
        _fetch(waiting)


@contextmanager
def at_once() -> Iterator[None]:
    """Inside `together`, a block whose kernels' arrays are filled at once. Those that were waiting come with them."""
    token = _deferring.set(False)
    try:
        yield
    finally:
        _deferring.reset(token)


def bring_up_to_date(arrays: Iterable[np.ndarray]) -> None:
    """Before a kernel gets these: if one is still to be filled from a GPU, all that are waiting are filled now."""
    if waiting := _waiting.get():
        due = [array for *_, own in waiting for array, _ in own]
        if any(np.may_share_memory(array, other) for array in arrays for other in due):
            _fetch(waiting)


class Parcel:
    """Arrays side by side in one piece of a GPU's memory. Those that are `sent` come first, and then room for more."""

    def __init__(self, device: int, sent: Sequence[np.ndarray], unsent: Sequence[np.ndarray] = ()) -> None:
        torch = sys.modules["torch"]
        bring_up_to_date(sent)
        self._device, self._arrays = device, [*sent, *unsent]
        self.places = [0, *accumulate(-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in self._arrays)]
        self.memory = torch.empty(self.places[-1] + _ALIGNMENT, dtype=torch.uint8, device=f"cuda:{device}")
        if size := self.places[len(sent)]:
            pinned = size <= _MOST_PINNED
            packed = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
            data = packed.numpy()
            for array, place in zip(sent, self.places, strict=False):
                data[place : place + array.nbytes] = _bytes(array)
            self.memory[:size].copy_(packed, non_blocking=pinned)  # torch keeps a pinned block until its copy is done

    def bring_back(self, first: int) -> None:
        """Fills the arrays from that one on."""
        start = self.places[first]
        if start < self.places[-1]:
            due = [
                (array, place - start) for array, place in zip(self._arrays[first:], self.places[first:], strict=False)
            ]
            waiting = _waiting.get()
            waiting = [] if waiting is None else waiting
            waiting.append((self._device, self.memory[start:], due))
            if not _deferring.get():
                _fetch(waiting)


def _fetch(waiting: list[Download]) -> None:
    by_device = defaultdict[int, list[Download]](list)
    for download in waiting:
        by_device[download[0]].append(download)
    for own in by_device.values():
        pieces, start = [memory for _, memory, _ in own], 0
        data = (sys.modules["torch"].cat(pieces) if len(pieces) > 1 else pieces[0]).cpu().numpy()
        for _, memory, due in own:
            for array, place in due:
                _bytes(array)[:] = data[start + place : start + place + array.nbytes]
            start += len(memory)
    waiting.clear()


def _bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)
