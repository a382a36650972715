"""What is noted of a model: its accuracy, and what is left of each mark."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from srdw_fast import protection, srdw
from srdw_fast.errors import RestoreError
from srdw_fast.forensics.examining import verify
from srdw_fast.reproduction.srdw.trial import MESSAGE, Marked, Trial
from srdw_fast.reproduction.store import Row
from srdw_fast.vision.classifier import Classifier, copy_of


def answers(trial: Trial, model: nn.Module) -> Tensor:
    """On the target's test images."""
    return Classifier(model, trial.test.format, trial.device).predict(trial.test.pixels)


def accuracy(trial: Trial, model: nn.Module, fast: bool = False) -> float:
    return Classifier(model, trial.test.format, trial.device).accuracy(trial.test, fast)


def suspect(trial: Trial, model: nn.Module, marked: Marked) -> Row:
    """The fingerprint is read with the key alone, and if that gives no message, with the receipt and the original."""
    samples, alone = srdw.verify(model, trial.key, marked.receipt), verify(model, trial.key)
    aided = alone
    if alone.message != MESSAGE and model is not marked.unmarked:
        aided = verify(model, trial.key, marked.receipt, marked.unmarked)
    return {
        "accuracy": accuracy(trial, model, fast=True),
        "matches": samples.matches,
        "keys": samples.total,
        "log10_p": samples.log10_p,
        "weights_owned": alone.owned,
        "message": alone.message == MESSAGE,
        "message_aided": aided.message == MESSAGE,
    }


def fidelity(trial: Trial, marked: Marked) -> Row:
    """In float32. `noise` is the standard error of the accuracy lost, paired by image."""
    before, after = (answers(trial, model) for model in (marked.unmarked, marked.model))
    right_before, right_after = ((found == trial.test.labels).double() for found in (before, after))
    samples, core = srdw.verify(marked.model, trial.key, marked.receipt), marked.receipt.open(trial.key).edits
    return {
        "before": float(right_before.mean()),
        "after": float(right_after.mean()),
        "noise": float((right_before - right_after).std()) / len(before) ** 0.5,
        "unchanged": float((before == after).double().mean()),
        "matches": samples.matches,
        "keys": samples.total,
        "core": sum(len(edit.indices) for edit in core) / sum(p.numel() for p in marked.model.parameters()),
    }


def reversibility(trial: Trial, model: nn.Module, marked: Marked) -> Row:
    """Whether the core alone, and the whole model, come back bit for bit."""
    original, edits = marked.unmarked.state_dict(), marked.receipt.open(trial.key).edits

    def restored(restore: Callable[..., object]) -> dict[str, Tensor] | None:
        copy = copy_of(model)
        try:
            restore(copy, trial.key, marked.receipt)
        except RestoreError:
            return None
        return copy.state_dict()

    core, whole = restored(srdw.restore_core), restored(protection.restore)
    places = [(edit.tensor, edit.indices.to(trial.device)) for edit in edits]
    return {
        "core_restored": bool(core and all(torch.equal(core[n].take(at), original[n].take(at)) for n, at in places)),
        "restored": bool(whole and all(torch.equal(whole[name], tensor) for name, tensor in original.items())),
    }
