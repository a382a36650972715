"""Reads a file that gets no marks, for secrets and for the model's weights."""

import base64
import io
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import numpy as np

from srdw_fast.checkpoints import contents
from srdw_fast.checkpoints.formats import WeightFile, format_of
from srdw_fast.errors import InputError
from srdw_fast.marks.bearers.choosing import MIN_ELEMENTS, is_large
from srdw_fast.marks.bearers.tables import find_tables
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.release.shipping import private
from srdw_fast.release.shipping.networks import has_parameters, is_named_data
from srdw_fast.release.shipping.twins import Twins, is_mask

TWIN = "it holds the weights, in a form that cannot be marked"
TOO_LARGE = "it is too large for small data, and could hold weights"
QUANTISED = "it holds quantised weights, which cannot be marked"
_UNKNOWN = "it is not of a kind that a model is known to need"
_REFUSED = {
    "archive": "it is an archive",
    "weights": "it holds weights in a format that cannot be marked",
    "binary": _UNKNOWN,
}
# Configurations, tokenizers and vocabularies.
EXPECTED = re.compile(
    r"(.*[-_.])?(config\w*|tokenizer|tekken|vocab\w*|merges|tokens(_map)?|modules|model_index|normalizer|chat_template|"
    r"spiece|sentencepiece|dict|lexicon|labels?|readme|licen[cs]e|notice)([-_.].*)?|.*\.(tiktoken|spm)"
)
_TEXT = re.compile(
    r".*\.(jsonl?|json5|ya?ml|toml|ini|cfg|conf|gin|xml|pbtxt|prototxt|proto|txt|text|md|mdx|rst|html|css|svg|tex|bib|cff|"
    r"csv|tsv|names|labels|py|pyi|ipynb|sh|js|ts|c|cc|cpp|cu|cuh|h|hpp|rs|go|java|lua|r|jinja2?|j2|tmpl|template|"
    r"model|vocab|bpe|codes|dic|arpa|mvn|pub)|(copying|authors|citation|changelog|version|(model|make|docker)file|"
    r"use_policy|params|template)(-\w+)?"
)
_OPTIMISER = re.compile(r"(?<![^.])state\.")
_PICTURE_SLACK = 1 << 16  # bytes of headers and colour profiles
_TOKENIZER_ROOM = 1 << 20  # for its scores and its table of characters


class Unfit(Exception):
    """Says why a file is held back."""


def screen(path: Path, name: str, twins: Twins, inputs: private.Inputs, opened: WeightFile | None) -> float:
    """How many weights the file could hold in a form that the search for them would miss. Raises `Unfit`."""
    kind, size, plain_name = contents.kind_of(path), path.stat().st_size, PurePosixPath(name).name.lower()
    if kind in _REFUSED:
        raise Unfit(_REFUSED[kind])
    if size > contents.MAX_BYTES:
        if opened:
            return _screen_tensors(name, _tensors(opened), size, twins)
        raise Unfit(TOO_LARGE)
    data = path.read_bytes()
    if inputs.has_data(data):
        raise Unfit("it is a copy of an input of this command")
    if data.startswith(contents.LFS_POINTER):
        raise Unfit("it is only a Git LFS pointer")
    if kind == "text" and not (_TEXT.fullmatch(plain_name) or EXPECTED.fullmatch(plain_name)):
        raise Unfit(_UNKNOWN)
    if private.has_credential(plain_name, contents.plain(data)):
        raise Unfit(private.CREDENTIAL)
    if kind == "text":
        room = _TOKENIZER_ROOM if plain_name in ("tokenizer.json", "tekken.json") or ".tiktoken" in plain_name else 0
        return max(_screen_text(contents.plain(data), twins) - room, 0)
    if twins.in_bytes(data):
        raise Unfit(TWIN)
    if kind == "tokenizer":
        return max(2 * (size - _pieces_length(data)) - _TOKENIZER_ROOM, 0)
    if kind == "picture":
        return 2 * max(size - _screen_picture(data, twins) - _PICTURE_SLACK, 0)
    if kind == "wave":
        return size / 8
    if kind == "media" or (kind == "tensors" and not contents.may_hold_tensors(path)):
        return size
    try:
        if kind == "tensors":
            entries = _tensors(opened or format_of(path).open(path))
        else:
            entries = list(_arrays(data, kind == "arrays"))
    except (InputError, ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error, RuntimeError, MemoryError):
        if kind != "tensors":
            raise Unfit("it cannot be read as arrays of numbers") from None
        return 2 * size
    return _screen_tensors(name, entries, size, twins)


