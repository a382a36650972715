"""The signed manifest, with which a customer checks a copy. It holds only hashes that they could compute themselves."""

import codecs
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import load_pem_public_key

from srdw_fast.checkpoints import Checkpoint, files_of, is_litter, label, locate, pair_parts
from srdw_fast.errors import InputError
from srdw_fast.files import SECRET_KEY, PathLike, owners_file, read_limited
from srdw_fast.keys import Key
from srdw_fast.marks import names
from srdw_fast.marks.changes import Change, as_given
from srdw_fast.marks.seal.comparison import compare
from srdw_fast.ops import collector
from srdw_fast.ops.hashing import hash_tiles
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.table import Span
from srdw_fast.ops.tensors.weights import Weights
from srdw_fast.protection.report import Verdict
from srdw_fast.release.surroundings import differences, file_digests
from srdw_fast.results import plain
from srdw_fast.stored import packing
from srdw_fast.stored.directory import Layout, Listing
from srdw_fast.stored.manifest import BLOCK_BYTES, DIGEST, from_bytes, hashes_of, to_bytes

_OPTIMISER_STATE = re.compile(r"(^|[.:])(state|param_groups)\.(#?\d+\.|.+\.(exp_avg\w*|step|momentum_buffer)$)")


@dataclass(frozen=True)
class SignatureReport:
    """The result of the customer's check."""

    signed: bool  # by the holder of this public key; if not, nothing was compared
    changes: tuple[Change, ...]
    notes: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()  # what a manifest of version 0.2.0 or earlier does not cover

    @property
    def intact(self) -> bool:
        return self.signed and not self.changes

    @property
    def owned(self) -> bool:
        return self.signed

    @property
    def verdict(self) -> Verdict:
        return "intact" if self.intact else "changed" if self.signed else "unmarked"

    def to_dict(self) -> dict[str, Any]:
        return {"owned": self.owned, "intact": self.intact, "verdict": self.verdict, **plain(self)}


def sign(
    checkpoint: Checkpoint, key: Key, saved: Callable[[], Path], files: Mapping[str, bytes], settings: bool = True
) -> bytes:
    """`saved` waits for the checkpoint to be written, and says where. `files` has its other files' digests.

    Without `settings`, it is the manifest that version 0.2.0 wrote.
    """
    fields: dict[str, Any] = {
        "parts": {name: _describe(part) for name, part in checkpoint.parts.items()},
        "files": files,
        "rest": _describe(checkpoint.rest()),
    }
    if checkpoint.has_pickles:  # with these, an untouched copy is checked without loading torch
        fields["containers"] = file_digests(saved(), checkpoint.weight_files)
    if settings:
        fields["settings"] = checkpoint.settings()
        fields["files"] = {name: digest for name, digest in files.items() if name not in checkpoint.optimiser_files}
    return to_bytes(key, fields)


@collector.paused()
def verify_signature(model: PathLike, public_key: PathLike, signature: PathLike | None = None) -> SignatureReport:
    """Checks a file or folder against its manifest, by default MODEL.sig, with the owner's public key alone."""
    public, root = _load_public_key(Path(public_key)), locate(model, suspect=True)
    path = signature_path(Path(model)) if signature is None else Path(signature)
    fields = from_bytes(read_limited(path, packing.MAX_BYTES, "a manifest"), path, public)
    if fields is None:
        return SignatureReport(signed=False, changes=())
    inside = path.resolve().parent == root.resolve()
    present = [name for name in files_of(root) if not (inside and name == path.name)]
    files = {name: digest for name, digest in fields["files"].items() if not is_litter(name)}
    whole = files | fields.get("containers", {})
    if "containers" in fields and whole.keys() == set(present) and whole == file_digests(root, present):
        return SignatureReport(signed=True, changes=())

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
    return SignatureReport(True, tuple(changes), (*checkpoint.faults, *checkpoint.notes), unchecked)


def signature_path(model: Path) -> Path:
    return Path(f"{model.resolve() if model.name in ('', '..') else model}.sig")


def _load_public_key(path: Path) -> Ed25519PublicKey:
    try:
        public = load_pem_public_key(read_limited(path, 4096, "a public key").strip().removeprefix(codecs.BOM_UTF8))
    except InputError:
        raise
    except (ValueError, UnsupportedAlgorithm):
        public = None
    if not isinstance(public, Ed25519PublicKey):
        found = (
            "the secret key, which must not be shared"
            if owners_file(path) == SECRET_KEY
            else "not an Ed25519 public key"
        )
        raise InputError(f"{path} is {found}: give the .pub file that keygen wrote")
    return public


def _describe(part: Weights) -> tuple[list[tuple[Any, ...]], bytes]:
    tensors = [(e, Layout(e.dtype, e.shape, BLOCK_BYTES // e.itemsize, None)) for e in names.in_order(part.read())[0]]
    rows = [Listing(tuple(entry.names), True, layout).to_row() for entry, layout in tensors]
    return rows, _measure(tensors).tobytes()


def _compare(part: Weights, rows: list[list[Any]], digests: bytes) -> tuple[Change, ...]:
    listings, (entries, given) = Listing.from_rows(rows), names.in_order(part.read())
    return as_given(compare(entries, listings, hashes_of(listings, digests), _measure).changes, given)


def _measure(tensors: Sequence[tuple[Entry, Layout]]) -> np.ndarray:
    spans = [Span(entry, tile_bytes=layout.block * entry.itemsize) for entry, layout in tensors]
    return hash_tiles(spans, None).reshape(-1).view(DIGEST)
