"""A validated table of a model's tensors.

weights = sf.Weights(model)        # validate once
sf.ops.hash_blocks(weights)        # reuse; each call only checks that no tensor has moved
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from srdw_fast.errors import InputError
from srdw_fast.ops import collector
from srdw_fast.ops.compiling import never_compiled
from srdw_fast.ops.tensors.entry import Entry

if TYPE_CHECKING:
    from srdw_fast.ops.tensors.torch_tensors import TorchTensors

T = TypeVar("T")
_CACHED_TABLES = 8


class Weights:
    """The tensors of a module (its state dict), a mapping, an iterable of tensors or one tensor, in their order.

    Tied tensors count once. Elements are indexed in logical order, whatever the strides.
    """

    entries: list[Entry]
    _torch: "TorchTensors | None" = None
    _writable = True

    @never_compiled
    def __init__(self, source: Any, *, _honours: tuple[str, ...] = ()) -> None:
        from srdw_fast.ops.tensors.torch_tensors import TorchTensors  # file commands never import torch

        with collector.paused():
            self._torch = TorchTensors(source, _honours)
        self.entries = self._torch.entries
        self._cache: dict[Hashable, Any] = {}

    @classmethod
    def of(cls, source: Any) -> "Weights":
        """The source itself if it is a `Weights`, and otherwise a new one."""
        return source if isinstance(source, Weights) else cls(source)

    @classmethod
    def in_place(cls, source: Any, honours: tuple[str, ...]) -> "Weights":
        """Like `of`, for a kernel that honours these fields of an entry, and so needs fewer tensors copied."""
        if not isinstance(source, Weights):
            return cls(source, _honours=honours)
        if not (source._torch and source._torch.staged):
            return source
        source._torch.check()
        return source.cached(honours, lambda: cls(source._torch, _honours=honours))

    @classmethod
    def of_entries(cls, entries: Sequence[Entry], writable: bool) -> "Weights":
        """Weights over memory that torch does not own."""
        weights = cls.__new__(cls)
        weights.entries, weights._writable, weights._cache = list(entries), writable, {}
        return weights

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        return f"Weights({len(self)} tensors, {sum(entry.count for entry in self.entries):,} elements)"

    @property
    def tensors(self) -> list[Any]:
        """The torch tensor behind each entry."""
        if self._torch is None:
            raise InputError("these weights are a mapped file, not torch tensors")
        return self._torch.views

    @property
    def trainable(self) -> list[Entry]:
        """The floating-point entries, less a module's buffers: those that digit and pruning operations cover."""
        return self.cached("trainable", lambda: [e for e in self.entries if e.is_float and not e.is_buffer])

    def read(self) -> list[Entry]:
        """The entries, with their memory up to date."""
        if self._torch:
            self._torch.open(write=False)
        return self.entries

    @contextmanager
    def writing(self) -> Iterator[list[Entry]]:
        """The entries, for a block that writes to them. If it raises, it must leave their memory as it found it."""
        if not self._writable:
            raise InputError("these weights are mapped read-only")
        if self._torch:
            self._torch.open(write=True)
        yield self.entries
        if self._torch:
            self._torch.commit()

    def cached(self, label: Hashable, build: Callable[[], T]) -> T:
        """Keeps what is derived from the layout alone, such as a launch table."""
        if label not in self._cache:
            if len(self._cache) >= _CACHED_TABLES:
                del self._cache[next(iter(self._cache))]
            with collector.paused():
                self._cache[label] = build()
        return self._cache[label]
