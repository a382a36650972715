"""Whose copy a service runs."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from srdw_fast.errors import InputError
from srdw_fast.files import PathLike
from srdw_fast.forensics.answers import reading
from srdw_fast.forensics.answers.arrangement import arrangements
from srdw_fast.forensics.answers.derivatives import Bins, Original
from srdw_fast.forensics.answers.rounding import roundings
from srdw_fast.forensics.answers.verdicts import AnswerTrace, Stage, judge
from srdw_fast.forensics.archive import Archive
from srdw_fast.forensics.decoding import Decoder, licensees_in
from srdw_fast.forensics.examining import verify
from srdw_fast.keys import Key, checked
from srdw_fast.marks import chance, codes
from srdw_fast.marks.fingerprint import pattern
from srdw_fast.protection.report import convinces
from srdw_fast.stored.sketch import Known


def trace_answers(
    original: Any, key: Key, ledger: PathLike | Iterable[str], batches: Iterable[Any], *, quantised: Any = None
) -> AnswerTrace:
    """Names the licensee whose copy gave some answers. `original` is the unmarked module, and is left as it was.

    `batches` yields (inputs, answers), where the answers are what the suspect gave for `original(inputs)`: all scores,
    probabilities or embeddings; the (values, indices) of its top few; or whole numbers for its labels or sampled
    tokens. NaN or a negative index is no answer. The inputs must have been chosen without the key.
    `quantised` is the original, in memory or on disk, quantised as you guess that the suspect is. If the guess is
    right, a suspect in 4 or 5 bits needs far fewer answers.
    """
    decoder = Decoder(checked(key), licensees_in(ledger, key))
    stages, notes = readings(original, key, _issued(ledger, key), batches, quantised)
    if not (every := list(stages)):
        raise InputError("there are no answers: `batches` was empty or used up, or held only gaps")
    if quantised is not None and not every[-1].rounds_alike:
        notes.append(
            "the answers do not show the quantised original's rounding: the suspect may be quantised another way"
        )
    return judge(every, notes, decoder, key)


def readings(
    module: Any, key: Key, issued: Sequence[Mapping[int, Known]], batches: Iterable[Any], quantised: Any = None
) -> tuple[Iterator[Stage], list[str]]:
    """The readings, and notes on them."""
    with torch.inference_mode(False):
        original = Original(module)
        found = arrangements(original.module, original.tensors, issued)
        ways = [Bins(original, way, key) for way in found]
    if not ways:
        raise InputError("the original has no matrix large enough for a fingerprint, so its answers bear no mark")
    pilot = codes.pilot(key, "fingerprint")
    if any(convinces(chance.correlation(way.unmarked[pattern.PILOT], pilot)[1]) for way in ways):
        raise InputError(
            "the original bears this key's mark: give the unmarked model, which `restore` makes from a copy"
        )
    if quantised is not None and verify(quantised, key).owned:  # its code would enter the reading
        raise InputError("the quantised original bears this key's mark: quantise the unmarked model")
    held, wanted = max(map(len, found)), max(map(len, issued), default=0)
    notes = (
        [f"the original holds only {held:,} of the {wanted:,} matrices that were marked"] if 2 * held < wanted else []
    )
    rounded = {} if quantised is None else roundings(original.tensors, found[0], quantised)
    return reading.read(original, ways, batches, rounded), notes


def _issued(ledger: PathLike | Iterable[str], key: Key) -> list[Mapping[int, Known]]:
    if not isinstance(ledger, str | os.PathLike):
        return []
    return [contents.reference.matrices for contents in Archive(Path(ledger), key).any_receipt().values()]
