"""The table of quantisation schemes. A new scheme is one file with a `views_of(name, tensors)` and one row.

A scheme goes by the tensors' names, dtypes and shapes, so a file, its shards and a loaded model are read alike. Where
those leave a setting open, the weights decide it. Nothing here ever sees a key.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from srdw_fast.checkpoints.quantised import awq, bitsandbytes, gguf, gptq, mlx, mxfp4, onnx, packed, scaled, torchao
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.formats import FORMATS
from srdw_fast.ops.tensors.views import View

# The views whose codes are in the named tensor. It raises ValueError or KeyError if the tensors do not fit together.
Scheme = Callable[[str, Mapping[str, Entry]], Sequence[View]]

SCHEMES: dict[str, Scheme] = {
    "GGUF": gguf.views_of,
    "ONNX": onnx.views_of,
    "torchao": torchao.views_of,
    "bitsandbytes": bitsandbytes.views_of,
    "GPTQ": gptq.views_of,
    "AWQ": awq.views_of,
    "compressed-tensors": packed.views_of,
    "MLX": mlx.views_of,
    "MXFP4": mxfp4.views_of,
    "scaled": scaled.views_of,
}
_ORDINARY = {*FORMATS, "int64", "bool"}


def find_views(entries: Sequence[Entry]) -> list[View]:
    """A view of each tensor that some scheme can read."""
    if all(entry.dtype in _ORDINARY and not entry.packing for entry in entries):
        return []
    tensors, views = {name: entry for entry in entries for name in entry.names}, list[View]()
    for entry in (entry for entry in entries if entry.count):
        for scheme in SCHEMES.values():
            with suppress(ValueError, KeyError):
                if found := scheme(entry.name, tensors):
                    views += found
                    break
    return views
