"""What a manifest says of a model's files, and how they are compared with it.

It holds only hashes that the customer could compute themselves.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from srdw_fast import progress
from srdw_fast.checkpoints import Checkpoint, files_of, is_litter, label, pair_parts
from srdw_fast.marks import names
from srdw_fast.marks.changes import Change, as_given, in_blocks
from srdw_fast.marks.seal.comparison import Measure, compare
from srdw_fast.ops.hashing import hash_tiles
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.table import Span
from srdw_fast.ops.tensors.weights import Weights
from srdw_fast.release.surroundings import differences, file_digests
from srdw_fast.stored.directory import Layout, Listing
from srdw_fast.stored.manifest import BLOCK_BYTES, DIGEST, hashes_of

_OPTIMISER_STATE = re.compile(r"(^|[.:])(state|param_groups)\.(#?\d+\.|.+\.(exp_avg\w*|step|momentum_buffer)$)")


@dataclass(frozen=True)
class Findings:
    changes: tuple[Change, ...] = ()
    notes: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()


def describe(
    checkpoint: Checkpoint,
    files: Mapping[str, bytes],
    containers: Callable[[], dict[str, bytes]],
    settings: bool,
    hashes: Measure | None = None,
) -> dict[str, Any]:
    """`files` has the digests of its other files, and `containers` gives those of its weight files.

    Without `settings`, these are the fields that version 0.2.0 wrote. `hashes` stands in for `measure` on the parts.
    """
    fields: dict[str, Any] = {
        "parts": {name: _describe(part, hashes or measure) for name, part in checkpoint.parts.items()},
        "files": files,
        "rest": _describe(checkpoint.rest(), measure),
    }
    if checkpoint.has_pickles:  # with these, an untouched copy is checked without loading torch
        fields["containers"] = containers()
    if settings:
        fields["settings"] = checkpoint.settings()
    return fields


def describe_bytes(root: Path, files: Collection[str]) -> dict[str, Any]:
    """The fields for files of any kind, which must stay the same byte for byte."""
    blocks = {name: _blocks(root / name) for name in progress.each(files, "hash", "file")}
    listed = {name: (size, hashes.tobytes()) for name, (size, hashes) in blocks.items()}
    return {"parts": {}, "files": {}, "rest": ([], b""), "bytes": listed}


def compare_files(root: Path, fields: dict[str, Any], signature: str | None) -> Findings:
    """`signature` is the signature's own name, if it lies in the folder."""
    present = [name for name in files_of(root) if name != signature]
    if "bytes" in fields:
        return Findings(tuple(_compare_bytes(root, present, fields["bytes"])))
    files = {name: digest for name, digest in fields["files"].items() if not is_litter(name)}
    whole = files | fields.get("containers", {})
    if "containers" in fields and whole.keys() == set(present) and whole == file_digests(root, present):
        return Findings()

    checkpoint, changes = Checkpoint(root, data=files.keys(), apart="settings" not in fields), []
    checkpoint.set_aside(checkpoint.parts.keys() & fields.get("settings", {}).keys())
    if checkpoint.repeats_itself and "settings" not in fields:
        distinct = {digests: name for name, (_, digests) in reversed(fields["parts"].items())}
        fields["parts"] = {name: fields["parts"][name] for name in distinct.values()}
    pairs = pair_parts(checkpoint.parts, fields["parts"])
    for name, part in checkpoint.parts.items():
        if name in pairs:
            found = _compare(part, *fields["parts"][pairs[name]])
            changes += [replace(change, tensor=label(checkpoint.parts, name, change.tensor)) for change in found]
        else:
            changes.append(Change(name, "added", 0, 0))
    changes += [Change(name, "missing", 0, 0) for name in fields["parts"] if name not in pairs.values()]
    rest = _compare(checkpoint.rest(), *fields["rest"])
    changes += [change for change in rest if not (change.kind == "missing" and _OPTIMISER_STATE.search(change.tensor))]
    others, settings = set(present) - set(checkpoint.weight_files), checkpoint.settings()
    others -= checkpoint.optimiser_files - files.keys()
    changes += differences(dict.fromkeys(others, b"") | file_digests(root, others & files.keys()), files)
    named = {change.tensor for change in changes}
    changes += [
        change for change in differences(settings, fields.get("settings", settings)) if change.tensor not in named
    ]
    unchecked = () if "settings" in fields else tuple(settings)
    return Findings(tuple(changes), (*checkpoint.faults, *checkpoint.notes), unchecked)


def signature_path(model: Path) -> Path:
    return Path(f"{model.resolve() if model.name in ('', '..') else model}.sig")


def name_within(root: Path, signature: Path) -> str | None:
    """The signature's name in the model's folder, if it lies there."""
    place, inside = signature.parent.resolve() / signature.name, root.resolve()
    return place.relative_to(inside).as_posix() if root.is_dir() and place.is_relative_to(inside) else None


def measure(tensors: Sequence[tuple[Entry, Layout]]) -> np.ndarray:
    """The hash of each block."""
    spans = [Span(entry, tile_bytes=layout.block * entry.itemsize) for entry, layout in tensors]
    return hash_tiles(spans, None).reshape(-1).view(DIGEST)


def _describe(part: Weights, hashes: Measure) -> tuple[list[tuple[Any, ...]], bytes]:
    tensors = [(e, Layout(e.dtype, e.shape, BLOCK_BYTES // e.itemsize, None)) for e in names.in_order(part.read())[0]]
    rows = [Listing(tuple(entry.names), True, layout).to_row() for entry, layout in tensors]
    return rows, hashes(tensors).tobytes()


def _compare(part: Weights, rows: list[list[Any]], digests: bytes) -> tuple[Change, ...]:
    listings, (entries, given) = Listing.from_rows(rows), names.in_order(part.read())
    return as_given(compare(entries, listings, hashes_of(listings, digests), measure).changes, given)


def _blocks(path: Path) -> tuple[int, np.ndarray]:
    """A file's size, and the hash of each block of its bytes."""
    if not path.stat().st_size:
        return 0, np.empty(0, DIGEST)
    data = np.memmap(path, mode="r")
    return len(data), measure([(Entry.of_array("", "uint8", data.shape, 1, data), _layout_of(len(data)))])


def _layout_of(size: int) -> Layout:
    return Layout("uint8", (size,), BLOCK_BYTES, None)


def _compare_bytes(root: Path, present: list[str], known: dict[str, tuple[int, bytes]]) -> list[Change]:
    changes = differences(dict.fromkeys(present, b""), dict.fromkeys(known, b""))
    for name in progress.each([name for name in present if name in known], "hash", "file"):
        (size, found), (signed_size, digests) = _blocks(root / name), known[name]
        wanted = hashes_of([Listing((name,), True, _layout_of(signed_size))], digests)[0]
        if size == signed_size:
            changes += in_blocks(name or root.name, "modified", found != wanted, BLOCK_BYTES, size)
        else:
            changes.append(Change(name or root.name, "modified", 0, size))
    return [replace(change, tensor=change.tensor or root.name) for change in changes]
