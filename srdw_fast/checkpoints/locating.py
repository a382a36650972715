"""Where a model lies: at a path, or on the hub."""

import os
from pathlib import Path

from srdw_fast.checkpoints import folder, hub
from srdw_fast.errors import InputError
from srdw_fast.files import PathLike


def locate(source: PathLike, suspect: bool = False) -> Path:
    """The path itself, or the folder of a hub id, fetched if need be. Of a suspect, each form of the weights is."""
    path = Path(source)
    if path.is_file() or path.is_dir():
        return path
    if path.exists():
        raise InputError(f"{path} is neither a regular file nor a folder")
    if os.path.lexists(path) or not hub.is_hub_id(str(source)):
        raise InputError(f"{path} does not exist")
    if "@" not in str(source) and path.parent.exists():
        raise InputError(f"{path} does not exist, though {path.parent} does: for the hub's model, write {path}@main")
    return hub.fetch(str(source), suspect)


def origin_notes(source: object, root: Path) -> tuple[str, ...]:
    """For a hub id, says which commit `locate` gave as `root`."""
    fetched = isinstance(source, str | os.PathLike) and Path(source) != root
    return (f"{source} is not a path here: {hub.origin(str(source), root)}",) if fetched else ()


def files_of(root: Path) -> list[str]:
    """Paths relative to `root`; for a single file, just the empty path."""
    return folder.listing(root).files if root.is_dir() else [""]
