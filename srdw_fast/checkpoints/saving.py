"""A model in memory as a file, for the functions that write checkpoints."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from srdw_fast.checkpoints.formats import format_by_name
from srdw_fast.checkpoints.locating import locate
from srdw_fast.errors import InputError
from srdw_fast.ops.tensors.weights import Weights
from srdw_fast.staging import staging


def is_stored(model: Any) -> bool:
    """Whether a model argument is a path or a hub id, and not a module or tensors."""
    return isinstance(model, str | os.PathLike)


@contextmanager
def on_disk(model: Any, output: Path) -> Iterator[Path]:
    """Where the model lies. One in memory is saved beside the output for the time being, in the output's format."""
    if is_stored(model):
        yield locate(model)
        return
    import torch
    from safetensors.torch import save_file

    weights = Weights.of(model)
    pairs = zip(weights.entries, weights.tensors, strict=True)
    named = [(entry.names, tensor) for entry, view in pairs for tensor in [view.cpu()]]
    if not output.parent.is_dir():
        raise InputError(f"cannot write {output}: the folder {output.parent} does not exist")
    with staging(output.parent) as stage:
        if (kind := format_by_name(output.name)) and kind.name == "PyTorch":
            path = stage / "model.pt"
            with path.open("wb") as file:
                torch.save({name: tensor for names, tensor in named for name in names}, file)
        else:  # The format has no ties, and no views.
            path, contiguous = stage / "model.safetensors", torch.contiguous_format
            save_file({name: t.clone(memory_format=contiguous) for names, t in named for name in names}, path)
        yield path
