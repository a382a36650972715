"""Model files: one safetensors file holds the encoder, the decoder and, as JSON in its metadata, the settings."""

import dataclasses
import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from srdw_fast.errors import InputError
from srdw_fast.files import PathLike, head, write_new
from srdw_fast.hidden.codec import port
from srdw_fast.hidden.codec.architecture import Architecture
from srdw_fast.hidden.codec.model import Codec

SHIPPED = Path(__file__).parent / "models" / "tiled-30.safetensors"
VERSION = 1
_SETTINGS_KEY = "srdw_fast.hidden"
_MAX_BYTES = 2**28


def _checked_head(path: Path) -> bytes:
    start = head(path)
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path} is not a HiDDeN model: it is larger than {_MAX_BYTES >> 20} MiB")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the model: run `git lfs pull`")
    return start


def read_torch_file(path: Path) -> Any:
    """The tensors and plain values in a `torch.save` file. Nothing in the file is run."""
    _checked_head(path)
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # The unpickler raises whatever the bytes lead it to.
        raise InputError(
            f"cannot read {path}: it is cut short, of another format, or holds more than tensors"
        ) from None


def _read_ours(path: Path) -> tuple[Architecture, dict[str, Tensor]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            settings = (file.metadata() or {}).get(_SETTINGS_KEY, "")
            state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is damaged or cut short: {error}") from None
    try:
        fields = json.loads(settings)
        version = fields.pop("version")
        if version == VERSION:
            return Architecture(**fields), state
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise InputError(f"{path} is not a HiDDeN model: its settings are missing or damaged") from None
    raise InputError(f"{path} has format version {version!r:.20}, but this release reads {VERSION}: upgrade srdw-fast")


def _read_port(path: Path) -> tuple[Architecture, dict[str, Tensor]]:
    saved = read_torch_file(path)
    if not isinstance(saved, Mapping) or not isinstance(saved.get(port.STATE_KEY), Mapping):
        raise InputError(f"{path} is not a HiDDeN model: it is no safetensors file and has no {port.STATE_KEY!r} entry")
    try:
        state = port.convert(saved[port.STATE_KEY])
        return Architecture(state["decoder.linear.bias"].numel(), tiled=False), state
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def load(path: PathLike | None = None) -> Codec:
    """Our model file or a checkpoint of the common PyTorch port; by default, the model that ships with the package."""
    path = SHIPPED if path is None else Path(path)
    architecture, state = _read_ours(path) if _checked_head(path)[8:9] == b"{" else _read_port(path)
    with torch.random.fork_rng([]), torch.inference_mode(False):
        codec = Codec(architecture)
    expected = codec.state_dict()
    for name in sorted(expected.keys() | state.keys()):
        wanted, found = (
            f"{tensors[name].dtype} {list(tensors[name].shape)}" if name in tensors else "absent"
            for tensors in (expected, state)
        )
        if wanted != found:
            raise InputError(f"{path}: the tensor {name!r} should be {wanted}, but is {found}")
    codec.load_state_dict(state)
    return codec.eval()


def save(codec: Codec, path: PathLike, *, overwrite: bool = False) -> None:
    settings = json.dumps({"version": VERSION, **dataclasses.asdict(codec.architecture)})
    state = {name: tensor.cpu().contiguous() for name, tensor in codec.state_dict().items()}
    write_new(path, safetensors.torch.save(state, {_SETTINGS_KEY: settings}), overwrite)
