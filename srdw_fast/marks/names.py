"""Tensor names without what wrappers add, in an order that no container changes."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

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
    order, renamed, given = _ordered(tuple([tuple(entry.names) for entry in entries]))
    ordered = [replace(entries[at], names=list(renamed[at])) if at in renamed else entries[at] for at in order]
    return ordered, dict(given)


@lru_cache(maxsize=4)
def _ordered(ties: tuple[tuple[str, ...], ...]) -> tuple[list[int], dict[int, tuple[str, ...]], dict[str, str]]:
    """For each tensor's names: the tensors' natural order, the names that change, and each plain name's given one."""
    plain = plain_names([name for names in ties for name in names])
    new = [
        (plain[own[0]],) if len(own) == 1 else tuple(sorted(map(plain.__getitem__, own), key=natural)) for own in ties
    ]
    order = sorted(range(len(ties)), key=lambda at: natural(new[at][0]))
    return order, {at: own for at, own in enumerate(new) if own != ties[at]}, {now: was for was, now in plain.items()}
