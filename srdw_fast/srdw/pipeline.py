"""SRDW's Algorithm 1, from data to a protected model."""

import math
import warnings
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from srdw_fast import progress, protection
from srdw_fast.devices import choose_device
from srdw_fast.errors import InputError, NoRoomError, SrdwError
from srdw_fast.keys import Key, checked
from srdw_fast.marks.fingerprint.planning import Cost
from srdw_fast.protection import THRESHOLD, Receipt
from srdw_fast.protection.applying.options import Options
from srdw_fast.protection.applying.protecting import fingerprint_cost
from srdw_fast.protection.messages import encoded
from srdw_fast.srdw.allowance import allowances
from srdw_fast.srdw.blackbox import KeyReport, query
from srdw_fast.srdw.core.candidates import core_layers
from srdw_fast.srdw.core.compensation import NOTE, compensate
from srdw_fast.srdw.core.learning import CoreTrainer
from srdw_fast.srdw.core.rehearsal import Core
from srdw_fast.srdw.exclusions import excluded_in
from srdw_fast.srdw.samples.key_samples import KeySamples
from srdw_fast.srdw.samples.material import Material, prepare
from srdw_fast.srdw.samples.pool import Pool
from srdw_fast.srdw.settings import Settings
from srdw_fast.stored.key_samples import ATTACHMENT, MAX_KEY_SAMPLES
from srdw_fast.vision.classifier import Classifier, Layer, copy_of, unwrap
from srdw_fast.vision.pixels import InputFormat, infer_format
from srdw_fast.vision.seeding import seeded

TRIAL_IMAGES = 500
EFFORTS = (1, 2, 4)
LEAST_AGREEMENT = 0.95


class EmbeddingError(SrdwError):
    """The core could not learn enough key samples to prove ownership. The model is unchanged."""


class WeakMarkWarning(UserWarning):
    """The key samples prove less, or cost the model more, than they should."""


@dataclass(frozen=True)
class Learnt:
    model: nn.Module
    """A copy that bears every mark."""
    receipt: Receipt
    core: Core
    head: str
    samples: KeySamples
    pool: Pool | None
    max_change: float


def learn(
    model: nn.Module,
    key: Key,
    message: str,
    source: Any,
    target: Any,
    key_samples: int | KeySamples,
    input_format: InputFormat | None,
    settings: Settings,
    device: torch.device | str | None,
    options: Options,
) -> Learnt:
    """All of `sf.srdw.protect`, on a copy. Key samples that are given are taught as they are.

    `max_change` comes from the settings, and not from the options, since it may be left to be measured.
    """
    device = choose_device(device) if device else None
    model, cost = _checked_model(model, checked(key), message, options)
    excluded = excluded_in(model, model, options)
    wanted = len(key_samples) if isinstance(key_samples, KeySamples) else key_samples
    if not isinstance(wanted, int) or not 1 <= wanted <= MAX_KEY_SAMPLES:
        raise InputError(f"key_samples must be a whole number from 1 to {MAX_KEY_SAMPLES:,}; found {key_samples!r}")
    device = device or choose_device(next(model.parameters(), torch.empty(0)).device)
    with torch.inference_mode(False), torch.enable_grad(), seeded(key.seed("srdw training"), device):
        classifier = Classifier(model, input_format or infer_format(model, source), device)
        layers = core_layers(classifier, settings, excluded)  # refuses bad settings before the work
        _warn_if_too_few(wanted, classifier.classes)
        given = key_samples.pixels if isinstance(key_samples, KeySamples) else wanted
        progress.LOG.info("srdw: reading images and making %d key samples", wanted)
        material = prepare(classifier, key, source, target, given, settings)
        learnt = _embed(model, classifier, key, message, options, cost, layers, material, settings)
        _warn_if_unfaithful(classifier, learnt.model, material.held_out)
    return learnt


def _checked_model(model: Any, key: Key, message: str, options: Options) -> tuple[nn.Module, Cost]:
    """Refuses now what `sf.protect` would refuse after minutes of work."""
    if not isinstance(model, nn.Module):
        raise InputError(f"key samples need a torch.nn.Module that can be run, not a {type(model).__name__}")
    encoded(message)
    return unwrap(model), fingerprint_cost(unwrap(model), key, len(options.payload or b""), options.exclude)


def _embed(
    model: nn.Module,
    classifier: Classifier,
    key: Key,
    message: str,
    options: Options,
    cost: Cost,
    layers: list[Layer],
    material: Material,
    settings: Settings,
) -> Learnt:
    """Tries harder until a copy, fingerprint and seal included, answers every key sample as the receipt stores it."""
    if settings.max_change is None:
        changes = allowances(model, classifier, key, material.task[:TRIAL_IMAGES], options, cost)
    else:
        changes = [settings.max_change]
    progress.LOG.info("srdw: caching the task's activations, and rehearsing attacks")
    trainer = CoreTrainer(
        classifier, material.task, material.domains, settings, changes[0], len(material.samples), layers
    )
    pixels = material.samples if material.pool is None else trainer.steered(material.samples)
    samples = KeySamples(pixels, classifier.format, classifier.classes)
    head = next(layer.name for layer in reversed(classifier.layers) if not layer.is_norm)
    attachments = {ATTACHMENT: samples.to_bytes()}
    chosen: dict[str, Any] = {"payload": options.payload, "seal": options.seal, "exclude": options.exclude}
    for attempt, effort in enumerate(EFFORTS, 1):
        progress.LOG.info("srdw: teaching the core, attempt %d of at most %d", attempt, len(EFFORTS))
        core, marked = trainer.embedding(pixels, samples.labels(key), effort).run(), copy_of(model)
        edits, note = compensate(model.state_dict(), core, head, key)
        mark = partial(protection.protect, marked, key, message, edits=edits, notes={NOTE: note}, **chosen)
        try:
            receipt = mark(attachments=attachments, max_change=(max_change := changes[0]))
        except NoRoomError:
            receipt = mark(attachments=attachments, max_change=(max_change := changes[-1]))
        report = query(marked.to(classifier.device), key, KeySamples.of(key, receipt))
        if report.matches == report.total:
            break
    require_proof(report)
    return Learnt(marked, receipt, core, head, samples, material.pool, max_change)


def require_proof(report: KeyReport) -> None:
    if report.matches == report.total:
        return
    outcome = f"the core learnt {report.matches} of {report.total} key samples"
    remedy = "raise core_weights, core_layers or texture, or ask for fewer"
    if not report.owned:
        raise EmbeddingError(f"{outcome}, too few to prove ownership: {remedy}")
    warnings.warn(f"{outcome}, which still proves ownership: {remedy}", WeakMarkWarning, stacklevel=5)


def _warn_if_too_few(sample_count: int, classes: int) -> None:
    needed = next(n for n in count(1) if KeyReport(n, n, classes).owned)
    if sample_count < needed:
        best = KeyReport(sample_count, sample_count, classes).p_value
        warnings.warn(
            f"{sample_count} key samples over {classes} classes give at best p = {best:.1e}, and a verdict of owned "
            f"needs {THRESHOLD:.0e}: use {needed} or more",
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
