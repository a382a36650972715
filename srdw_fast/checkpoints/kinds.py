"""What kind of file a path holds."""

import re
import zipfile
from pathlib import Path
from typing import Literal

from srdw_fast.errors import InputError
from srdw_fast.files import RECEIPT_MAGIC, head, is_key_file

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
# These may be weights, and are taken for weights if they are large enough.
DOUBTFUL = {".bin", ".ckpt", ".data", ".gz", ".npy", ".npz", ".pickle", ".pkl", ".pt", ".pth", ".tar", ".zip"}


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


def secret_in(path: Path) -> str | None:
    """Says what the file is, if it is one that only the owner should have."""
    if head(path).startswith(RECEIPT_MAGIC):
        return "a receipt"
    return "a secret key" if is_key_file(path) else None
