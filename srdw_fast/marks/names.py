"""Tensor names without what wrappers add, in an order that no container changes."""

import re
from collections.abc import Sequence
from dataclasses import replace

from srdw_fast.ops.tensors.entry import Entry

_NUMBER = re.compile(r"[0-9]+")


def natural(name: str) -> tuple[str, str]:
    """What to sort by, so that layer 2 comes before layer 10."""
    return _NUMBER.sub(lambda number: number[0].zfill(20), name), name


def plain_names(names: Sequence[str]) -> dict[str, str]:
    """Each name without torch.compile's `_orig_mod.`, and without any leading `module.` that all names share."""
    plain = [name.replace("_orig_mod.", "") for name in names]
    while plain and all(name.startswith("module.") for name in plain):
        plain = [name.removeprefix("module.") for name in plain]
    return dict(zip(names, plain if len(set(plain)) == len(plain) else names, strict=True))


def in_order(entries: Sequence[Entry]) -> tuple[list[Entry], dict[str, str]]:
    """The entries under their plain names, in natural order, and the given name for each plain one."""
    plain = plain_names([name for entry in entries for name in entry.names])
    renamed = []
    for entry in entries:
        names = [plain[name] for name in entry.names]
        if len(names) > 1:
            names.sort(key=natural)
        renamed.append(entry if names == entry.names else replace(entry, names=names))
    return sorted(renamed, key=lambda entry: natural(entry.name)), {new: old for old, new in plain.items()}
