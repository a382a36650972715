"""Writes signatures: for the copies that are marked here, and for any file or folder as it is."""

import os
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import Any

from srdw_fast import progress
from srdw_fast.checkpoints import Checkpoint, folder, hub, is_stored
from srdw_fast.checkpoints.formats import format_of
from srdw_fast.errors import InputError, SrdwError
from srdw_fast.files import PathLike, check_new, head, read_limited, write_new
from srdw_fast.keys import Key, checked, public_keys
from srdw_fast.protection.messages import MAX_MESSAGE_BYTES
from srdw_fast.release import manifest
from srdw_fast.release.surroundings import file_digests
from srdw_fast.results import plain
from srdw_fast.stored import bundle
from srdw_fast.stored.manifest import Terms, from_bytes, to_bytes

# The four paths that the specification leaves out, and the litter that a download or a Mac most often adds.
_IGNORED = (".git", ".gitattributes", ".github", ".gitignore", ".cache", ".DS_Store")


@dataclass(frozen=True)
class Signed:
    """What `sign` wrote, and what it states."""

    signature: Path  # the file that was written
    licensee: str | None  # whose copy it says this is, if anybody's
    product: str  # the product that it names
    date: str  # the day of signing, as YYYY-MM-DD in UTC
    notes: tuple[str, ...]  # remarks on the files that were signed

    def to_dict(self) -> dict[str, Any]:
        return plain(self)


@dataclass(frozen=True)
class Draft:
    """All of a signature that takes time to find."""

    fields: dict[str, Any]
    digests: dict[str, bytes]  # of every file
    litter: Collection[str] = ()
    has_links: bool = False

    @classmethod
    def of_copy(cls, copy: Checkpoint, files: Mapping[str, bytes], saved: Callable[[], Path]) -> "Draft":
        """`files` has the digests of its other files. `saved` waits for it to be written, and says where."""
        needed = {name: digest for name, digest in files.items() if name not in copy.optimiser_files}
        with ThreadPoolExecutor(1) as hasher:  # whole files are hashed while their blocks are
            containers = hasher.submit(lambda: file_digests(saved(), copy.weight_files)).result
            return cls(manifest.describe(copy, needed, containers, settings=True), {**files, **containers()})

    def signed(self, key: Key, name: str, terms: Terms) -> bytes:
        """`name` is that of the file or folder."""
        ignored = {*_IGNORED, *self.litter}
        digests = {
            file: digest
            for file, digest in self.digests.items()
            if file not in ignored and ignored.isdisjoint(map(str, PurePosixPath(file).parents))
        }
        if not digests:
            raise InputError(f"{name} holds no file to sign")
        return to_bytes(key, self.fields, terms, bundle.Subject(name, digests, list(ignored), self.has_links))

    def signed_for(self, key: Key, output: Path, licensee: str, product: str) -> bytes:
        """Dated today, unless a run that was killed before it wrote `output` has left this very signature."""
        terms, path = Terms(licensee, product, today()), manifest.signature_path(output)
        if not (output.is_file() or any(output.glob("*"))) and (date := terms_in(path, key).date):
            earlier = self.signed(key, output.name, replace(terms, date=date))
            if earlier == path.read_bytes():
                return earlier
        return self.signed(key, output.name, terms)


def sign(
    model: PathLike,
    key: Key,
    licensee: str | None = None,
    product: str | None = None,
    *,
    signature: PathLike | None = None,
    overwrite: bool = False,
) -> Signed:
    """Signs any file or folder as it is, and changes nothing in it. The signature goes to MODEL.sig by default.

    It states the licensee, if there is one, the product, by default the model's name, and today's date.
    """
    if not is_stored(model):
        raise InputError(f"only a file or folder can be signed, not a {type(model).__name__}: save the model first")
    root, product, date = Path(model), product_of(model, product), today()
    terms = Terms(licensee if licensee is None else _text("licensee", licensee), product, date)
    if not (root.is_file() or root.is_dir()):
        raise InputError(f"{root} {'is neither a regular file nor a folder' if root.exists() else 'does not exist'}")
    path = manifest.signature_path(root) if signature is None else Path(signature)
    check_new(path, overwrite)
    own = manifest.name_within(root, path)
    if path.exists() and (path.samefile(root) or (own and not head(path).startswith(bundle.SIGNATURE_STARTS))):
        raise InputError(f"cannot write {path}: it is the model, or one of its files")
    draft = _as_it_is(root, own)
    write_new(path, draft.signed(checked(key), _name_of(root), terms), overwrite)
    notes = ("it has symbolic links, so model_signing needs --allow_symlinks",) * draft.has_links
    return Signed(path, licensee, product, date, notes)


