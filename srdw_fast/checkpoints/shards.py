"""Which files are shards of one model: those that an index names, or whose names differ only in a number."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from srdw_fast.checkpoints.formats import format_by_name
from srdw_fast.errors import InputError
from srdw_fast.files import read_limited

USUAL_INDEX = re.compile(r"\.(safetensors|bin)\.index(\.\w+)?\.json$")  # the optional word is a variant, such as fp16
_MAX_INDEX_BYTES = 100_000_000
_START_BYTES = 1 << 16  # an index has little before its map
_INDEX_START = re.compile(rb'[^\w{]*\{.*"weight_map"\s*:\s*\{', re.DOTALL)
_NUMBER = re.compile(r"[-_. ]?(\d+)(?:[-_ ]?of[-_ ]?(\d+))?", re.IGNORECASE)


def is_index(path: Path) -> bool:
    if USUAL_INDEX.search(path.name):
        return True
    with path.open("rb") as file:
        start = file.read(_START_BYTES).replace(b"\0", b"")
    return not format_by_name(path.name) and bool(_INDEX_START.match(start))


def read_index(path: Path) -> dict[str, str]:
    """The shard of each tensor: always a plain file name, in the index's own folder."""
    data = read_limited(path, _MAX_INDEX_BYTES, "a shard index")
    try:
        shards = dict(json.loads(data)["weight_map"].items())
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise InputError(f'{path} is not a shard index: it needs a JSON object under "weight_map"') from None
    for shard in shards.values():
        if not isinstance(shard, str) or shard in ("", ".", "..") or "/" in shard or "\\" in shard:
            raise InputError(f"{path} names the shard {str(shard)[:100]!r}, which is not a file in its own folder")
    return shards


def series(names: Iterable[str]) -> list[tuple[str, list[str], int]]:
    """Each run of numbered files, longest first: its name without the number, its files, and their stated count."""
    runs = defaultdict[tuple[str, str, int], list[str]](list)
    for name in names:
        for found in _NUMBER.finditer(name, name.rfind("/") + 1):
            runs[name[: found.start()], name[found.end() :], int(found[2] or 0)].append(name)
    ranked = sorted(runs.items(), key=lambda run: (not run[0][2], -len(run[1])))
    return [(before + after, files, count) for (before, after, count), files in ranked if len(files) > 1]
