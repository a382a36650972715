"""`protect` and `restore_core` for any model: in place if it is in memory, and to an output if it is stored."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from srdw_fast.checkpoints import is_stored
from srdw_fast.errors import InputError
from srdw_fast.files import PathLike, check_new
from srdw_fast.keys import Key
from srdw_fast.marks.seal.sealing import SealSettings
from srdw_fast.protection import Receipt
from srdw_fast.protection.applying import interrupts
from srdw_fast.protection.applying.options import Options, Patterns
from srdw_fast.srdw import on_disk
from srdw_fast.srdw.core import compensation
from srdw_fast.srdw.loading import runnable
from srdw_fast.srdw.pipeline import learn
from srdw_fast.srdw.samples.picture import draw_groups
from srdw_fast.srdw.settings import Settings, with_allowance
from srdw_fast.vision.classifier import unwrap
from srdw_fast.vision.pixels import InputFormat


def protect(
    model: Any,
    key: Key,
    message: str,
    source: Any,
    target: Any = None,
    key_samples: int = 40,
    *,
    input_format: InputFormat | None = None,
    settings: Settings | None = None,
    device: torch.device | str | None = None,
    picture: PathLike | None = None,
    max_change: float | None = None,
    payload: bytes | None = None,
    seal: SealSettings | None = None,
    exclude: Patterns = (),
    output: PathLike | None = None,
    architecture: str | None = None,
) -> Receipt:
    """Teach an image classifier its key samples, in place, and then apply everything that `sf.protect` does.

    `source` and `target` yield (image, label): tensors as the model takes them, or 8-bit images, for which
    `input_format` gives the size and normalisation. The work runs on `device`, by default the model's. `picture` names
    a PNG file for the three groups of samples. `max_change`, `payload`, `seal` and `exclude` are as for `sf.protect`,
    but `max_change` is by default measured. An excluded tensor is never drawn into the core.

    A path or a hub id needs `output`, where the marked copy is written with its receipt and signature, and a bare
    weight file needs `architecture` too. The receipt holds the only copy of the key samples: keep it. A module changes
    only at the very end, once a finished copy has answered them.
    """
    chosen: dict[str, Any] = {"max_change": max_change, "payload": payload, "seal": seal, "exclude": exclude}
    if written := _output(model, output):
        chosen |= {"architecture": architecture, "input_format": input_format, "settings": settings, "device": device}
        chosen["picture"] = None if picture is None else Path(picture)
        done = on_disk.protect_checkpoint(model, key, message, written, source, target, key_samples, **chosen)
        return Receipt.load(done.receipt)
    if picture is not None:
        check_new(picture)
    model, options = runnable(model, architecture), Options().updated(**chosen)
    settings = with_allowance(settings, max_change)
    learnt = learn(model, key, message, source, target, key_samples, input_format, settings, device, options)
    if picture is not None and learnt.pool:
        draw_groups(learnt.pool, learnt.samples.pixels, picture)
    state = learnt.model.state_dict()
    with interrupts.deferred(), torch.inference_mode():
        for name, tensor in unwrap(model).state_dict().items():
            if isinstance(tensor, Tensor):
                tensor.copy_(state[name])
    return learnt.receipt


def restore_core(model: Any, key: Key, receipt: Receipt | PathLike, *, output: PathLike | None = None) -> list[str]:
    """Give the core its original values, in place, whatever has happened to the rest. Returns the tensors restored.

    A path or a hub id needs `output`, where the restored copy is written. A head that was replaced or retrained is left
    alone. The fingerprint stays, and the seal will report the core's blocks as modified: on an intact model,
    `sf.restore` is the way to take everything off.
    """
    if written := _output(model, output):
        return on_disk.restore_core_of_checkpoint(model, key, receipt, written)
    return compensation.restore_core(model, key, receipt)


def _output(model: Any, output: PathLike | None) -> Path | None:
    if is_stored(model) and output is None:
        raise InputError(f"{model} is never changed where it lies: give `output`, the path of the copy to write")
    if not is_stored(model) and output is not None:
        raise InputError("`output` is for a path or a hub id: a model in memory is changed in place, for you to save")
    return None if output is None else Path(output)
