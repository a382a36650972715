"""Where a model lies: at a path, or on the hub."""

from pathlib import Path

from srdw_fast.checkpoints import folder, hub
from srdw_fast.errors import InputError
from srdw_fast.files import PathLike


def locate(source: PathLike) -> Path:
    """The path itself, or the folder of a hub id, fetched if need be."""
    path = Path(source)
    if path.is_file() or path.is_dir():
        return path
    if path.exists():
        raise InputError(f"{path} is neither a regular file nor a folder")
    if hub.is_hub_id(str(source)):
        return hub.fetch(str(source))
    raise InputError(f"{path} does not exist")


def files_of(root: Path) -> list[str]:
    """Paths relative to `root`; for a single file, just the empty path."""
    return folder.list_files(root) if root.is_dir() else [""]
