"""SRDW on checkpoints. An output has its input's container, tensor names and other files."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from srdw_fast.checkpoints import Checkpoint, locate, origin_notes
from srdw_fast.devices import choose_device
from srdw_fast.errors import InputError
from srdw_fast.files import PathLike, check_new
from srdw_fast.keys import Key
from srdw_fast.marks.seal.sealing import SealSettings
from srdw_fast.ops import Weights
from srdw_fast.ops.tensors.transfers import fill
from srdw_fast.protection import Receipt
from srdw_fast.protection.applying.options import Options, Patterns
from srdw_fast.release import manifest, marking, outputs, signing
from srdw_fast.release.shipping import shipment, whole_copy
from srdw_fast.srdw.blackbox import query
from srdw_fast.srdw.core.compensation import NOTE, compensate, restore_core
from srdw_fast.srdw.exclusions import excluded_in, holding
from srdw_fast.srdw.loading import declared_format, load_classifier, only_set
from srdw_fast.srdw.pipeline import learn, require_proof
from srdw_fast.srdw.samples.picture import draw_groups
from srdw_fast.srdw.settings import Settings, with_allowance
from srdw_fast.staging import staging
from srdw_fast.vision.pixels import InputFormat


def protect_checkpoint(
    model: PathLike,
    key: Key,
    message: str,
    output: Path,
    source: Any,
    target: Any = None,
    key_samples: int = 40,
    *,
    architecture: str | None = None,
    input_format: InputFormat | None = None,
    settings: Settings | None = None,
    device: torch.device | str | None = None,
    picture: Path | None = None,
    overwrite: bool = False,
    max_change: float | None = None,
    payload: bytes | None = None,
    seal: SealSettings | None = None,
    exclude: Patterns = (),
    include: Iterable[PathLike] = (),
    inputs: Iterable[PathLike] = (),
) -> marking.Protected:
    """Writes OUTPUT, OUTPUT.receipt and OUTPUT.sig, once the written weights have answered the key samples."""
    options, settings = Options().updated(max_change, payload, seal, exclude), with_allowance(settings, max_change)
    device, root = choose_device(device or "cpu"), locate(model)
    outputs.check_output(root, output, overwrite)
    check_new(f"{output}.receipt", overwrite, is_receipt=True)
    check_new(manifest.signature_path(output), overwrite)
    if picture is not None:
        if picture.suffix.lower() != ".png":
            raise InputError(f"the picture is a PNG file, so it cannot be called {picture.name}")
        outputs.check_apart(picture, [root, output])
        check_new(picture, overwrite)
    include, inputs = list(include), list(inputs)
    shipment(Checkpoint(root), include, map(Path, inputs), key)  # its errors come before the long work
    checkpoint, network = only_set(root), load_classifier(root, architecture)
    stored, form = checkpoint.tensors(), input_format or declared_format(root, network)
    # The user names tensors as they are stored, and the copy that is tried first has the network's names.
    trial = Options(
        payload=options.payload, exclude=excluded_in(network, stored, options, next(iter(checkpoint.parts)))
    )
    learnt = learn(network, key, message, source, target, key_samples, form, settings, device, trial)

    samples, state = learnt.samples, network.state_dict()
    names = {name: _stored_name(name, state[name], stored) for name in learnt.core}
    core = {names[name]: values for name, values in learnt.core.items()}
    edits, note = compensate(stored, core, names.get(learnt.head, ""), key)
    done = marking.protect_checkpoint(
        root,
        key,
        message,
        output,
        overwrite,
        edits=edits,
        max_change=learnt.max_change,
        payload=options.payload,
        seal=options.seal,
        exclude=options.exclude,
        include=include,
        inputs=inputs,
        product=signing.product_of(model, None),
        notes={NOTE: note},
        attachments=learnt.attachments,
        check=lambda staged: require_proof(query(load_classifier(staged, architecture).to(device), key, samples)),
    )
    if picture is not None and learnt.pool:
        draw_groups(learnt.pool, samples.pixels, picture, overwrite)
    return replace(done, notes=(*origin_notes(model, root), *done.notes))


def restore_core_of_checkpoint(
    model: PathLike, key: Key, receipt: Receipt | PathLike, output: Path, overwrite: bool = False
) -> list[str]:
    """Writes a copy whose core has its original values, and returns the tensors restored."""
    root, inputs = locate(model), [] if isinstance(receipt, Receipt) else [Path(receipt)]
    outputs.check_output(root, output, overwrite, inputs)
    source = only_set(root)
    tensors = source.tensors()
    restored = restore_core(tensors, key, receipt)
    with staging(output.parent) as stage:
        copy = whole_copy(source, stage / "model")
        with next(iter(copy.parts.values())).writing() as entries:
            for entry in entries:
                if not set(entry.names).isdisjoint(restored):
                    fill(entry, Weights(tensors[entry.name]).read()[0])
        copy.save(copy.root)
        outputs.deliver(copy.root, root, output, overwrite, inputs)
    return restored


def _stored_name(name: str, tensor: Tensor, stored: dict[str, Tensor]) -> str:
    """Loading adds and drops prefixes, and transformers renames whole layers, so contents decide."""
    if not (equal := holding(tensor, stored)):
        raise InputError(f"{name!r} is reshaped on loading: save the loaded model, and protect that")
    return name if name in equal else equal[0]
