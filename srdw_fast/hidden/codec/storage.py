"""Model files: one safetensors file holds the encoder, the decoder and, as JSON in its metadata, the settings."""

import dataclasses
import json
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from srdw_fast.checkpoints import files_of, locate
from srdw_fast.checkpoints.formats import format_by_name, format_of
from srdw_fast.errors import InputError
from srdw_fast.files import PathLike, write_new
from srdw_fast.hidden.codec import port
from srdw_fast.hidden.codec.architecture import Architecture
from srdw_fast.hidden.codec.model import SHIPPED_KEYED, Codec
from srdw_fast.ops.tensors.transfers import to_tensor

SHIPPED = SHIPPED_KEYED.with_name("tiled-30.safetensors")
VERSION = 2
"""Version 2 adds the setting `keyed`. Other models are still written as version 1, which 0.2.0 reads."""
_SETTINGS_NAME = "srdw_fast.hidden"
_MAX_BYTES = 2**28


def model_file(source: PathLike | None, keyed: bool = False) -> Path:
    """The file itself, the one weight file of a folder or a hub id, or for None a shipped model."""
    path = locate(source) if source is not None else SHIPPED_KEYED if keyed else SHIPPED
    if path.is_dir():
        names = [name for name in files_of(path) if format_by_name(name)]
        if len(names) != 1:
            raise InputError(f"{source} holds {len(names)} weight files, and a HiDDeN model is one: give its file")
        path /= names[0]
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path} is not a HiDDeN model: it is larger than {_MAX_BYTES >> 20} MiB")
    return path


def _read_ours(path: Path) -> tuple[Architecture, dict[str, Tensor]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            settings = (file.metadata() or {}).get(_SETTINGS_NAME, "")
            state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is damaged or cut short: {error}") from None
    try:
        fields = json.loads(settings)
        version = fields.pop("version")
        if version in (1, VERSION):
            return Architecture(**fields), state
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise InputError(f"{path} is not a HiDDeN model: its settings are missing or damaged") from None
    raise InputError(
        f"{path} has format version {version!r:.20}, but this release reads up to {VERSION}: upgrade srdw-fast"
    )


def _read_port(path: Path) -> tuple[Architecture, dict[str, Tensor]]:
    entries = format_of(path).open(path).groups.get(port.STATE_NAME)
    if not entries:
        raise InputError(
            f"{path} is not a HiDDeN model: it is no safetensors file and has no {port.STATE_NAME!r} entry"
        )
    if sum(entry.nbytes for entry in entries.values()) > _MAX_BYTES:
        raise InputError(f"{path} is not a HiDDeN model: its tensors take more than {_MAX_BYTES >> 20} MiB")
    try:
        state = port.convert({name: to_tensor(entry, "cpu") for name, entry in entries.items()})
        return Architecture(state["decoder.linear.bias"].numel(), tiled=False), state
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def load(path: PathLike | None = None, *, keyed: bool = False) -> Codec:
    """Our model file or a checkpoint of the common PyTorch port; by default, the shipped 30-bit model.

    A folder or a hub id must hold one weight file. With `keyed`, the model must be a keyed one, and the default is the
    shipped one. That is needed only to protect or train it: any codec turns to it when it is given a key.
    """
    path = model_file(path, keyed)
    architecture, state = _read_ours(path) if format_of(path).name == "safetensors" else _read_port(path)
    if keyed and not architecture.keyed:
        raise InputError(
            f"{path} is not a keyed model: leave out the key, or leave out the model to use the shipped one"
        )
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
    """Write the codec to one safetensors file, which `load` reads."""
    fields = {"version": VERSION, **dataclasses.asdict(codec.architecture)}
    if not fields["keyed"]:
        fields["version"] = 1
        del fields["keyed"]
    settings = json.dumps(fields)
    state = {name: tensor.cpu().contiguous() for name, tensor in codec.state_dict().items()}
    write_new(path, safetensors.torch.save(state, {_SETTINGS_NAME: settings}), overwrite)
