"""Carry a mark through the owner's own transfer (SRDW Eqs. 2-4)."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from srdw_fast import protection
from srdw_fast.devices import choose_device
from srdw_fast.errors import InputError, SrdwError
from srdw_fast.files import PathLike
from srdw_fast.keys import Key
from srdw_fast.marks.seal.sealing import SealSettings
from srdw_fast.protection import Receipt
from srdw_fast.protection.applying.options import Options, Patterns
from srdw_fast.srdw.loading import runnable
from srdw_fast.srdw.pipeline import learn
from srdw_fast.srdw.samples.key_samples import KeySamples
from srdw_fast.srdw.settings import Settings, with_allowance
from srdw_fast.vision.classifier import copy_of, unwrap
from srdw_fast.vision.pixels import MIN_IMAGES, read_images
from srdw_fast.vision.seeding import seeded


def carry(
    model: Any,
    key: Key,
    receipt: Receipt | PathLike,
    adapt: Callable[[nn.Module], nn.Module],
    source: Any,
    target: Any = None,
    *,
    settings: Settings | None = None,
    device: torch.device | str | None = None,
    max_change: float | None = None,
    payload: bytes | None = None,
    seal: SealSettings | None = None,
    exclude: Patterns = (),
    architecture: str | None = None,
) -> tuple[nn.Module, Receipt]:
    """A new model, made by `adapt`, that bears the marks of `model`, and its own receipt. `model` is not changed.

    `adapt` is given the restored original, and returns the target model: any method of `sf.transfer`, or your own
    training. That model is then taught the same key samples, and given the same message and payload. So the old receipt
    verifies its answers, unless its number of classes differs, and the new one restores it, or its core, bit for bit.
    If marking the target model fails, the error holds that model as `.adapted`, so that its training is not lost.

    `max_change`, `seal` and `exclude` are those of `protect`, for the target model; `payload` replaces the old one.
    `model` may be a path or a hub id, with `architecture` if it is a bare weight file.
    """
    options, settings = Options().updated(max_change, payload, seal, exclude), with_allowance(settings, max_change)
    if not isinstance(model := runnable(model, architecture), nn.Module):
        raise InputError(f"the model must be a torch.nn.Module that can be run, not a {type(model).__name__}")
    if not callable(adapt):
        raise InputError(f"adapt must be a function from the source model to the target model; found {adapt!r}")
    choose_device(device or next(model.parameters(), torch.empty(0)).device)
    receipt = Receipt.of(receipt)
    samples, contents, original = KeySamples.of(key, receipt), receipt.open(key), copy_of(unwrap(model))
    for name, data in {"source": source, "target": target}.items():  # Bad data shows now, and not after the training.
        if not isinstance(data, Iterator) and (data is not None or name == "source"):
            with seeded(0, torch.device("cpu")):
                read_images(data, samples.format, MIN_IMAGES, name)
    options = replace(options, payload=options.payload or contents.record.payload)
    protection.restore(original, key, receipt)
    adapted = adapt(original)
    if not isinstance(adapted, nn.Module):
        raise InputError(f"adapt must return the target model; it returned a {type(adapted).__name__}")
    try:
        learnt = learn(
            adapted, key, contents.message, source, target, samples, samples.format, settings, device, options
        )
    except SrdwError as error:
        error.adapted = adapted  # type: ignore[attr-defined]
        raise
    return learnt.model.to(next(adapted.parameters()).device), learnt.receipt
