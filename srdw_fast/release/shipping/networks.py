"""Tells a folder's networks, which get marks, from its files of data, which keep every bit."""

import math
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
_SURE_PARAMETER = re.compile(r"(?<![^./])(weight|kernel)(?![a-z])|(?<![a-z])lora", re.IGNORECASE)
# These two are matched against whole words.
_DATA = re.compile(
    r"((input|output|test|sample|example|embed(ding)?|feat(ure)?|data(set)?|label|target|image|latent|voice|speaker|"
    r"x?vector|filter(bank)?|mask|stat(istic)?|corpus|cached?|logit|calib(ration)?|expected|golden|ref(erence)?|"
    r"batch(es)?|centroid|proto(type)?|noise|activation|pca)s?){1,3}|x|y|mels?|train(ing)?|val(idation)?|mean|std"
)
_NETWORK = re.compile(
    r"\w*(coder|net|network|former)|refiner|backbone|head|vae|gan|(classifi|embedd|upscal|denois)er|"
    r"(generat|discriminat|project|predict|detect|extract)or"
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
        """Of trained weights, with those in a GGUF's blocks that have scales to mark."""
        packings = [entry.packing for entry in self.entries if entry.packing and entry.packing.get("gguf")]
        packed = sum(math.prod(one["shape"]) for one in packings if one["gguf"].scales)
        return packed + sum(entry.count for entry in self.bearers)

    @property
    def is_named_network(self) -> bool:
        named = has_parameters(self.entries) or _called(self.files[0]) == "network"
        return named and not is_named_data(self.files[0], self.entries)

    @property
    def is_small_network(self) -> bool:
        """Whether it has parameters, but too few in large tensors to take marks."""
        own = [e for e in self.entries if e.is_float and e.count < MIN_ELEMENTS] + self.bearers
        parameter = _SURE_PARAMETER if is_named_data(self.files[0], self.entries) else _PARAMETER
        return self.count < _FEWEST_WEIGHTS and any(parameter.search(e.name) and len(e.shape) > 1 for e in own)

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
    if any(_SURE_PARAMETER.search(entry.name) for entry in large):
        return False
    if called := _called(file):
        return called == "data"
    return bool(large) and all(_last_word(entry.name) == "data" for entry in large)


def _called(file: str) -> str | None:
    path = PurePosixPath(file)
    return _last_word(f"{path.parent.name} {path.stem}")


def _last_word(name: str) -> str | None:
    """The last word that tells says what a thing is: `image_encoder` is a network, and `encoder_output` is data."""
    for word in reversed(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)):
        if _DATA.fullmatch(word.lower()):
            return "data"
        if _NETWORK.fullmatch(word.lower()) or NETWORK_FILE.search(word):
            return "network"
    return None
