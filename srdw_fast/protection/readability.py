"""Whether a suspect's weights could be read at all."""

from collections.abc import Sequence

from srdw_fast.marks.hosts import is_large
from srdw_fast.ops.entry import Entry

_ADAPTER_RANK = 256


def is_readable(entries: Sequence[Entry]) -> bool:
    """Whether finding no mark means that there is none: not for packed weights, an adapter alone, or a tiny model."""
    readable = [entry for entry in entries if is_large(entry)]
    packed = sum(
        entry.nbytes for entry in entries if not entry.is_float and entry.dtype != "bool" and len(entry.shape) > 1
    )
    adapter = all("lora" in entry.name.lower() and min(entry.matrix) <= _ADAPTER_RANK for entry in readable)
    return not adapter and sum(entry.nbytes for entry in readable) > packed
