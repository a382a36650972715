"""SRDW's Algorithm 1, from data to a protected model."""

import math
import warnings
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from srdw_fast import protection
from srdw_fast.errors import InputError, SrdwError
from srdw_fast.files import PathLike, check_new
from srdw_fast.keys import Key, checked
from srdw_fast.ops import Weights
from srdw_fast.protection import THRESHOLD, Receipt, interrupts
from srdw_fast.protection.protecting import encoded, study
from srdw_fast.srdw.blackbox import KeyReport, query
from srdw_fast.srdw.candidates import core_layers
from srdw_fast.srdw.compensation import NOTE, compensate
from srdw_fast.srdw.core import CoreTrainer
from srdw_fast.srdw.picture import draw_groups
from srdw_fast.srdw.pool import Group, Pool, add_texture, generate_pool
from srdw_fast.srdw.samples import ATTACHMENT, MAX_KEY_SAMPLES, KeySamples
from srdw_fast.srdw.settings import Settings
from srdw_fast.vision.classifier import Classifier, copy_of, first_line, unwrap
from srdw_fast.vision.pixels import InputFormat, infer_format, read_images, renumbered
from srdw_fast.vision.seeding import seeded

POOL_SIZE = 512
MAX_TASK_SAMPLES, MAX_TASK_PIXELS = 10_000, 1000 * 224 * 224
EFFORTS = (1, 2, 4)
LEAST_AGREEMENT = 0.95


class EmbeddingError(SrdwError):
    """The core could not learn enough key samples to prove ownership. The model is unchanged."""


class WeakMarkWarning(UserWarning):
    """The key samples prove less, or cost the model more, than they should."""


@dataclass(frozen=True)
class Material:
    samples: KeySamples
    task: Tensor
    """Source, target and available samples, shuffled."""
    held_out: Tensor
    pool: Pool


@dataclass(frozen=True)
class Learnt:
    model: nn.Module
    """A copy that bears every mark."""
    receipt: Receipt
    core: dict[str, tuple[Tensor, Tensor]]
    head: str
    material: Material


def protect(
    model: nn.Module,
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
) -> Receipt:
    """Teach an image classifier its key samples, in place, and then apply everything that `sf.protect` does.

    `source` and `target` yield (image, label): tensors as the model takes them, or 8-bit images, for which
    `input_format` gives the size and normalisation. The work runs on `device`, by default the model's. `picture` names
    a PNG file for the three groups of samples. The receipt holds the only copy of the key samples: keep it.

    The model changes only at the very end, once a finished copy has answered the key samples.
    """
    if picture is not None:
        check_new(picture)
    learnt = learn(model, key, message, source, target, key_samples, input_format, settings or Settings(), device)
    if picture is not None:
        draw_groups(learnt.material.pool, learnt.material.samples.pixels, picture)
    state = learnt.model.state_dict()
    with interrupts.deferred(), torch.inference_mode():
        for name, tensor in unwrap(model).state_dict().items():
            if isinstance(tensor, Tensor):
                tensor.copy_(state[name])
    return learnt.receipt


def learn(
    model: nn.Module,
    key: Key,
    message: str,
    source: Any,
    target: Any,
    key_samples: int,
    input_format: InputFormat | None,
    settings: Settings,
    device: torch.device | str | None,
) -> Learnt:
    """All of `protect`, on a copy."""
    model = _checked_model(model, checked(key), message)
    if not isinstance(key_samples, int) or not 1 <= key_samples <= MAX_KEY_SAMPLES:
        raise InputError(f"key_samples must be a whole number from 1 to {MAX_KEY_SAMPLES:,}; found {key_samples!r}")
    device = _checked_device(device or next(model.parameters(), torch.empty(0)).device)
    with torch.inference_mode(False), torch.enable_grad(), seeded(key.seed("srdw training"), device):
        classifier = Classifier(model, input_format or infer_format(model, source), device)
        core_layers(classifier, settings)  # refuses bad settings before the work
        _warn_if_too_few(key_samples, classifier.classes)
        material = prepare(classifier, key, source, target, key_samples, settings)
        learnt = _embed(model, classifier, key, message, material, settings)
        _warn_if_unfaithful(classifier, learnt.model, material.held_out)
    return learnt


