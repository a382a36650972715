"""Reads a file that gets no marks, for secrets and for the model's weights."""

import base64
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import numpy as np

from srdw_fast.checkpoints import contents
from srdw_fast.checkpoints.formats import WeightFile, format_by_name, format_of
from srdw_fast.errors import InputError
from srdw_fast.marks.bearers.choosing import MIN_ELEMENTS, is_large
from srdw_fast.marks.bearers.tables import find_tables
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.release.shipping import private
from srdw_fast.release.shipping.networks import Bundle, has_parameters, is_named_data
from srdw_fast.release.shipping.twins import Twins, is_mask

TWIN = "it holds the weights, in a form that cannot be marked"
TOO_LARGE = "it is too large for small data, and could hold weights"
QUANTISED = "it holds quantised weights, which cannot be marked"
FOREIGN = "it holds weights in a format that cannot be marked"
OPTIMISER = "it is an optimiser's state"
SMALL_NETWORK = "it is a network too small for marks, so it cannot be traced"
_DATA = "it is data, and no network"
_UNKNOWN = "it is not of a kind that a model is known to need"
_REFUSED = {
    "archive": "it is an archive",
    "weights": FOREIGN,
    "binary": _UNKNOWN,
}
# Configurations, tokenizers and vocabularies.
EXPECTED = re.compile(
    r"(.*[-_.])?(config\w*|tokenizer|tekken|vocab\w*|merges|tokens(_map)?|modules|model_index|normalizer|chat_template|"
    r"spiece|sentencepiece|dict|lexicon|labels?|readme|licen[cs]e|notice)([-_.].*)?|.*\.(tiktoken|spm)"
)
# What libraries read when they load a model.
NEEDED = re.compile(
    r"((adapter|generation|tokenizer|(pre)?processor|scheduler|sentence_bert|quantiz\w+)_)?config\.json|"
    r"(model_index|modules|params|special_tokens_map|added_tokens|tekken|tokenizer|vocab)\.json|(vocab|merges)\.txt|"
    r"(tokenizer|spiece|sentencepiece(\.bpe)?)\.model|chat_template\.\w+|"
    r"(modeling|configuration|tokenization|(image_)?processing)_\w+\.py"
)
_VOCABULARY = re.compile(r".*(vocab|token|merges|piece|dict|lexicon|label).*")
_LEFTOVER = re.compile(r".*(\.(log|out|err|bak|old|orig|tmp|pem|key|sql|eml|tfvars|tfstate)(\.\d+)?|~|history|rc)")
_SMALL_TEXT = 1 << 20  # bytes, up to which a text of any other name ships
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


def screen(path: Path, name: str, twins: Twins, inputs: private.Inputs, opened: WeightFile | None) -> tuple[float, str]:
    """How many weights it could hold in a form that the search would miss, and a note or "". Raises `Unfit`."""
    kind, size, plain_name = contents.kind_of(path), path.stat().st_size, PurePosixPath(name).name.lower()
    needed = bool(NEEDED.fullmatch(plain_name))
    if size > contents.MAX_BYTES and kind not in _REFUSED:
        if opened:
            return _screen_tensors(name, _tensors(opened), size, twins)
        raise Unfit(TOO_LARGE)
    if kind in _REFUSED:
        raise Unfit(
            TWIN if needed and size <= contents.MAX_BYTES and twins.in_bytes(path.read_bytes()) else _REFUSED[kind]
        )
    data = path.read_bytes()
    if inputs.has_data(data):
        raise Unfit("it is a copy of an input of this command")
    if data.startswith(contents.LFS_POINTER):
        raise Unfit("it is only a Git LFS pointer")
    if private.has_credential(plain_name, text := contents.plain(data), needed):
        raise Unfit(private.CREDENTIAL)
    if kind == "text":
        other = size <= _SMALL_TEXT and not (_LEFTOVER.fullmatch(plain_name) or format_by_name(name))
        if not (other or _TEXT.fullmatch(plain_name) or EXPECTED.fullmatch(plain_name)):
            raise Unfit(_UNKNOWN)
        if private.OUR_OUTPUT.search(text) and not needed:
            raise Unfit("it is an earlier output of srdw-fast")
        vocabulary = EXPECTED.fullmatch(plain_name) and _VOCABULARY.fullmatch(plain_name)
        if not (needed or vocabulary) and inputs.has_licensees(text):
            raise Unfit("it names several licensees")
        room = _TOKENIZER_ROOM if plain_name in ("tokenizer.json", "tekken.json") or ".tiktoken" in plain_name else 0
        return max(_screen_text(text, twins) - room, 0), ""
    if twins.in_bytes(data):
        raise Unfit(TWIN)
    if kind in ("array", "arrays"):
        return _screen_tensors(name, _arrays(data, kind == "arrays"), size, twins)
    if kind != "tensors":
        return _screen_media(kind, data, twins), ""
    try:
        entries = _tensors(opened or format_of(path).open(path))
    except InputError:
        return size * (1 + contents.may_hold_tensors(path)), "it is a pickle that holds no tensors of torch's"
    return _screen_tensors(name, entries, size, twins)


