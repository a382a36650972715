"""The files in a model folder, and the shards that an index names."""

import json
import os
from pathlib import Path

from srdw_fast.errors import InputError
from srdw_fast.files import read_limited
from srdw_fast.staging import PREFIX

MAX_FILES = 100_000
MAX_DEPTH = 16
_MAX_INDEX_BYTES = 100_000_000
_IGNORED = {".cache", ".git"}


def list_files(root: Path) -> list[str]:
    """Relative paths, sorted. Links are read through, as the hub's cache needs."""
    found, waiting, visited = [], [(root, "", 0)], 0
    while waiting:
        folder, prefix, depth = waiting.pop()
        if depth > MAX_DEPTH:
            raise InputError(f"{root} nests folders more than {MAX_DEPTH} deep, or has a link that loops")
        with os.scandir(folder) as items:
            for item in items:
                visited += 1
                if visited > MAX_FILES:
                    raise InputError(
                        f"{root} has more than {MAX_FILES:,} files and folders: give the model's own folder"
                    )
                if item.name in _IGNORED or (item.name.startswith(PREFIX) and item.is_dir()):
                    continue
                if not item.name.isprintable():
                    raise InputError(f"{root} has a file whose name, {item.name!r}, is not printable text")
                if item.is_dir():
                    waiting.append((Path(item.path), f"{prefix}{item.name}/", depth + 1))
                elif item.is_file():
                    found.append(prefix + item.name)
                else:
                    raise InputError(f"{item.path} is a broken link or a special file")
    return sorted(found)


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
