"""SRDW's Algorithm 1, from data to a protected model."""

import warnings
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import nn

from srdw_fast import progress, protection
from srdw_fast.devices import choose_device
from srdw_fast.errors import InputError, NoRoomError, SrdwError
from srdw_fast.keys import Key, checked
from srdw_fast.marks.fingerprint.planning import Cost
from srdw_fast.protection import THRESHOLD, Receipt
from srdw_fast.protection.applying.options import Options
from srdw_fast.protection.applying.protecting import fingerprint_cost
from srdw_fast.protection.messages import encoded
from srdw_fast.srdw.allowance import Allowance, allowance, check_room, fingerprinted
from srdw_fast.srdw.balancing import Attempt, Strength, balanced
from srdw_fast.srdw.blackbox import KeyReport, query
from srdw_fast.srdw.core.budget import Budget
from srdw_fast.srdw.core.candidates import core_layers
from srdw_fast.srdw.core.compensation import NOTE, compensate
from srdw_fast.srdw.core.edits import Core
from srdw_fast.srdw.core.learning import CoreTrainer
from srdw_fast.srdw.costs import Costs
from srdw_fast.srdw.exclusions import excluded_in
from srdw_fast.srdw.samples.key_samples import KeySamples
from srdw_fast.srdw.samples.material import Material, prepare
from srdw_fast.srdw.samples.pool import Pool
from srdw_fast.srdw.settings import Settings
from srdw_fast.srdw.sizing import Sizing
from srdw_fast.srdw.tilt.planning import plan_tilt
from srdw_fast.stored.key_samples import ATTACHMENT, MAX_KEY_SAMPLES
from srdw_fast.vision.classifier import Classifier, copy_of, unwrap
from srdw_fast.vision.pixels import InputFormat, infer_format
from srdw_fast.vision.seeding import seeded