def _screen_media(kind: contents.Kind, data: bytes, twins: Twins) -> float:
    size = len(data)
    if kind == "tokenizer":
        return max(2 * (size - _pieces_length(data)) - _TOKENIZER_ROOM, 0)
    if kind == "picture":
        return 2 * max(size - _screen_picture(data, twins) - _PICTURE_SLACK, 0)
    return size / 8 if kind == "wave" else size


def _screen_tensors(name: str, entries: list[Entry], size: int, twins: Twins) -> tuple[float, str]:
    """As `screen`, for a file of `size` bytes. Masks, computed tables and floats named as data count for nothing."""
    if twins.in_tensors(entries):
        raise Unfit(TWIN)
    named, room = is_named_data(name, entries), max(size - sum(entry.nbytes for entry in entries) - 4096, 0)
    large = list(filter(is_large, entries))
    tables = {large[at] for at in find_tables(large)}
    bundle = Bundle((name,), (entries,))
    if bundle.is_network:
        raise Unfit(FOREIGN)
    small = bundle.is_small_network
    for entry in entries:
        if small and entry.is_float and entry.count > 128:  # the search has seen into it
            continue
        if entry.dtype == "int64" or entry.count < MIN_ELEMENTS:
            room += entry.count
        elif not (named and entry.is_float) and entry not in tables and not is_mask(entry):
            if not entry.is_float and has_parameters([entry]):
                raise Unfit(QUANTISED)
            room += entry.count if entry.is_float else entry.nbytes * (1 if named else 2)  # integers may be packed
    return room, SMALL_NETWORK if small else _DATA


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
        raise Unfit(OPTIMISER)
    if file.is_program:
        raise Unfit(FOREIGN)
    if private.has_credential("", file.text(), needed=True):
        raise Unfit(private.CREDENTIAL)
    return list(dict.fromkeys(entry for group in (*file.groups.values(), file.rest()) for entry in group.values()))


def _arrays(data: bytes, zipped: bool) -> list[Entry]:
    try:
        if not zipped:
            return [_array("", data)]
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(member.file_size for member in archive.infolist()) <= contents.MAX_BYTES:
                return [_array(name, archive.read(name)) for name in archive.namelist()]
    except Exception:  # numpy parses a header as Python, which can raise anything
        raise Unfit("it cannot be read as arrays of numbers") from None
    raise Unfit(TOO_LARGE)


def _array(name: str, stored: bytes) -> Entry:
    array = np.lib.format.read_array(io.BytesIO(stored), allow_pickle=False)
    if array.dtype.kind not in "biuf" or array.itemsize > 8:
        array = np.frombuffer(array.tobytes(), np.uint8)
    flat = np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1).view(np.uint8)
    return Entry.of_array(name.removesuffix(".npy"), array.dtype.name, array.shape, array.itemsize, flat)