def _screen_tensors(name: str, entries: list[Entry], size: int, twins: Twins) -> float:
    """As `screen`, for a file of `size` bytes. Masks, computed tables and floats named as data count for nothing."""
    if twins.in_tensors(entries):
        raise Unfit(TWIN)
    named, room = is_named_data(name, entries), max(size - sum(entry.nbytes for entry in entries) - 4096, 0)
    large = list(filter(is_large, entries))
    tables = {large[at] for at in find_tables(large)}
    for entry in entries:
        if entry.dtype == "int64" or entry.count < MIN_ELEMENTS:
            room += entry.count
        elif not (named and entry.is_float) and entry not in tables and not is_mask(entry):
            if not entry.is_float and has_parameters([entry]):
                raise Unfit(QUANTISED)
            room += entry.count if entry.is_float else entry.nbytes * (1 if named else 2)  # integers may be packed
    return room


def _screen_text(text: bytes, twins: Twins) -> int:
    if not contents.is_text(text) or twins.in_bytes(text):
        raise Unfit(_UNKNOWN)
    room = contents.weights_in_text(text)
    if room > 128:
        runs = b" ".join(contents.number_runs(text))
        for numbers in (contents.FRACTION.findall(text), re.findall(rb"-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?", runs)):
            if twins.in_numbers(np.array([float(number) for number in numbers])):
                raise Unfit(TWIN)
        if any(map(twins.in_bytes, _decoded(b"".join(contents.encoded_runs(text))))):
            raise Unfit(TWIN)
    return room


def _decoded(text: bytes) -> Iterator[bytes]:
    """Its bytes as base64 and as hex, from each place at which they could start."""
    letters = re.sub(rb"\\n|[^\w+/-]", b"", text).translate(bytes.maketrans(b"-_", b"+/"))
    for start in range(4):
        yield base64.b64decode(letters[start : start + max(len(letters) - start, 0) // 4 * 4])
    digits = re.sub(rb"[^0-9a-fA-F]", b"", text)
    for start in range(2):
        yield bytes.fromhex(digits[start : start + max(len(digits) - start, 0) // 2 * 2].decode())


def _pieces_length(data: bytes) -> int:
    """How many bytes a SentencePiece model's pieces take: each is a short record that starts with its text."""
    at = 0
    while at + 2 < len(data) and data[at] == 10 and (data[at + 2] == 10 or data[at + 1] > 127):
        at += 2 + data[at + 1] if data[at + 1] < 128 else 3 + data[at + 1] - 128 + 128 * data[at + 2]
    return at


def _screen_picture(data: bytes, twins: Twins) -> int:
    """How many bytes its pixels account for."""
    from PIL import Image

    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(data)) as picture:
            pixels, frames = picture.tobytes(), getattr(picture, "n_frames", 1)
    except Exception:  # each decoder raises its own
        return 0
    if twins.in_bytes(pixels):
        raise Unfit(TWIN)
    return len(pixels) * frames


def _tensors(file: WeightFile) -> list[Entry]:
    if any(_OPTIMISER.search(name) for name in file.rest()):
        raise Unfit("it is an optimiser's state")
    return list(dict.fromkeys(entry for group in (*file.groups.values(), file.rest()) for entry in group.values()))


def _arrays(data: bytes, zipped: bool) -> Iterator[Entry]:
    members = {"": data}
    if zipped:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(member.file_size for member in archive.infolist()) > contents.MAX_BYTES:
                raise Unfit(TOO_LARGE)
            members = {name: archive.read(name) for name in archive.namelist()}
    for name, stored in members.items():
        array = np.lib.format.read_array(io.BytesIO(stored), allow_pickle=False)
        if array.dtype.kind not in "biuf" or array.itemsize > 8:
            array = np.frombuffer(array.tobytes(), np.uint8)
        flat = np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1).view(np.uint8)
        yield Entry.of_array(name.removesuffix(".npy"), array.dtype.name, array.shape, array.itemsize, flat)
