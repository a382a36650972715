"""Launch tables, which let one call to a kernel cover many tensors. Mirrors csrc/core/table.h."""

import copy
import math
import sys
from array import array as packed
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any

import numpy as np

from srdw_fast.ops.tensors import pages
from srdw_fast.ops.tensors.entry import HOST, Entry
from srdw_fast.ops.tensors.formats import BYTES, FORMATS, Format
from srdw_fast.ops.tensors.traffic import Parcel, bring_up_to_date

TILE_BYTES = 65536
_SPAN_WORDS = 11
_ROW_TILE = 65536  # elements; a longer row is a tile by itself
_WARPS = 8  # each takes one row of a tile at a time


@dataclass(slots=True)
class Span:
    """A tensor with the settings that an operation needs for it. Each operation says what `setting` means."""

    entry: Entry
    grid: Format | None = None
    seed: int = 0
    setting: int = 0
    tile_bytes: int = TILE_BYTES
    bits: int = 0  # how many low bits of each tile to exchange


class Spans(list[Span]):
    """Spans that serve many launches and never change, so `Table.of` keeps their table, on their devices too."""

    table: "Table | None" = None


@dataclass(frozen=True)
class Out:
    """Marks an array that the kernel writes to. If `fresh`, its old contents need not reach the device."""

    array: np.ndarray
    fresh: bool = False


