"""All that ships with the weights and can decide their behaviour: sealing it, and checking it against an inventory."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from srdw_fast.checkpoints import Checkpoint, pair_parts
from srdw_fast.files import head
from srdw_fast.keys import Key
from srdw_fast.marks.changes import Change
from srdw_fast.stored.bundle import SIGNATURE_STARTS
from srdw_fast.stored.inventory import Inventory, digest_of, tags_of
from srdw_fast.stored.magic import RECEIPT_MAGIC

_PAPERS = {".sig": SIGNATURE_STARTS, ".receipt": (RECEIPT_MAGIC,)}  # they may lie in the folder that they describe
_UNLISTED = "one or more of the files beside the weights"
_ARRANGEMENT = "whether every network is there, in its own place"


@dataclass(frozen=True)
class Audit:
    changes: list[Change]
    unchecked: list[str]


def inventories(copy: Checkpoint, key: Key, model: bytes, files: Mapping[str, bytes]) -> dict[str, Inventory | None]:
    """For each part of a copy that is about to be marked. `files` has the digests of its other files."""
    items = {name: files[name] for name in covered_files(copy)} | copy.settings()
    if len(copy.parts) == 1 and not items and not copy.has_pickles:  # nothing but weights: the same marks as in memory
        return dict.fromkeys(copy.parts)
    return dict(Inventory.for_parts(key, model, {part: _file_of(copy, part) for part in copy.parts}, items))


def covered_files(checkpoint: Checkpoint) -> list[str]:
    names = (name for name in checkpoint.other_files if name not in checkpoint.optimiser_files)
    return [name for name in names if not _is_paper(checkpoint.root / name)]


def file_digests(root: Path, files: Iterable[str]) -> dict[str, bytes]:
    digests = {}
    for name in sorted(files):
        with (root / name).open("rb") as file:
            digests[name] = hashlib.file_digest(file, "sha256").digest()
    return digests


def differences(found: Mapping[str, bytes], known: Mapping[str, bytes]) -> list[Change]:
    return [
        Change(name, "missing" if name not in found else "modified" if name in known else "added", 0, 0)
        for name in sorted(found.keys() | known.keys())
        if found.get(name) != known.get(name)
    ]


def audit(suspect: Checkpoint, key: Key, marked: Mapping[str, Inventory | None]) -> Audit:
    """`marked` has the parts that bear the key's mark, the one that speaks for the suspect first."""
    if not any(marked.values()):
        return _without_inventory(suspect, marked)
    (inventory, ours, theirs), suspect = _anchor(suspect, marked), networks_of(suspect, marked)
    sealed_parts, sealed_tags = _inside(inventory.parts, theirs), _inside(inventory.tags or (), theirs)
    parts, files = _inside(suspect.parts, ours), covered_files(suspect)

    changes, pairs = [], pair_parts(parts, sealed_parts)
    places = {parts[found]: sealed_parts[known] for found, known in pairs.items()}
    for part in suspect.parts:
        own = marked.get(part)
        if part not in places:
            changes.append(Change(part, "added", 0, 0))
        elif not (own and own.part == places[part] and own.belongs_with(inventory)):
            changes.append(Change(part, "modified", 0, 0))
    changes += [Change(part, "missing", 0, 0) for part in sealed_parts.values() if part not in places.values()]

    items = file_digests(suspect.root, _inside(files, ours).values()) | suspect.settings()
    tags = tags_of(key, {name: items[own] for name, own in _inside(items, ours).items()})
    outside = [name for name in (*files, *suspect.settings()) if not name.startswith(ours)]
    unchecked = [part for part in inventory.parts if part not in sealed_parts.values()]
    if inventory.tags is not None:
        changes += differences(tags, {name: inventory.tags[own] for name, own in sealed_tags.items()})
        unchecked += [name for name in inventory.tags if not name.startswith(theirs)]
    elif theirs:
        unchecked += [*tags, inventory.others[-1]]
    elif digest_of(tags) != inventory.digest:
        changes.append(Change(_UNLISTED, "modified", 0, 0))
    # A file that was marked alone says nothing of the folder that it has since been put into.
    added = [name for name in outside if inventory.file or name in suspect.unread]
    changes += [Change(name, "added", 0, 0) for name in added]
    return Audit(changes, unchecked + [name for name in outside if name not in added])


def _without_inventory(suspect: Checkpoint, marked: Mapping[str, object]) -> Audit:
    """For weights that were marked in memory, alone, or by version 0.2.0 or earlier."""
    unread = (name for name in suspect.unread if name not in (*suspect.raw_bytes, *suspect.optimiser_files))
    added = [*(part for part in suspect.parts if part not in marked), *unread]
    unchecked = [name for name in (*covered_files(suspect), *suspect.settings()) if name not in added]
    if len(marked) > 1 or any("/" in _file_of(suspect, part) for part in marked):
        unchecked.insert(0, _ARRANGEMENT)
    return Audit([Change(name, "added", 0, 0) for name in added], unchecked)


def networks_of(suspect: Checkpoint, marked: Mapping[str, Inventory | None]) -> Checkpoint:
    """The suspect, with only marked or listed parts as parts. Its other tensors count as files or settings."""
    if not any(marked.values()):
        return suspect
    inventory, ours, theirs = _anchor(suspect, marked)
    listed = {ours + name for name in _inside(inventory.tags or (), theirs)}
    networks = {*marked, *(ours + name for name in _inside(inventory.parts, theirs))}
    needed = {name for part in networks & suspect.parts.keys() for name in suspect.files_of[part]}
    data = {name for name in suspect.weight_files if name in listed or name not in needed}
    if not needed - data or (not data and networks >= suspect.parts.keys()):
        return suspect
    networks_only = Checkpoint(suspect.root, data=data, apart=suspect.apart)
    networks_only.set_aside(networks_only.parts.keys() - networks)
    return networks_only


def _anchor(suspect: Checkpoint, marked: Mapping[str, Inventory | None]) -> tuple[Inventory, str, str]:
    """The fullest inventory, with `_prefixes`."""
    holders = [(part, inventory) for part, inventory in marked.items() if inventory]
    part, inventory = next(((part, held) for part, held in holders if held.tags is not None), holders[0])
    return inventory, *_prefixes(_file_of(suspect, part), inventory.file)


def _prefixes(found: str, sealed: str) -> tuple[str, str]:
    """Where the same things lie in the suspect and in the inventory, given the file of one part in each.

    They differ if one file or sub-folder of a copy is examined, or a folder around it.
    """
    if not (found and sealed):
        return (found and f"{found}:"), (sealed and f"{sealed}:")
    ours, theirs = (PurePosixPath(file).parent.parts for file in (found, sealed))
    while ours and ours[-1:] == theirs[-1:]:
        ours, theirs = ours[:-1], theirs[:-1]
    return ("", "") if ours and theirs else ("".join(f"{x}/" for x in ours), "".join(f"{x}/" for x in theirs))


def _inside(names: Iterable[str], prefix: str) -> dict[str, str]:
    """The names under the prefix, by what follows it. A file's only part has that file's own name."""
    return {name[len(prefix) :]: name for name in names if f"{name}:".startswith(prefix)}


def _file_of(checkpoint: Checkpoint, part: str) -> str:
    """A sharded part stands for all its files."""
    files = checkpoint.files_of[part]
    return files[0] if len(files) == 1 else part


def _is_paper(path: Path) -> bool:
    return path.suffix in _PAPERS and head(path).startswith(_PAPERS[path.suffix])
