"""The paper's experiments on the owner's side: transfer, fidelity, capacity, integrity and the ablations."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from srdw_fast import attacks, protection, srdw
from srdw_fast.forensics.payloads import payload_error_rate, read_payload
from srdw_fast.reproduction.srdw import hostile
from srdw_fast.reproduction.srdw.jobs import Job
from srdw_fast.reproduction.srdw.measuring import accuracy, fidelity, reversibility, suspect
from srdw_fast.reproduction.srdw.reporting import paper
from srdw_fast.reproduction.srdw.trial import MESSAGE, Trial
from srdw_fast.reproduction.store import Row
from srdw_fast.vision.classifier import copy_of

ABLATION_SAMPLES = 30
THRESHOLDS = ((0.0, 0.4), (0.2, 0.6), (0.4, 0.8), (0.5, 0.9), (0.6, 1.0))
BATCH_NORM_SHARES, BATCH_NORM_PRUNING = (0.0, 0.25, 0.5, 1.0), (0.3, 0.6)
COMPENSATION_BYTES = (64, 512, 4096, 32_768, 131_072, 524_288)


def transfer_jobs(trial: Trial) -> Iterator[Job]:
    """Table 4, and the 40 key samples of Table 3."""

    def carried() -> Row:
        source, target = trial.marked_source, trial.marked_target
        return {
            **fidelity(trial, target),
            **reversibility(trial, target.model, target),
            "source_only": accuracy(trial, trial.source_only()),
            "marked_source": accuracy(trial, source.model),
            "embedded": srdw.verify(source.model, trial.key, source.receipt).matches,
            "carried": srdw.verify(target.model, trial.key, source.receipt).matches,
            "control": srdw.verify(target.unmarked, trial.key, source.receipt).matches,
        }

    yield Job("transfer", "carried", 0, carried)


def sweep_jobs(trial: Trial) -> Iterator[Job]:
    """Each marks the unmarked target model afresh."""

    def marked_with(count: int, **changes: Any) -> Row:
        return fidelity(trial, trial.protected(trial.target_model(), count, **changes))

    method, lesser = trial.case.method, "mdda" not in trial.scale.cases
    yield Job("integrity", "payload", 0, partial(_integrity, trial))
    yield from (Job("compensation", "bytes", size, partial(_compensation, trial, size)) for size in COMPENSATION_BYTES)
    if method == ("dann" if lesser else "mdda"):
        for pair in THRESHOLDS:
            yield Job("thresholds", str(pair), pair[0], partial(marked_with, ABLATION_SAMPLES, thresholds=pair))
    if method == "dann":
        yield from (Job("batch norm", "share", s, partial(_batch_norm, trial, s)) for s in BATCH_NORM_SHARES)
    yield from (Job("capacity", "keys", count, partial(marked_with, count)) for count in trial.scale.key_counts)


def _integrity(trial: Trial) -> Row:
    """Table 5. The attack is a round of fine-tuning."""
    bits = paper.PAYLOAD_BITS[trial.case.method]
    payload = np.random.default_rng(trial.seed).bytes(-(-bits // 8))
    marked = trial.protected(trial.target_model(), ABLATION_SAMPLES, payload)
    found = {"bits": bits, **fidelity(trial, marked)}
    for name, model in (("intact", marked.model), ("attacked", hostile.fine_tuning(trial, 1)(marked.model))):
        found[name] = {
            **reversibility(trial, model, marked),
            "payload": read_payload(model, trial.key) == payload,
            "bit_errors": payload_error_rate(model, trial.key, payload),
        }
    return found


def _compensation(trial: Trial, size: int) -> Row:
    """Fig. 10: the record is lengthened by bytes that do not compress. What finds no room stays in the receipt."""
    model, filler = copy_of(trial.target_model()), np.random.default_rng(trial.seed).bytes(size)
    receipt = protection.protect(model, trial.key, MESSAGE, notes={"filler": filler})
    return {"after": accuracy(trial, model), "hidden": not receipt.required}


def _batch_norm(trial: Trial, share: float) -> Row:
    """Fig. 12."""
    marked = trial.protected(trial.target_model(), batch_norm_share=share)
    pruned = {str(rate): suspect(trial, attacks.Prune(rate)(marked.model), marked) for rate in BATCH_NORM_PRUNING}
    return {**fidelity(trial, marked), "pruned": pruned}