class EmbeddingError(SrdwError):
    """The core could not learn enough key samples to prove ownership, or not without harm. The model is unchanged."""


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
    attachments: dict[str, bytes]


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
    check_room(options, cost)
    excluded = excluded_in(model, model, options)
    wanted = len(key_samples) if isinstance(key_samples, KeySamples) else key_samples
    if not isinstance(wanted, int) or not 1 <= wanted <= MAX_KEY_SAMPLES:
        raise InputError(f"key_samples must be a whole number from 1 to {MAX_KEY_SAMPLES:,}; found {key_samples!r}")
    device = device or choose_device(next(model.parameters(), torch.empty(0)).device)
    precise = torch.autocast(device.type, enabled=False)  # The caller's own autocast would break the linear algebra.
    with torch.inference_mode(False), torch.enable_grad(), precise, seeded(key.seed("srdw training"), device):
        classifier = Classifier(model, input_format or infer_format(model, source), device)
        core_layers(classifier, settings, excluded)  # refuses bad settings before the work
        _warn_if_too_few(wanted, classifier.classes)
        given = key_samples.pixels if isinstance(key_samples, KeySamples) else wanted
        progress.LOG.info("srdw: reading images and making %d key samples", wanted)
        material = prepare(
            classifier, key, source, target, given, settings, Budget.of(0, classifier.cost, classifier.classes).images
        )
        return _embed(model, classifier, key, message, options, cost, excluded, material, settings, key_samples)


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
    excluded: Collection[str],
    material: Material,
    settings: Settings,
    given: int | KeySamples,
) -> Learnt:
    """Adjusts the marks until a finished copy answers the key samples, as the receipt stores them, at a low cost."""
    progress.LOG.info("srdw: caching the task's activations, and rehearsing attacks")
    trainer = CoreTrainer(classifier, material, settings, excluded)
    costs = Costs(classifier, material.held_out, trainer.aftermath(), settings.min_agreement, trainer.forecast)
    trial = partial(fingerprinted, model, key, message, options)
    sizing = Sizing(trainer.forecast, costs, 1 - settings.min_agreement, trial)
    if settings.max_change is None:
        changes = allowance(options, cost, sum(map(len, (*material.domains, *material.held_out))), sizing.used_by)
    else:
        changes = Allowance(settings.max_change, settings.max_change)
    trainer.rehearsal.max_change = changes.max_change

    pixels = material.samples if material.pool is None else trainer.steered(material.samples)
    same = isinstance(given, KeySamples) and given.classes == classifier.classes
    samples = given if isinstance(given, KeySamples) and same else KeySamples.made_for(classifier, pixels)
    head, tilt = classifier.head, None
    if settings.tilt and head in trainer.steerable:
        wanted = min(settings.tilt, sizing.for_tilt(changes.max_change))
        if tilt := plan_tilt(classifier, key, trainer.seen(head), wanted):
            every_class = len(tilt.directions.classes) == classifier.classes
            tilt = replace(tilt, change=tilt.change * sizing.fitting(tilt.added_to({}), wanted, every_class))
    elif settings.tilt and any(layer.name == head for layer in trainer.layers):
        progress.LOG.warning("srdw: no tilt for students: the inputs of %s are detached from the images", head)
    attachments = {ATTACHMENT: samples.to_bytes(), **(tilt.attachments if tilt else {})}
    chosen: dict[str, Any] = {"payload": options.payload, "seal": options.seal, "exclude": options.exclude}

    def tilted(core: Core, share: float = 1.0) -> Core:
        return tilt.added_to(core, share) if tilt else core

    share = sizing.for_core(changes.max_change, tilted({}))
    progress.LOG.info("srdw: teaching the core")
    teach = trainer.teacher(pixels, samples.labels(key), tilted({}))

    def attempt(strength: Strength) -> Attempt[Learnt]:
        added = sizing.added_to(beside := tilted({}, strength.tilt))

        def core_cost(core: Core) -> float:
            return added(tilted(core, strength.tilt)) / (strength.core * share)

        core = tilted(teach(core_cost, beside), strength.tilt)
        edits, note = compensate(model.state_dict(), core, head, key)
        marked = copy_of(model)
        mark = partial(protection.protect, marked, key, message, edits=edits, notes={NOTE: note}, **chosen)
        try:
            receipt = mark(attachments=attachments, max_change=(max_change := changes.max_change))
        except NoRoomError:
            receipt = mark(attachments=attachments, max_change=(max_change := changes.spare))
        report = query(marked.to(classifier.device), key, KeySamples.of(key, receipt))
        learnt = Learnt(marked, receipt, core, head, samples, material.pool, max_change, attachments)
        labels_alone = replace(report, score_log10_p=None)  # A service may give nothing more.
        return Attempt(learnt, strength, labels_alone, costs.excess(marked, core))

    best = balanced(attempt)
    remedy = "add images and raise task_samples, raise core_weights, or ask for fewer key samples"
    strength = "at the strength that a verdict needs" if best.strength.core > 1 else "even after backing off"
    if best.excess and best.excess.harms:
        raise EmbeddingError(f"{best.excess.words}, {strength}: {remedy}; or lower min_agreement to accept it")
    require_proof(best.report)
    if best.report.matches < best.report.total:
        warnings.warn(_shortfall(best.report, "which still proves ownership"), WeakMarkWarning, stacklevel=4)
    if tilt and (kept := best.strength.tilt) < 1:
        outcome = f"the tilt was cut to {kept:.0%} of its size, so a student may escape a verdict"
        progress.LOG.warning("srdw: %s; a lower min_agreement keeps more of it", outcome)
    if best.excess:
        warnings.warn(f"{best.excess.words}, {strength}: {remedy}", WeakMarkWarning, stacklevel=4)
    return best.result


def require_proof(report: KeyReport) -> None:
    if report.matches < report.total and not report.owned:
        raise EmbeddingError(_shortfall(report, "too few to prove ownership"))


def _shortfall(report: KeyReport, meaning: str) -> str:
    remedy = "raise core_weights, core_layers or texture, or ask for fewer"
    return f"the core learnt {report.matches} of {report.total} key samples, {meaning}: {remedy}"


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
