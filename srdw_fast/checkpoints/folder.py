"""The files in a model folder, less what other programs leave there."""

import os
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from srdw_fast.checkpoints.formats import SMALLEST_WEIGHTS, format_by_name
from srdw_fast.errors import InputError
from srdw_fast.files import head
from srdw_fast.staging import PREFIX

MAX_FILES = 100_000
MAX_DEPTH = 16
FORBIDDEN = "may not be read by this user"
_LITTER_FOLDER = re.compile(
    r"\.git|\.cache|__MACOSX|lost\+found|@eaDir|\$RECYCLE\.BIN|System Volume Information|\.snapshots?|"
    rf"\.(AppleDouble|Spotlight-V100|fseventsd|TemporaryItems|Trashes|Trash(-\d+)?)|{re.escape(PREFIX)}.*",
    re.IGNORECASE,
)
_LITTER_FILE = re.compile(
    r"\._.*|\.DS_Store|\.localized|\.VolumeIcon\.icns|Icon\r|(eh)?thumbs\.db(:.*)?|desktop\.ini|\.directory|"
    r".*Zone\.Identifier|\.nfs[0-9a-f]+|\.fuse_hidden[0-9a-f]+|\.git(attributes|ignore|keep|modules)?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Listing:
    """Names are relative to the folder."""

    files: list[str] = field(default_factory=list)  # sorted
    closed: dict[str, str] = field(default_factory=dict)  # what is there but cannot be opened, each with the reason


def is_litter(name: str) -> bool:
    """Whether a relative path is one that operating systems or git leave in folders."""
    *folders, file = name.split("/")
    return bool(_LITTER_FILE.fullmatch(file)) or any(map(_LITTER_FOLDER.fullmatch, folders))


def listing(root: Path) -> Listing:
    """Links are read through, as the hub's cache needs."""
    found, waiting, visited = Listing(), [(root, "", [root.resolve()])], 0
    while waiting:
        folder, prefix, above = waiting.pop()
        if len(above) > MAX_DEPTH + 1:
            raise InputError(f"{root} nests folders more than {MAX_DEPTH} deep")
        with os.scandir(folder) as items:
            for item in items:
                visited += 1
                if visited > MAX_FILES:
                    raise InputError(
                        f"{root} has more than {MAX_FILES:,} files and folders: give the model's own folder"
                    )
                path, name = Path(item.path), prefix + item.name
                is_folder = os.access(path, os.F_OK) and path.is_dir()
                if _LITTER_FOLDER.fullmatch(item.name) if is_folder else is_litter(name) and not _is_weights(path):
                    continue
                if not is_folder and not (os.access(path, os.F_OK) and path.is_file()):
                    found.closed[name] = "is a broken link or a special file"
                elif not os.access(path, os.R_OK | os.X_OK if is_folder else os.R_OK):
                    found.closed[name] = FORBIDDEN
                elif not is_folder:
                    found.files.append(name)
                elif any(place.is_relative_to(path.resolve()) for place in above):
                    found.closed[name] = "is a link that loops"
                else:
                    waiting.append((path, f"{name}/", [*above, path.resolve()]))
    found.files.sort()
    return found


def copy_files(root: Path, names: Iterable[str], path: Path) -> None:
    """Makes real files, also of links."""
    for name in names:
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(root / name, path / name)


def _is_weights(path: Path) -> bool:
    """Weights cannot hide behind the name of litter."""
    named = format_by_name(path.name)
    if not named or not os.access(path, os.R_OK) or not path.is_file():
        return False
    return path.stat().st_size >= SMALLEST_WEIGHTS and named.recognises(head(path))
