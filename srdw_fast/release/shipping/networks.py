"""Tells a folder's networks, which get marks, from its files of data, which keep every bit."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

from srdw_fast.checkpoints import Checkpoint
from srdw_fast.checkpoints.checkpoint import NETWORK_FILE
from srdw_fast.marks.bearers.choosing import MIN_ELEMENTS, find_bearers
from srdw_fast.ops.tensors.entry import Entry

_FEWEST_WEIGHTS = 2 * MIN_ELEMENTS  # fewer may not hold even the list of their tensors
_PARAMETER = re.compile(
    r"weight|bias|kernel|lora|layer(?!.*(out|state|act))|proj|conv|attn|(?<![a-z])(w[qkvo]?|fc|mlp)(?![a-z])",
    re.IGNORECASE,
)
_DATA = re.compile(
    r"input|output|test|sample|example|embed|feat|data|label|target|image|latent|voice|speaker|vector|filter|mask|stat(s|ist)|"
    r"corpus|cache|logit|calib|expected|golden|ref|batch|centroid|proto|noise|(?<![a-z])(x|y|mel|train|val|mean|std)(?![a-z])",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Bundle:
    """The files of one or more parts, which are shipped together or not at all."""

    files: tuple[str, ...]
    parts: tuple[list[Entry], ...]

    @property
    def entries(self) -> list[Entry]:
        return [entry for part in self.parts for entry in part]

    @cached_property
    def bearers(self) -> list[Entry]:
        return [part[number] for part in self.parts for number in find_bearers(part)]

    @property
    def count(self) -> int:
        """Of trained weights."""
        return sum(entry.count for entry in self.bearers)

    @property
    def is_named_network(self) -> bool:
        return has_parameters(self.entries) or (
            bool(NETWORK_FILE.search(self.files[0])) and not is_named_data(self.files[0], ())
        )

    @property
    def is_network(self) -> bool:
        """Trained weights and random data look alike, so names decide. Where they say nothing, data has few tensors."""
        if self.count < _FEWEST_WEIGHTS:
            return False
        several = sum(entry.is_float for entry in self.entries) > 2
        return self.is_named_network or (several and not is_named_data(self.files[0], self.entries))


def bundles(source: Checkpoint) -> list[Bundle]:
    """Largest first."""
    found: dict[tuple[str, ...], list[list[Entry]]] = {}
    for name, part in source.parts.items():
        found.setdefault(tuple(source.files_of[name]), []).append(part.read())
    return [Bundle(files, tuple(parts)) for files, parts in found.items()]


def has_parameters(entries: Iterable[Entry]) -> bool:
    return any(_PARAMETER.search(entry.name) for entry in entries if entry.count >= MIN_ELEMENTS)


def is_named_data(file: str, entries: Iterable[Entry]) -> bool:
    """Whether the name of the file or its folder, or that of each large tensor, says that it is data."""
    large = [entry for entry in entries if entry.count >= MIN_ELEMENTS]
    if has_parameters(large):
        return False
    path = PurePosixPath(file)
    named = _DATA.search(path.stem) or (_DATA.search(path.parent.name) and not NETWORK_FILE.search(path.stem))
    return bool(named or (large and all(_DATA.search(entry.name) for entry in large)))
