"""What kind of file a path holds."""

import re
import zipfile
from pathlib import Path, PurePosixPath
from typing import Literal

from srdw_fast.errors import InputError
from srdw_fast.files import head

Kind = Literal["safetensors", "torch", "onnx"]

SUFFIXES: dict[str, Kind] = {
    ".safetensors": "safetensors",
    ".bin": "torch",
    ".pt": "torch",
    ".pth": "torch",
    ".ckpt": "torch",
}
INDEX = re.compile(r"\.(safetensors|bin)\.index(\.\w+)?\.json$")  # the optional word is a variant, such as fp16
SMALLEST_WEIGHTS = 8192  # bytes in the smallest tensor that can carry a mark
_TWIN_SHARE = 0.1  # of the weights' size: even a 4-bit twin of float32 weights is larger
# Weights in formats that cannot be marked.
FOREIGN = {
    ".engine",
    ".ggml",
    ".gguf",
    ".h5",
    ".keras",
    ".mlmodel",
    ".msgpack",
    ".nemo",
    ".onnx",
    ".onnx_data",
    ".ort",
    ".ot",
    ".pb",
    ".pdparams",
    ".plan",
    ".pte",
    ".tflite",
}
# Binary files that a model's folder holds for other reasons: tokenizers, pictures, sound and papers.
_HARMLESS = re.compile(r"\.(model(\.v\d+)?|spm|json|txt|png|jpe?g|gif|webp|mp4|wav|flac|mp3|ogg|pdf)$", re.IGNORECASE)


def kind_by_name(name: str) -> Kind | None:
    return SUFFIXES.get(PurePosixPath(name.lower().removesuffix(".tar")).suffix)


def may_be_twin(path: Path, weight_bytes: int) -> bool:
    """Whether a file that was not opened as weights might hold them all the same."""
    if path.suffix.lower() in FOREIGN:
        return True
    if path.stat().st_size < max(_TWIN_SHARE * weight_bytes, SMALLEST_WEIGHTS):
        return False
    start = head(path)
    if start.startswith(b"PK\x03\x04") or start[4:9] == b"\0\0\0\0{":
        return True
    return not _HARMLESS.search(path.name) and any(byte < 9 for byte in start)  # control bytes: it is not text


def kind_of(path: Path) -> Kind:
    """Goes by a weight file's first bytes."""
    start = head(path)
    if start[8:9] == b"{" and path.suffix.lower() != ".onnx":
        return "safetensors"
    if start.startswith((b"PK\x03\x04", b"\x80")):
        return "torch"
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the weights: fetch them with `git lfs pull`")
    if path.suffix.lower() == ".onnx" or start[:1] == b"\x08":
        return "onnx"
    if len(start) < 9:
        raise InputError(f"{path} is {'cut off' if start else 'empty'}: download or copy it again")
    if INDEX.search(path.name):
        raise InputError(f"{path} is the index of a sharded model: give its folder")
    raise InputError(f"{path} is neither safetensors, a PyTorch checkpoint nor ONNX")


def may_hold_weights(path: Path) -> bool:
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
