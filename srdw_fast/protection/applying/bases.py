"""The public model of which the owner's is a fine-tune."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from srdw_fast.checkpoints import Checkpoint, is_stored, locate
from srdw_fast.errors import InputError
from srdw_fast.files import read_limited
from srdw_fast.marks import names
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.weights import Weights

_MAX_CONFIG_BYTES = 1 << 24


def opened(base: Any) -> tuple[Entry, ...]:
    """The tensors of all its parts."""
    try:
        parts = Checkpoint(locate(base)).parts.values() if is_stored(base) else [Weights.of(base)]
    except InputError as error:
        raise InputError(f"cannot read the base: {error}") from None
    return tuple(entry for part in parts for entry in names.in_order(part.read())[0])


def named_by(adapter: Path) -> str | None:
    """The base that a LoRA adapter's config names. Only the owner's own models may be asked, since it is fetched."""
    if not adapter.is_dir() and not adapter.name.startswith("adapter_model."):
        return None
    path = (adapter if adapter.is_dir() else adapter.parent) / "adapter_config.json"
    with suppress(InputError, OSError, ValueError, RecursionError):  # PEFT could not load it either
        match json.loads(read_limited(path, _MAX_CONFIG_BYTES, "an adapter's config")):
            case {"base_model_name_or_path": str(name), **rest} if name and rest.get("peft_type", "LORA") == "LORA":
                return name
    return None


def of_original(original: Any) -> Path | None:
    """Where the base of the owner's unmarked adapter lies, if its config names one that can be had."""
    with suppress(InputError):
        if is_stored(original) and (name := named_by(locate(original))):
            return locate(name)
    return None
