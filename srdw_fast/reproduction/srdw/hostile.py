"""The attacks on a trial's marked models (the paper's section 6.2, and more), each beside an unmarked control."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from srdw_fast import attacks, protection
from srdw_fast.reproduction.srdw.jobs import Job
from srdw_fast.reproduction.srdw.measuring import suspect
from srdw_fast.reproduction.srdw.scales import FINE_TUNING_SHARE, HARD_SHARE
from srdw_fast.reproduction.srdw.trial import Marked, Trial
from srdw_fast.srdw.core.products import Products
from srdw_fast.transfer import Schedule
from srdw_fast.vision.classifier import Classifier, copy_of

FINE_TUNING_ROUNDS, OVERWRITING_ROUNDS = 4, 2
PRUNING_RATES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
THIEF_SEED = 1000
IDLE_IMAGES, IDLE_SHARE = 1000, 0.01
ATTACKS = (
    *("none", "fine-tuning", "pruning", "overwriting", "overwriting without decoys"),
    *("source model", "thief's DANN", "thief's MDDA", "thief's RFA"),
    *("hard fine-tuning", "bfloat16", "int8", "int4", "10% weight noise", "batch-norm folding"),
    *("batch-norm recalibration", "JPEG 75", "resize to 75%", "new head", "permutation", "average of 2 copies"),
    *("idle units cut out", "distillation"),
)
"""In the order of the report."""
LATER_CHANGES = ("batch-norm recalibration", "fine-tuning", "hard fine-tuning")
"""What an owner or a licensee does too. A marked model should come out of these as well as an unmarked one."""

Change = Callable[[nn.Module], nn.Module]


def fine_tuning(trial: Trial, number: int) -> Change:
    return attacks.FineTune(trial.validation, trial.recipe.fine_tuning(FINE_TUNING_SHARE, 1, THIEF_SEED + number))


def distillation(trial: Trial) -> Change:
    """Into the target's network as it was before any training here, on the thief's unlabelled copy of both domains."""
    schedule = trial.recipe.transfer if trial.case.method == "skd" else trial.recipe.source
    return attacks.Distil(trial.both.unlabelled(), trial.target_network(), replace(schedule, seed=THIEF_SEED))


def attack_jobs(trial: Trial, control: bool) -> Iterator[Job]:
    """With `control`, the same attacks on the unmarked models, which are then asked for the same marks."""

    def job(attack: str, setting: float, marked: Callable[[], Marked], change: Change) -> Job:
        def measure() -> dict:
            return suspect(trial, change(marked().unmarked if control else marked().model), marked())

        return Job("control" if control else "attack", attack, setting, measure)

    def source() -> Marked:
        return trial.marked_source

    def target() -> Marked:
        return trial.marked_target

    def rounds(attack: str, count: int, step: Callable[[int], Change]) -> Iterator[Job]:
        @cache
        def after(number: int, model: nn.Module) -> nn.Module:
            return step(number)(after(number - 1, model)) if number else model

        return (job(attack, number, target, partial(after, number)) for number in range(1, count + 1))

    yield job("none", 0, target, lambda model: model)
    yield from rounds("fine-tuning", FINE_TUNING_ROUNDS, partial(fine_tuning, trial))
    yield from (job("pruning", rate, target, attacks.Prune(rate)) for rate in PRUNING_RATES)
    thorough = trial.seed in trial.scale.sweep_seeds and not control
    yield from rounds("overwriting", OVERWRITING_ROUNDS if thorough else 1, partial(_overwriting, trial))
    if thorough and trial.case.method != "rfa":  # ResNet-50 is given no decoys, so there the two are the same.
        yield job("overwriting without decoys", 0, target, lambda model: _overwriting(trial, 1, locality=0.0)(model))
    yield job("source model", 0, source, lambda model: model)
    for method in ("dann", "mdda", "rfa"):
        yield job(f"thief's {method.upper()}", 0, source, partial(_adapting, trial, method))
    for name, make in _others(trial, control).items():
        yield job(name, 0, target, lambda model, make=make: make()(model))  # type: ignore[misc]


def _overwriting(trial: Trial, number: int, **changes: Any) -> Change:
    data, settings = (trial.source.train, trial.unlabelled), replace(trial.recipe.settings, **changes)
    return attacks.Overwrite(trial.key_of(f"thief {number}"), *data, settings=settings)


def _adapting(trial: Trial, method: str, model: nn.Module) -> nn.Module:
    schedule = replace(trial.recipe.thief or trial.recipe.transfer, seed=THIEF_SEED)
    teacher = trial.teacher() if method == "rfa" else None
    return attacks.Adapt(method, trial.source.train, trial.unlabelled, schedule, teacher)(model)


def _without_idle_units(trial: Trial, model: nn.Module) -> nn.Module:
    """A thief who knows the method: the last layers no longer listen to units that his images hardly switch on."""
    classifier = Classifier(copy_of(model), trial.test.format, trial.device)
    weights = [classifier.model.get_parameter(layer.name) for layer in classifier.layers if not layer.is_norm][-3:]
    firing: list[list[Tensor]] = []
    for batch in trial.validation.pixels[:IDLE_IMAGES].split(classifier.batch_size):
        with Products(weights) as spy:
            classifier.logits(batch)
        firing.append([(call.inputs != 0).view(*call.inputs.shape[:2], -1).any(2) for call in spy.calls])
    for weight, shown in zip(weights, zip(*firing, strict=True), strict=True):
        weight.data[:, torch.cat(shown).float().mean(0) < IDLE_SHARE] = 0
    return classifier.model


def _others(trial: Trial, control: bool) -> dict[str, Callable[[], Change]]:
    """Made only when they are run, since that reads the data."""

    def preprocessing(**settings: float) -> Change:
        return attacks.Preprocess(input_format=trial.test.format, **settings)  # type: ignore[arg-type]

    def head() -> Change:
        steps = FINE_TUNING_ROUNDS * trial.recipe.fine_tuning_steps
        return attacks.NewHead(data=trial.validation, schedule=Schedule(steps=steps, batch=32, rate=2e-2))

    found: dict[str, Callable[[], Change]] = {
        "hard fine-tuning": lambda: attacks.FineTune(
            trial.validation, trial.recipe.fine_tuning(HARD_SHARE, FINE_TUNING_ROUNDS, THIEF_SEED)
        ),
        "bfloat16": lambda: attacks.Cast("bfloat16"),
        "int8": lambda: attacks.Quantise(8),
        "int4": lambda: attacks.Quantise(4),
        "10% weight noise": lambda: attacks.Noise(0.1),
        "JPEG 75": lambda: preprocessing(jpeg=75),
        "resize to 75%": lambda: preprocessing(resize=0.75),
        "new head": head,
        "permutation": lambda: attacks.Permute(
            example=trial.test.format.to_input(trial.test.pixels[:2].to(trial.device))
        ),
        "average of 2 copies": lambda: attacks.Average([_sibling(trial, control)]),
        "idle units cut out": lambda: partial(_without_idle_units, trial),
        "distillation": partial(distillation, trial),
    }
    if trial.case.method != "skd":  # The student has no batch norm.
        found["batch-norm folding"] = attacks.FoldBatchNorm
        found["batch-norm recalibration"] = lambda: attacks.RecalibrateBatchNorm(trial.validation.unlabelled())
    return found


def _sibling(trial: Trial, control: bool) -> nn.Module:
    """Another licensee's copy, with the same core."""
    marked = trial.marked_target
    if control:
        return marked.unmarked
    copy, contents = copy_of(marked.unmarked), marked.receipt.open(trial.key)
    state = marked.model.state_dict()
    edits = [replace(old, values=state[old.tensor].cpu().take(old.indices)) for old in contents.edits]
    protection.protect(copy, trial.key, "Globex", edits=edits, max_change=contents.record.max_change)
    return copy