def _checked_model(model: Any, key: Key, message: str) -> nn.Module:
    """Refuses now what `sf.protect` would refuse after minutes of work."""
    if not isinstance(model, nn.Module):
        raise InputError(f"key samples need a torch.nn.Module that can be run, not a {type(model).__name__}")
    encoded(message)
    study(Weights(model).read(), key)
    return unwrap(model)


def _checked_device(device: torch.device | str) -> torch.device:
    try:
        found = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"device {str(device)!r} cannot be used: {first_line(error)}") from error
    if found.type not in ("cpu", "cuda"):
        raise InputError(f"device must be the CPU or a CUDA GPU; found {found}")
    return found


def prepare(classifier: Classifier, key: Key, source: Any, target: Any, key_count: int, settings: Settings) -> Material:
    """Algorithm 1's first loop: the key samples, and the task data with the available samples among it."""
    form, (low, high) = classifier.format, settings.thresholds
    limit = settings.task_samples or min(MAX_TASK_SAMPLES, MAX_TASK_PIXELS // (form.height * form.width))
    source_images = read_images(source, form, limit, "source")
    target_images = None if target is None else renumbered(read_images(target, form, limit, "target"), target, source)
    size = max(POOL_SIZE, math.ceil((key_count + 1) / (high - low)))
    pool = generate_pool(source_images, target_images, size, settings.thresholds, settings.vae_steps, classifier.device)
    secret = np.random.default_rng(list(key.derive("srdw textures")))
    keys = add_texture(pool.pixels(Group.KEY, key_count), settings.texture, secret)

    real = torch.cat([images.pixels for images in (source_images, target_images) if images is not None])
    held, kept = torch.randperm(len(real)).tensor_split([min(500, len(real) // 10)])
    task = torch.cat([real[kept], pool.pixels(Group.AVAILABLE, len(kept) // 10)])
    return Material(KeySamples(keys, form, classifier.classes), task[torch.randperm(len(task))], real[held], pool)


def _embed(
    model: nn.Module, classifier: Classifier, key: Key, message: str, material: Material, settings: Settings
) -> Learnt:
    """Tries harder until a copy, fingerprint and seal included, answers every key sample as the receipt stores it."""
    samples = material.samples
    trainer = CoreTrainer(classifier, material.task, samples.pixels, samples.labels(key), settings)
    head = next(layer.name for layer in reversed(classifier.layers) if not layer.is_norm)
    attachments = {ATTACHMENT: samples.to_bytes()}
    for effort in EFFORTS:
        core, marked = trainer.embedding(effort).run(), copy_of(model)
        edits, note = compensate(model.state_dict(), core, head, key)
        receipt = protection.protect(marked, key, message, edits=edits, notes={NOTE: note}, attachments=attachments)
        report = query(marked.to(classifier.device), key, KeySamples.of(key, receipt))
        if report.matches == report.total:
            break
    require_proof(report)
    return Learnt(marked, receipt, core, head, material)


def require_proof(report: KeyReport) -> None:
    if report.matches == report.total:
        return
    outcome = f"the core learnt {report.matches} of {report.total} key samples"
    remedy = "raise core_weights, core_layers or texture, or ask for fewer"
    if not report.owned:
        raise EmbeddingError(f"{outcome}, too few to prove ownership: {remedy}")
    warnings.warn(f"{outcome}, which still proves ownership: {remedy}", WeakMarkWarning, stacklevel=5)


def _warn_if_too_few(key_count: int, classes: int) -> None:
    needed = next(n for n in count(1) if KeyReport(n, n, classes).owned)
    if key_count < needed:
        best = KeyReport(key_count, key_count, classes).p_value
        warnings.warn(
            f"{key_count} key samples over {classes} classes give at best p = {best:.1e}, and a verdict of owned needs "
            f"{THRESHOLD:.0e}: use {needed} or more",
            WeakMarkWarning,
            stacklevel=4,
        )


def _warn_if_unfaithful(original: Classifier, marked: nn.Module, held_out: Tensor) -> None:
    """The allowance of two standard errors keeps a handful of held-out images from raising a false alarm."""
    after = Classifier(marked, original.format, original.device).predict(held_out)
    changed, allowed = int((original.predict(held_out) != after).sum()), (1 - LEAST_AGREEMENT) * len(held_out)
    if changed > allowed + 2 * math.sqrt(allowed) + 1:
        warnings.warn(
            f"marks changed {changed} of {len(held_out)} held-out predictions: add data or raise core_weights",
            WeakMarkWarning,
            stacklevel=4,
        )
