"""Loads a PyTorch checkpoint without running anything in it."""

import argparse
import pathlib
import re
import types
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from srdw_fast.errors import InputError

NAMESPACES: list[Any] = [argparse.Namespace, types.SimpleNamespace]


class NumberType:
    """Stands in for numpy's dtype, whose real constructor could make a pickle's bytes into object pointers."""

    def __init__(self, code: object, *_: object) -> None:
        if not isinstance(code, str) or not re.fullmatch(r"[biuf][1248]", code):
            raise ValueError("it holds a numpy value that is not a plain number")
        self.code = code

    def __setstate__(self, _: object) -> None:
        pass


def _number(kind: NumberType, data: bytes) -> Any:
    return np.frombuffer(data, f"<{kind.code}", 1)[0]


_ALLOWED: list[Any] = [*NAMESPACES, pathlib.PosixPath, (NumberType, "numpy.dtype")]
_ALLOWED += [(_number, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]


def load(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            archived = file.read(2) == b"PK"
        if archived:
            _check_archive(path)
        with torch.serialization.safe_globals(_ALLOWED), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=archived)
    except (InputError, MemoryError):
        raise
    except zipfile.BadZipFile:
        raise InputError(f"{path} is cut off or damaged: download or copy it again") from None
    except Exception as error:  # a damaged pickle can raise anything
        if found := re.search(r"GLOBAL (\S+)", str(error)):
            raise InputError(
                f"{path} needs the Python object {found[1]} to load, which could run code, so it was not loaded: "
                "if you trust the file, save its state dict alone"
            ) from None
        reason = str(error).partition("WeightsUnpickler error:")[2].strip() or str(error) or type(error).__name__
        raise InputError(
            f"{path} is not a PyTorch checkpoint that loads safely: {reason.splitlines()[0][:200]}"
        ) from None


def _check_archive(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    if any(member.filename.endswith("/constants.pkl") for member in members):
        raise InputError(f"{path} is a TorchScript program: save the model's state dict instead")
    if any(member.compress_type != zipfile.ZIP_STORED for member in members):
        raise InputError(f"{path} is a compressed archive, which torch.save never writes: unpack it, or save it again")