def product_of(model: Any, product: str | None) -> str:
    """The product that was given, or else the model's hub id, its file's or folder's name, or its class's."""
    if product is not None:
        return _text("product", product)
    if not is_stored(model):
        return type(model).__name__ if hasattr(model, "state_dict") else "model"
    return str(model) if hub.is_hub_id(str(model)) and not os.path.lexists(model) else _name_of(Path(model))


def terms_in(signature: Path, key: Key) -> Terms:
    """Those of a signature by this key. Any other file, or none, states nothing."""
    with suppress(SrdwError, OSError):
        if signature.is_file():
            data = read_limited(signature, bundle.MAX_BYTES, "a signature")
            return Terms.of(from_bytes(data, str(signature), public_keys(key.public_pem())) or {})
    return Terms()


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def today() -> str:
    return now()[:10]


def _as_it_is(root: Path, signature: str | None) -> Draft:
    listing = folder.listing(root) if root.is_dir() else folder.Listing([""])
    for name, what in listing.closed.items():
        raise InputError(f"cannot sign {root}: {name} {what}")
    files = [name for name in listing.files if name != signature]
    if odd := next((name for name in files if name != _unicode(name)), None):
        raise InputError(f"cannot sign {root}: the name {odd!r} is not UTF-8")
    digests = {name: file_digests(root, [name])[name] for name in progress.each(files, "sign", "file")}
    if checkpoint := _understood(root):
        others = {name: digests[name] for name in checkpoint.other_files if name != signature}
        fields = manifest.describe(checkpoint, others, lambda: {n: digests[n] for n in checkpoint.weight_files}, True)
    else:
        fields = manifest.describe_bytes(root, files)
    places = {root / step for name in files for step in (Path(name), *Path(name).parents)}
    unlisted = (path for place in places if place.is_dir() for path in place.iterdir() if path not in places)
    litter = [name for path in unlisted if _is_litter(name := path.relative_to(root).as_posix(), path.is_dir())]
    return Draft(fields, digests, [*litter, *filter(None, [signature])], any(map(Path.is_symlink, places)))


def _is_litter(name: str, is_folder: bool) -> bool:
    return folder.is_litter(f"{name}/" if is_folder else name)


def _understood(root: Path) -> Checkpoint | None:
    """The checkpoint, if its tensors and settings are all that there is to its weight files. A graph is neither."""
    with suppress(SrdwError):
        checkpoint = Checkpoint(root)
        files = checkpoint.opened.values()
        usual = all(format_of(file.path).name in ("safetensors", "PyTorch") and not file.is_program for file in files)
        if usual and not (checkpoint.faults or checkpoint.raw_bytes):
            return checkpoint
    return None


def _name_of(path: Path) -> str:
    return _unicode((path.resolve() if path.name in ("", "..") else path).name) or "model"


def _unicode(name: str) -> str:
    return name.encode(errors="replace").decode()


def _text(what: str, text: str) -> str:
    if not isinstance(text, str) or not text.strip() or text != _unicode(text):
        raise InputError(f"the {what} must be valid text, and not empty")
    if len(text.encode()) > MAX_MESSAGE_BYTES:
        raise InputError(f"the {what} has {len(text.encode()):,} bytes in UTF-8; the limit is {MAX_MESSAGE_BYTES:,}")
    return text
