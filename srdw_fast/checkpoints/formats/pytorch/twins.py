"""Looks for a further copy of the weights in all of a checkpoint that gets no marks."""

from collections.abc import Iterator

import numpy as np

from srdw_fast.checkpoints.formats import SMALLEST_WEIGHTS
from srdw_fast.checkpoints.formats.pytorch.archive import Archive
from srdw_fast.checkpoints.formats.pytorch.naming import Naming
from srdw_fast.checkpoints.formats.pytorch.nodes import Storage, Tensor
from srdw_fast.checkpoints.formats.pytorch.tensors import as_floats, is_weight, numpy_array, sample
from srdw_fast.ops.tensors.formats import FORMATS

TWIN_SHARE = 0.1  # of the weights' size: even a 4-bit twin of float32 weights is larger
_LEAST_UNREAD = 1 << 16
_DISTANCE = 0.3
_RUN, _RUNS = 64, 8  # so many values in a row, from so many places in each tensor, are searched for
_CHUNK, _SIEVE = 1 << 24, 1 << 22
_GLIMPSE = 61  # the step between the values of a sample that are compared first


def find_twin(archive: Archive, naming: Naming) -> str | None:
    """Where it is."""
    grouped = {slot.tensor.identity: slot.tensor for slots in naming.groups.values() for slot in slots}
    weights = [tensor for tensor in grouped.values() if tensor.dtype in FORMATS and is_weight(tensor)]
    if not weights:
        return None
    if sum(map(len, archive.extras.values())) >= SMALLEST_WEIGHTS:
        return f"the archive's member {max(archive.extras, key=lambda name: len(archive.extras[name]))!r}"
    if archive.slack >= SMALLEST_WEIGHTS:
        return f"{archive.slack:,} bytes that belong to no entry"
    known, pickle = _Weights(weights), archive.pickle
    arrays = [array for call in pickle.calls if (array := numpy_array(call))]
    others = [(repr(s.name), s.tensor, s.role) for s in naming.slots if s.tensor.identity not in grouped]
    for where, tensor, role in others + [("a numpy array", array, "") for array in arrays]:
        if tensor.dtype in FORMATS and is_weight(tensor):
            flattened = role == "optimiser" and tensor.count > max(known.samples)
            if flattened or known.is_near(tensor) or known.is_in(tensor.read(), (tensor.dtype,)):
                return where
    if known.is_in(np.frombuffer(pickle.floats, np.uint8), ("float64",)):
        return "a list of numbers"
    for where, data in _raw_bytes(archive, naming):
        if len(data) >= SMALLEST_WEIGHTS and known.is_in(data, tuple(FORMATS)):
            return where
    # Packed, compressed or encoded weights cannot be told from other bytes.
    numbers = sum(array.nbytes for array in arrays if array.itemsize > 1)
    unread = sum(map(len, pickle.blobs)) - numbers
    unread += sum(len(text) for text in pickle.texts if text.isascii() and " " not in text)
    if unread >= max(TWIN_SHARE * sum(tensor.nbytes for tensor in weights), _LEAST_UNREAD):
        return f"{unread:,} bytes that cannot be read"
    return None


def _raw_bytes(archive: Archive, naming: Naming) -> Iterator[tuple[str, np.ndarray]]:
    yield "a string of bytes", np.frombuffer(b"".join(archive.pickle.blobs), np.uint8)
    users: dict[Storage, dict[object, Tensor]] = {storage: {} for storage in archive.pickle.storages.values()}
    for slot in naming.slots:
        users.setdefault(slot.tensor.storage, {})[slot.tensor.identity] = slot.tensor
        if "int" in slot.tensor.dtype and (len(slot.tensor.shape) == 1 or slot.role != "weights"):
            yield repr(slot.name), slot.tensor.read()
    for storage, tensors in users.items():
        if not any(t.nbytes == t.stop - t.start == storage.nbytes for t in tensors.values()):
            covered = np.zeros(storage.nbytes, np.uint8)
            for tensor in tensors.values():
                tensor.view(covered)[...] = np.full(tensor.itemsize, 1, np.uint8).view(tensor.view().dtype)[0]
            yield "a part of a storage that no tensor covers", storage.data[covered == 0]


class _Weights:
    def __init__(self, tensors: list[Tensor]) -> None:
        samples: dict[int, list[np.ndarray]] = {}
        self._runs: dict[int, np.ndarray] = {}  # by their signs, which a cast or a little training keeps
        for tensor in tensors:
            view = tensor.view()
            stored = view.transpose(np.argsort(view.strides)[::-1])
            for order in {order.strides: order for order in (view, view.T, stored)}.values():
                samples.setdefault(tensor.count, []).append(sample(tensor, order))
                # One of eight runs that start side by side falls on a whole byte of the packed signs.
                starts = np.linspace(0, tensor.count - _RUN - 8, _RUNS, dtype=np.int64)[:, None] + np.arange(8)
                places = np.unravel_index(starts.reshape(-1, 1) + np.arange(_RUN), order.shape)
                runs = as_floats(order[places], tensor.dtype)
                runs = runs[abs(np.signbit(runs).mean(1) - 0.5) < 0.4]
                words = np.packbits(np.signbit(runs), 1).view(np.uint64).reshape(-1)
                self._runs.update(zip(words.tolist(), runs, strict=True))
        self.samples = {count: np.stack(rows) for count, rows in samples.items()}
        self._glimpses = {count: rows[:, ::_GLIMPSE].copy() for count, rows in self.samples.items()}
        self._words = np.array(sorted(self._runs), np.uint64)
        self._sieve = np.zeros(_SIEVE, bool)
        self._sieve[self._words % np.uint64(_SIEVE)] = True

    def is_near(self, tensor: Tensor) -> bool:
        if tensor.count not in self.samples:
            return False
        values = sample(tensor)
        likely = _distances(self._glimpses[tensor.count], values[::_GLIMPSE])
        return _near(self.samples[tensor.count][~(likely > 3 * _DISTANCE)], values)

    def is_in(self, data: np.ndarray, dtypes: tuple[str, ...]) -> bool:
        """Whether a run of some weight stands anywhere in these bytes. With one dtype, they are aligned to it."""
        for dtype in dtypes if self._runs else ():
            size = FORMATS[dtype].itemsize
            for start in (at + skip for at in range(0, len(data), _CHUNK) for skip in range(size if dtypes[1:] else 1)):
                chunk = data[start : start + _CHUNK + _RUN * size]
                signs = np.packbits(chunk[size - 1 :: size] >> 7)[: len(chunk) // size // 8]
                words = np.ndarray(max(len(signs) - 7, 0), np.uint64, signs, strides=(1,))
                hits = np.flatnonzero(self._sieve.take((words & np.uint64(_SIEVE - 1)).view(np.int64)))
                hits = hits[self._words[self._words.searchsorted(words[hits]) % len(self._words)] == words[hits]]
                for at in hits[:1000].tolist():
                    values = as_floats(chunk[8 * at * size :][: _RUN * size].view(f"u{size}"), dtype)
                    if _near(self._runs[int(words[at])][None], values):
                        return True
        return False


def _near(rows: np.ndarray, values: np.ndarray) -> bool:
    return bool((_distances(rows, values) < _DISTANCE).any())


def _distances(rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.linalg.norm(rows - values, axis=1) / np.linalg.norm(rows, axis=1)
