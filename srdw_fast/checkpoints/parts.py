"""The names of a checkpoint's parts, and which parts of two checkpoints answer to each other."""

from collections.abc import Iterable, Sized
from pathlib import PurePosixPath


def label(parts: Sized, part: str, tensor: str) -> str:
    return tensor if len(parts) == 1 else f"{part}:{tensor}"


def pair_parts(found: Iterable[str], known: Iterable[str]) -> dict[str, str]:
    """Each found part's known name: its own, or the only other one in its folder, since containers may change."""
    found, known = list(found), list(known)
    if len(found) == len(known) == 1:
        return {found[0]: known[0]}
    pairs = {name: name for name in found if name in known}
    new, gone = [name for name in found if name not in pairs], [name for name in known if name not in pairs]
    for name in new:
        rivals, options = ([other for other in names if beside(other, name)] for names in (new, gone))
        if len(rivals) == len(options) == 1:
            pairs[name] = options[0]
    return pairs


def beside(one: str, other: str) -> bool:
    return PurePosixPath(one).parent == PurePosixPath(other).parent
