"""The customer's check: of a model on disk or in memory, against its signature, with the public key alone."""

import datetime
import errno
import os
import unicodedata
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from srdw_fast.checkpoints import is_stored, locate
from srdw_fast.errors import InputError
from srdw_fast.files import PathLike, read_limited
from srdw_fast.keys import public_keys
from srdw_fast.marks.changes import Change
from srdw_fast.ops import collector
from srdw_fast.release.manifest import compare_files, name_within, signature_path
from srdw_fast.results import plain
from srdw_fast.stored import bundle
from srdw_fast.stored.manifest import Terms, from_bytes

if TYPE_CHECKING:  # loading the marks would take longer than the check
    from srdw_fast.protection.report import Verdict


@dataclass(frozen=True)
class SignatureReport:
    """The result of the customer's check. A signature of version 0.2.0 or earlier states no terms."""

    signed: bool  # whether the holder of this public key signed it; if not, nothing was compared
    changes: tuple[Change, ...]  # each block, tensor, file or setting that differs from what was signed
    notes: tuple[str, ...] = ()  # remarks on the checkpoint's files
    unchecked: tuple[str, ...] = ()  # what an old manifest does not cover, or a loaded model does not hold
    licensee: str | None = None  # whose copy the signature says it is
    product: str | None = None  # the product that the signature names
    date: str | None = None  # the day of signing, as YYYY-MM-DD in UTC
    unmet: tuple[str, ...] = ()  # each term that was insisted on, and that the signature does not meet

    @property
    def intact(self) -> bool:
        """Whether it is signed and unchanged, and meets every term that was insisted on."""
        return self.signed and not self.changes and not self.unmet

    @property
    def owned(self) -> bool:
        """The same as `signed`, under the name that a `Report` uses."""
        return self.signed

    @property
    def verdict(self) -> "Verdict":
        """One of "intact", "changed" and, if another key signed it, "unmarked"."""
        return "intact" if self.intact else "changed" if self.signed else "unmarked"

    def to_dict(self) -> dict[str, Any]:
        return {"owned": self.owned, "intact": self.intact, "verdict": self.verdict, **plain(self)}


@collector.paused()
def verify_signature(
    model: Any,
    public_key: PathLike | bytes,
    signature: PathLike | bytes | None = None,
    *,
    licensee: str | None = None,
    product: str | None = None,
    since: datetime.date | str | None = None,
) -> SignatureReport:
    """Checks a file, a folder, a loaded module or a state dict, on CPU or CUDA, with the owner's public key alone.

    The public key and the signature are paths, or the files' bytes. The signature is MODEL.sig by default, also for a
    module that transformers loaded from the folder MODEL. Given `licensee`, `product` or `since` (a date, such as
    "2027-01-31"), a copy is intact only if its signature states that name, that product, and that day or a later one.
    """
    publics, earliest = public_keys(public_key), _day(since)
    root = locate(model, suspect=True) if is_stored(model) else None
    if isinstance(signature, str) and signature.lstrip().startswith("{"):
        signature = signature.encode()
    if isinstance(signature, bytes | bytearray | memoryview):
        path, fields = None, from_bytes(bytes(signature), "what was given as the signature", publics)
    else:
        path = _find_signature(model) if signature is None else Path(signature)
        fields = from_bytes(read_limited(path, bundle.MAX_BYTES, "a signature"), str(path), publics)
    if fields is None:
        return SignatureReport(signed=False, changes=())
    if root:
        found = compare_files(root, fields, name_within(root, path) if path else None)
    else:
        from srdw_fast.release.loaded import compare_loaded  # file commands never import torch

        found = compare_loaded(model, fields)
    terms = Terms.of(fields)
    unmet = _unmet(terms, Terms(licensee, product, earliest))
    return SignatureReport(True, found.changes, found.notes, found.unchecked, **asdict(terms), unmet=unmet)


def _find_signature(model: Any) -> Path:
    """Beside the model or, if that is a link, beside what it leads to."""
    origin = model if is_stored(model) else getattr(model, "name_or_path", "")
    if not is_stored(model) and not (origin and Path(origin).exists()):
        raise InputError("this model does not say which folder it was loaded from: give `signature`, its .sig file")
    places = [Path(origin)]
    while places[-1].is_symlink():  # it exists, so the links do not loop
        places.append(places[-1].parent / places[-1].readlink())
    paths = list(map(signature_path, places))
    if found := next(filter(os.path.lexists, paths), None):
        return found
    advice = "No such file: put the signature that came with the model there, or give --signature"
    raise FileNotFoundError(errno.ENOENT, advice, str(paths[0]))


def _day(since: datetime.date | str | None) -> str | None:
    try:
        return None if since is None else datetime.datetime.fromisoformat(str(since)).date().isoformat()
    except ValueError:
        raise InputError(f"{since!r} is not a date of the form YYYY-MM-DD") from None


def _unmet(stated: Terms, wanted: Terms) -> tuple[str, ...]:
    unmet = []
    for term in ("licensee", "product"):
        found, asked = getattr(stated, term), getattr(wanted, term)
        if asked is not None and found is None:
            unmet.append(f"it states no {term}, but {asked!r} was expected")
        elif asked is not None and unicodedata.normalize("NFC", found) != unicodedata.normalize("NFC", asked):
            unmet.append(f"its {term} is {found!r}, not {asked!r}")
    if wanted.date and (stated.date or "") < wanted.date:
        found = f"dates from {stated.date}" if stated.date else "states no date"
        unmet.append(f"it {found}, but {wanted.date} or later was expected")
    return tuple(unmet)
