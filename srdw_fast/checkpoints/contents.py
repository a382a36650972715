"""What a file that is not opened as weights holds, by its name and its bytes together."""

import codecs
import re
import zipfile
from pathlib import Path, PurePosixPath
from typing import Literal

import numpy as np

from srdw_fast.checkpoints.formats import FOREIGN, SMALLEST_WEIGHTS
from srdw_fast.files import head

Kind = Literal[
    "text", "tokenizer", "picture", "wave", "media", "array", "arrays", "tensors", "archive", "weights", "binary"
]

LFS_POINTER = b"version https://git-lfs"
MAX_BYTES = 1 << 28  # of a file that is read whole
_START_BYTES = 1 << 16
# The suffixes and the first bytes of each kind of binary file. It is of that kind only if both fit.
_BINARY: list[tuple[Kind, str, bytes]] = [
    ("tokenizer", r".*\.(model|spm|spiece|sp|bpe)(\.v\d+\w*)?|.*(piece|spm|token).*", rb"\n.\n[^\0].{1,40}?\x15"),
    ("picture", r".*\.(a?png|jpe?g|gif|webp)", rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF....WEBP"),
    ("picture", r".*\.(bmp|ico|tiff?)", rb"BM|\0\0\1\0|II\*|MM\0\*"),
    ("wave", r".*\.wav", rb"RIFF....WAVE"),
    ("media", r".*\.(flac|mp3|og[ga]|opus)", rb"fLaC|ID3|\xff[\xe2-\xfb]|OggS"),
    ("media", r".*\.(mp4|m4a|mov|avif|webm|pdf)", rb"....ftyp|\x1aE\xdf\xa3|%PDF"),
    ("array", r".*\.npy", rb"\x93NUMPY"),
    ("arrays", r".*\.npz", rb"PK\x03\x04"),
    ("tensors", r".*\.safetensors", rb".{4}\0{4}\{"),
    ("tensors", r".*\.(bin|pt|pth|ckpt|pkl|pickle|joblib)", rb"\x80[\2-\5]|PK\x03\x04.{26}[^/]*/data\.pkl"),
    ("archive", r".*", rb"PK\x03\x04|\x1f\x8b|BZh\d1|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!|.{257}ustar"),
]  # fmt: skip
_ENCODED = re.compile(rb"[!-~]{60,}")  # base64, hex and the like, in lines or all in one
_WORDS = re.compile(rb'"[,:]|://')  # what makes such a run compact JSON or an address instead
_NUMBERS = re.compile(rb"(?:(?<![\w.])-?\d[\d.]{0,40}+(?:[eE][-+]?\d{1,3})?+[\s,;\[\]]++){32,}+")
FRACTION = re.compile(rb"-?(?<!\d)\d{1,20}+\.\d++(?:[eE][-+]?\d{1,3})?")


def kind_of(path: Path) -> Kind:
    name = path.name.lower()
    if PurePosixPath(name).suffix in FOREIGN:
        return "weights"
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
    for kind, names, pattern in _BINARY:
        if re.fullmatch(names, name) and re.match(pattern, start, re.DOTALL):
            return kind
    return "text" if is_text(plain(start)) else "binary"


def plain(data: bytes) -> bytes:
    """Text in UTF-16 as UTF-8, and all else as it is."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace").encode()
    return data.removeprefix(codecs.BOM_UTF8)


def is_text(data: bytes) -> bool:
    """Vocabularies hold a few control characters. Binary numbers hold several in a hundred."""
    share = _controls(data) / max(len(data), 1)
    return share <= 0.005 or (share <= 0.05 and _undecodable(data) <= len(data) / 1000)


def encoded_runs(text: bytes) -> list[bytes]:
    """The stretches of a text that spell out bytes."""
    runs = []
    for run in _ENCODED.findall(text):
        runs += [piece for piece in _WORDS.split(run) if len(piece) >= 60 and len(set(piece)) > 12]
    return [run for run in runs if run.count(b",") < len(run) / 20]


def number_runs(text: bytes) -> list[bytes]:
    """The stretches of a text that are nothing but numbers."""
    return _NUMBERS.findall(text + b"\n")


def weights_in_text(text: bytes) -> int:
    """How many weights a text could spell out: in its numbers, its encoded bytes, and bytes that are no text."""
    whole = sum(len(re.findall(rb"(?<![\d.])\d++(?!\.)", run)) for run in number_runs(text))
    negative = len(re.findall(rb"-(?<![\w.]-)\d++(?!\.)", text))  # a vocabulary's numbers are not
    stray = 4 * _undecodable(text) + 20 * _controls(text)
    return len(FRACTION.findall(text)) + max(whole, 2 * negative) + sum(map(len, encoded_runs(text))) + stray


def may_hold_tensors(path: Path) -> bool:
    """False for a small file, or a PyTorch archive of small tensors: that much is known without loading torch."""
    if path.stat().st_size < SMALLEST_WEIGHTS:
        return False
    if not head(path).startswith(b"PK\x03\x04"):
        return True
    try:
        with zipfile.ZipFile(path) as archive:
            return any(member.file_size >= SMALLEST_WEIGHTS for member in archive.infolist())
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return True


def opaque_bytes(path: Path) -> int:
    """How much of a file could be weights, judged by its kind and its start."""
    kind, size = kind_of(path), path.stat().st_size
    if kind != "text":
        return 0 if kind in ("tokenizer", "picture", "wave", "media") else size
    with path.open("rb") as file:
        start = plain(file.read(_START_BYTES))
    dense = sum(map(len, encoded_runs(start) + number_runs(start)))
    return size if dense > 0.9 * len(start) or _undecodable(start) > len(start) / 4 else 0


def _controls(data: bytes) -> int:
    values = np.frombuffer(data, np.uint8)
    return int(np.count_nonzero((values < 9) | ((values > 13) & (values < 27))))


def _undecodable(data: bytes) -> int:
    return len(data) - len(data.decode(errors="ignore").encode())
