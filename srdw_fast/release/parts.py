"""A checkpoint's several sets of weights: each one's receipt, and its name in an error."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from srdw_fast.checkpoints import Checkpoint, pair_parts
from srdw_fast.errors import SrdwError
from srdw_fast.keys import Key
from srdw_fast.marks.seal import frames
from srdw_fast.ops.tensors.weights import Weights
from srdw_fast.protection.dequantising import holders
from srdw_fast.protection.receipt import Contents
from srdw_fast.stored.directory import Directory


def as_marked(root: Path, key: Key, known: Collection[str]) -> Checkpoint:
    """Version 0.2.0 marked shards one by one unless their index had the usual name. The receipt or seals show it."""
    checkpoint = Checkpoint(root)
    if not checkpoint.regrouped:
        return checkpoint
    apart = Checkpoint(root, apart=True)
    shards = apart.parts.keys() - checkpoint.parts.keys()
    if not shards.isdisjoint(known):
        return apart
    for weights in (apart.parts[shard] for shard in shards):
        directory = directory_in(weights, key)
        if directory and not directory.inventory and len(directory.listings) <= len(weights):
            return apart
    return checkpoint


def directory_in(weights: Weights, key: Key) -> Directory | None:
    entries = weights.read()
    return next(map(Directory.from_bytes, frames.read(entries, key, holders(entries))[0]), None)


def receipts_for(parts: Collection[str], known: dict[str, Contents]) -> dict[str, Contents | None]:
    """Each part's own receipt, where there is one. A receipt for a single set of weights goes to the largest part."""
    if len(parts) == 1 and len({contents.copy_id for contents in known.values()}) == 1:
        known = {name: known[name] for name in known.keys() & parts} or dict([next(iter(known.items()))])
    pairs = pair_parts(list(parts)[: 1 if len(known) == 1 else None], known)
    return {name: known[pairs[name]] if name in pairs else None for name in parts}


@contextmanager
def naming(parts: Collection[str], part: str) -> Iterator[None]:
    """Says in an error which of several parts it is about."""
    try:
        yield
    except SrdwError as error:
        if len(parts) == 1:
            raise
        raise type(error)(f"{part}: {error}") from None
