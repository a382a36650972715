"""The plain steps from which limits are added up. Each is timed in the same run, on the same bytes."""

import hashlib
import hmac
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import blake3
import torch

from bench.clock import Call
from srdw_fast.files import sync


def name() -> object:
    """The keyed hashes that define one licensee's codes."""
    digests = [hmac.digest(bytes(32), purpose, "sha256") for purpose in (b"copy code", b"tag", b"mask")]
    return hashlib.shake_256(digests[0]).digest(64)


def starting(modules: str) -> Call:
    return lambda: subprocess.run([sys.executable, "-c", f"import {modules}"], check=True)


def on_weights(tensors: Sequence[torch.Tensor], file: Path) -> dict[str, Call]:
    words = torch.ones(sum(tensor.nbytes for tensor in tensors) // 4)
    spare, target = torch.zeros_like(words), file.with_name("plain copy")

    def write() -> None:
        target.unlink(missing_ok=True)
        sync(Path(shutil.copyfile(file, target)))

    return {
        "read": words.sum,
        "copy": lambda: spare.copy_(words),
        "hash": lambda: blake3.blake3(words.view(torch.uint8).numpy().data, max_threads=blake3.blake3.AUTO).digest(),
        "sha256": lambda: hashlib.sha256(words.view(torch.uint8).numpy().data).digest(),
        "walk": lambda: [(t.data_ptr(), t.dtype, t.shape, t.stride(), t.device) for t in tensors],
        "write": write,
        "start": starting("numpy"),
    }
