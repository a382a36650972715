"""The hashes of a safetensors file's own tensors that its header states, as Stable Diffusion's tools write them."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

KNOWN_NAMES = ("sshs_model_hash", "sshs_legacy_hash", "modelspec.hash_sha256")
# A short hash in capitals could come out as digits alone, and so lose its case.
HASH = re.compile(r"(0[xX]|[A-Za-z0-9_-]{1,16}[:=])?([0-9a-f]{8,128}|[0-9A-F]{32,128})")
_ALGORITHMS = {
    32: ("md5",),
    40: ("sha1",),
    56: ("sha224",),
    64: ("sha256", "sha3_256", "blake2s"),
    96: ("sha384",),
    128: ("sha512", "sha3_512", "blake2b"),
}
_LEGACY_START, _LEGACY_BYTES = 0x100000, 0x10000  # sshs_legacy_hash covers only this piece of a file


@dataclass(frozen=True)
class Recipe:
    algorithm: str
    pieces: tuple[tuple[int, int], ...]  # of the tensors' bytes

    def digest(self, data: np.ndarray) -> str:
        digest = hashlib.new(self.algorithm, usedforsecurity=False)
        for start, stop in self.pieces:
            digest.update(data[start:stop].data)
        return digest.hexdigest()


def true_hashes(header: Mapping[str, Any], header_bytes: int, data: np.ndarray) -> dict[str, Recipe]:
    """How each value of the metadata that is a hash of the tensors, or the start of one, was made."""
    digest: Callable[[Recipe], str] = cache(lambda recipe: recipe.digest(data))
    found = {}
    for name, value in (header.get("__metadata__") or {}).items():
        if stated := HASH.fullmatch(value):
            for recipe in _recipes(name, len(stated[2]), header, header_bytes, len(data)):
                if digest(recipe).startswith(stated[2].lower()):
                    found[name] = recipe
                    break
    return found


def restated(value: str, digest: str) -> str:
    """The digest, spelled as the value is."""
    prefix, digits = HASH.findall(value)[0]
    return prefix + (digest.upper() if digits.isupper() else digest)[: len(digits)]


def _recipes(name: str, digits: int, header: Mapping[str, Any], header_bytes: int, size: int) -> Iterator[Recipe]:
    if name == "sshs_legacy_hash":  # its writer hashes a draft of the file, whose metadata has only the "ss_" names
        draft = {key: value for key, value in header["__metadata__"].items() if key.startswith("ss_")}
        tensors = {key: value for key, value in header.items() if key != "__metadata__"}
        drafts = [tensors | {"__metadata__": draft}, tensors]
        lengths = (len(json.dumps(one, separators=(",", ":"), ensure_ascii=False).encode()) for one in drafts)
        for length in (*(8 + length + -length % 8 for length in lengths), header_bytes):
            if length <= _LEGACY_START:
                yield Recipe("sha256", ((_LEGACY_START - length, _LEGACY_START - length + _LEGACY_BYTES),))
    for algorithm in _ALGORITHMS.get(digits, ()) + ("sha256",) * (digits < 64):
        yield Recipe(algorithm, ((0, size),))
    if name in KNOWN_NAMES:  # some writers hash tensor by tensor
        yield Recipe(
            "sha256", tuple(tuple(header[key]["data_offsets"]) for key in sorted(header.keys() - {"__metadata__"}))
        )