class Table:
    """Cuts spans into tiles: of `tile_bytes`, or of whole `rows`. `limit` keeps only the first so many elements.

    With `rows` or `matrices`, the kernel is told each span's count of columns.
    """

    def __init__(
        self,
        spans: Sequence[Span],
        *,
        rows: bool = False,
        matrices: bool = False,
        raw: bool = False,
        limit: int | None = None,
    ):
        described: list[int] = []
        first = tiles = offset = 0
        self.first_elements, self.first_tiles = [0], [0]
        for span in spans:
            entry = span.entry
            if entry.view:
                raise TypeError(f"{entry.name} is a view, which a kernel can only read in slabs")
            if raw or entry.dtype not in FORMATS:
                code, count, size = BYTES, entry.count * entry.itemsize, span.tile_bytes
            else:
                code, count, size = FORMATS[entry.dtype].code, entry.count, span.tile_bytes // entry.itemsize
            if limit is not None:
                count = min(count, limit - first)
            columns = entry.matrix[1] if rows or matrices else 1
            if rows:
                size = columns if columns > _ROW_TILE else -(-_ROW_TILE // (columns * _WARPS)) * _WARPS * columns
            grid, setting = span.grid.code if span.grid else code, span.bits or span.setting
            described += entry.address, count, code, first, tiles, size, grid, columns, span.seed, setting, offset
            own_tiles = -(-count // size)
            first, tiles, offset = first + count, tiles + own_tiles, offset + own_tiles * span.bits
            self.first_elements.append(first)
            self.first_tiles.append(tiles)
        self.element_count, self.tile_count, self.bit_count = first, tiles, offset
        self._fields = np.frombuffer(packed("Q", described), np.uint64).reshape(-1, _SPAN_WORDS)
        self.segments = self._segments([span.entry for span in spans])

    @classmethod
    def of(cls, spans: Sequence[Span]) -> "Table":
        if not isinstance(spans, Spans):
            return cls(spans)
        spans.table = spans.table or cls(spans)
        return spans.table

    def template(self) -> "Table":
        """The same table without its tensors, to be kept for `on`."""
        table = copy.copy(self)
        table.segments = []
        return table

    def on(self, entries: Sequence[Entry]) -> "Table":
        """The same spans over other tensors of the same dtypes and shapes."""
        table = copy.copy(self)
        table._fields = self._fields.copy()
        table._fields[:, 0] = [entry.address for entry in entries]
        table.segments = table._segments(entries)
        return table

    def _segments(self, entries: Sequence[Entry]) -> list["Segment"]:
        segments, start = [], 0
        mapped = _mapped_lots(entries) if self.element_count * 8 > pages.BUDGET else None
        devices = [entry.device for entry in entries]
        for _, run in groupby(zip(devices, mapped, strict=True) if mapped else devices):
            own = slice(start, start + len(list(run)))
            if self.first_tiles[own.start] < self.first_tiles[own.stop]:
                segments.append(Segment(self, devices[start], own, self._fields[own].copy()))
                segments[-1].mapped = [entry.memory for entry in entries[own]] if mapped else []
            start = own.stop
        return segments

    def find(
        self, kernel: Callable[..., None], *arguments: Callable[["Segment"], Any], expected: int = 4096
    ) -> np.ndarray:
        """Runs a kernel whose last argument is a list that it appends to, and returns that list in order.

        Each of its other arguments is a function of the segment.
        """
        found = [np.empty(0, np.int64)]
        for segment in self.segments:
            capacity = expected
            while True:
                count, items = np.zeros(1, np.int64), np.empty(capacity, np.int64)
                segment.run(
                    kernel,
                    *(argument(segment) for argument in arguments),
                    (Out(count), Out(items, fresh=True), capacity),
                )
                if count[0] <= capacity:
                    break
                capacity = int(count[0])
            found.append(items[: count[0]])
        joined = np.concatenate(found)
        if (joined[1:] < joined[:-1]).any():
            joined.sort()
        return joined


def _mapped_lots(entries: Sequence[Entry]) -> list[int] | None:
    """Numbers the lots in which a large file is read, so that each one's pages can be let go before the next."""
    arrays = (entry.memory for entry in entries)
    sizes = [own.nbytes if isinstance(own, np.ndarray) and not own.flags.writeable else 0 for own in arrays]
    return [end // (pages.BUDGET // 2) for end in accumulate(sizes)] if sum(sizes) > pages.BUDGET // 2 else None


class Segment:
    """Consecutive spans on one device: one launch."""

    mapped: Sequence[Any] = ()  # its tensors, if they are part of a large file

    def __init__(self, table: Table, device: int, spans: slice, fields: np.ndarray) -> None:
        self.device, self.spans, self._residents = device, spans, dict[int, tuple[np.ndarray, Any]]()
        self.tiles = slice(table.first_tiles[spans.start], table.first_tiles[spans.stop])
        self.elements = slice(table.first_elements[spans.start], table.first_elements[spans.stop])
        fields[:, 4] -= np.uint64(self.tiles.start)
        counts, sizes = fields[:, 1].view(np.int64), fields[:, 5].view(np.int64)
        owners = np.arange(len(fields), dtype=np.int32).repeat(-(-counts // sizes))
        self._memory: Any = np.concatenate([fields.view(np.uint8).ravel(), owners.view(np.uint8)])
        if device == HOST:
            address = self._memory.ctypes.data
        else:
            self._memory = Parcel(device, [self._memory]).memory
            self._kept, self._streams = list[Any](), dict[int, Any]()
            self._uploaded(self._memory)
            address = self._memory.data_ptr()
        self._where = (address, address + fields.nbytes, len(fields), len(owners), device)

    def run(self, kernel: Callable[..., None], *arguments: Any) -> None:
        """Arrays and tensors are passed by address. Arrays travel to the device, and those in `Out` travel back.

        Inside `traffic.together`, they do not travel back until that block ends.
        """
        if self.device == HOST:
            torch = sys.modules.get("torch")
            bring_up_to_date(out.array for out in arguments if isinstance(out, Out))
            kernel((*self._where, 0, torch.get_num_threads() if torch else 0), *map(_passed, arguments))
            for memory in self.mapped:
                pages.was_read(memory)
            return
        stream = self._join_stream()
        leaves = [leaf for argument in arguments for leaf in (argument if isinstance(argument, tuple) else (argument,))]
        read = [leaf for leaf in leaves if isinstance(leaf, np.ndarray)]
        written = [leaf for leaf in leaves if isinstance(leaf, Out)]
        updated, fresh = ([out.array for out in written if out.fresh == kind] for kind in (False, True))
        if not (read or written):
            kernel((*self._where, stream, 0), *(_passed(argument) for argument in arguments))
            return
        parcel = Parcel(self.device, read + updated, fresh)
        start, places = parcel.memory.data_ptr(), zip(read + updated + fresh, parcel.places, strict=False)
        moved = {id(array): start + place for array, place in places}
        kernel((*self._where, stream, 0), *(_passed(argument, moved) for argument in arguments))
        parcel.bring_back(len(read))

    def keep(self, array: np.ndarray) -> Any:
        """The array on this segment's device, where it can serve many launches."""
        if self.device == HOST:
            return array
        self._join_stream()
        return self._uploaded(Parcel(self.device, [array]).memory[: array.nbytes])

    def resident(self, array: np.ndarray) -> Any:
        """Like `keep`, for an array that never changes and is asked for again and again."""
        if id(array) not in self._residents:
            self._residents[id(array)] = array, self.keep(array)
        return self._residents[id(array)][1]

    def empty(self, size: int) -> Any:
        """Uninitialised bytes on this segment's device. For large ones numpy asks for huge pages, which fill faster."""
        return np.empty(size, np.uint8) if self.device == HOST else self._memory.new_empty(size)

    def zeros(self, count: int) -> Any:
        """64-bit counters on this segment's device."""
        if self.device == HOST:
            return np.zeros(count, np.int64)
        return self._memory.new_zeros(count, dtype=sys.modules["torch"].int64)

    def _uploaded(self, memory: Any) -> Any:
        """Notes memory that the current stream is still filling. No other stream knows of it yet."""
        stream = sys.modules["torch"].cuda.current_stream(self.device)
        self._kept.append(memory)
        self._streams = {stream.cuda_stream: stream}
        return memory

    def _join_stream(self) -> int:
        """The current stream, which first waits for the uploads if it is new. A capture begins after such a wait."""
        cuda = sys.modules["torch"].cuda
        stream = cuda.current_stream(self.device)
        if stream.cuda_stream not in self._streams:
            if not cuda.is_current_stream_capturing():
                stream.wait_stream(next(iter(self._streams.values())))
            for memory in self._kept:
                memory.record_stream(stream)
            self._streams[stream.cuda_stream] = stream
        return stream.cuda_stream


def _passed(argument: Any, moved: dict[int, int] | None = None) -> Any:
    """As the kernel takes it. `moved` has each array's address on the device, by its id."""
    if isinstance(argument, tuple):
        return tuple([_passed(item, moved) for item in argument])
    if isinstance(argument, Out):
        argument = argument.array
    if isinstance(argument, np.ndarray):
        return moved[id(argument)] if moved else argument.ctypes.data
    return argument.data_ptr() if hasattr(argument, "data_ptr") else argument


def byte_tensor(table: Table, shape: tuple[int, ...], fill: Callable[[Segment, Any], None], index: str) -> Any:
    """A uint8 tensor with a row for each of the table's "tiles" or "elements"; fill(segment, rows) writes its own.

    It stays on the tensors' device, or is on the CPU if they are on several.
    """
    import torch

    pieces = []
    for segment in table.segments:
        rows = getattr(segment, index)
        count = rows.stop - rows.start
        memory = segment.empty(count * math.prod(shape))
        pieces.append((torch.from_numpy(memory) if segment.device == HOST else memory).view(count, *shape))
        fill(segment, pieces[-1])
    if len(pieces) == 1:
        return pieces[0]
    return torch.cat([torch.empty((0, *shape), dtype=torch.uint8, device="cpu"), *(piece.cpu() for piece in pieces)])
