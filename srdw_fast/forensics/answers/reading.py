"""The fingerprint's bins, read from answers.

A copy's outputs differ from the original's by about J x steps, where J is the original's Jacobian. The reading is
J's transpose applied to that difference. It uses the key's pattern, but never the pilot or a code: so an innocent's
signs are independent of it, however the suspect was made, and the bounds of a reading of the weights hold for it too.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import partial
from typing import Any

import numpy as np
import torch

from srdw_fast import progress
from srdw_fast.errors import InputError
from srdw_fast.forensics.answers.batches import Batch
from srdw_fast.forensics.answers.choices import Choices
from srdw_fast.forensics.answers.derivatives import Bins, Original
from srdw_fast.forensics.answers.heads import Heads
from srdw_fast.forensics.answers.rounding import Rounding
from srdw_fast.forensics.answers.scores import Scores
from srdw_fast.forensics.answers.verdicts import Stage
from srdw_fast.marks import codes
from srdw_fast.marks.fingerprint.planning import TARGETS
from srdw_fast.ops.fingerprint import BINS

_GROUP = 16  # smaller batches are fitted together, until they hold so many answers
_LEAST_SHARE = 0.2  # a way of rounding that shows less in the answers is not tried again
_BORNE_OUT = 0.6  # the share from which a service is taken to round as the quantised original does
_SIZES = np.repeat(TARGETS, codes.LENGTH)  # how far each bin is expected to have moved, whichever way

Run = Callable[[Any], Any]


class Reader:
    """Adds up the evidence under one arrangement.

    Each group's answers are first cleared of changes that are known up to a factor: the part of the mark that cancels
    the original's own reading; the steps that the earlier groups suggest; and a quantised service's rounding, as far as
    it is the same in every copy. So what the inputs have in common counts once, and each group adds what is new. That
    whitens the reading without forming J.
    """

    def __init__(self, bins: Bins, heads: Heads, roundings: Mapping[int, Rounding]) -> None:
        self._bins, self._heads, self._sums = bins, heads, np.zeros(BINS)
        self._scores, self._choices, self._roundings = Scores(), Choices(), roundings
        in_int8: list[Run] = [partial(bins.rounded, by_row=by_row) for by_row in (True, False) if bins.unmoved]
        self._guesses: list[Run] = [partial(bins.quantised, roundings=roundings)] if roundings else in_int8
        self._seen: list[list[float]] = [[] for _ in self._guesses]  # each one's share in each group

    @property
    def reading(self) -> np.ndarray:
        """With an RMS of 1, unless there is no evidence at all."""
        weighed = self._sums * _SIZES
        return weighed / (np.sqrt(np.square(weighed).mean()) or 1)

    @property
    def followed(self) -> Mapping[int, Rounding]:
        """The quantised original's roundings, while the answers bear them out."""
        return self._roundings if self._roundings and np.mean(self._seen[0] or 0) > _BORNE_OUT else {}

    def add(self, group: list[Batch]) -> None:
        first, outputs = group[0], torch.cat([batch.outputs.detach().cpu() for batch in group]).double()
        runs = [run if not first.chosen or self._choices.is_sharp else None for run in self._runs()]
        columns = [outputs]
        for run in runs:
            moved = torch.cat([batch.beside(run(batch.inputs)).cpu() for batch in group]) if run else outputs
            columns.append(moved - outputs)
        values = torch.cat([batch.values for batch in group])
        if first.chosen:
            misfit = self._choices.misfit(values, torch.stack(columns))
        else:
            picked = [batch.columns for batch in group if batch.columns is not None]
            axes = self._heads.axes(first.width, torch.cat(picked) if picked else None)
            misfit = self._scores.misfit(values, torch.stack(columns), first.dense, axes)
        shares = (self._choices if first.chosen else self._scores).shares[2:]
        for seen, run, share in zip(self._seen, runs[2:], shares, strict=False):
            seen += [share] if run else []
        if (size := float(misfit.abs().max())) > 0:
            for batch, own in zip(group, misfit.split([batch.count for batch in group]), strict=True):
                self._sums += size * self._bins.gradient(batch.outputs, own / size, self.followed)

    def _runs(self) -> Iterator[Run | None]:
        """What gives the outputs under each known change, or None for one that is of no use now."""
        for direction in (self._bins.unmarked, self.reading * _SIZES):
            yield partial(self._bins.nudged, direction=direction, roundings=self.followed) if direction.any() else None
        for guess, seen in zip(self._guesses, self._seen, strict=True):
            yield guess if not seen or np.mean(seen) > _LEAST_SHARE else None


def read(
    original: Original, ways: list[Bins], batches: Iterable[Any], roundings: Mapping[int, Rounding]
) -> Iterator[Stage]:
    """The readings after each group of answers."""
    heads = Heads(original.tensors.values())
    readers, count = [Reader(bins, heads, roundings) for bins in ways], 0
    for group in _groups(original, batches):
        with torch.inference_mode(False), torch.no_grad():
            for reader in readers:
                reader.add(group)
        count += sum(batch.count for batch in group)
        group.clear()  # lets the activations go before the next forward pass
        yield Stage(count, [reader.reading for reader in readers], any(reader.followed for reader in readers))


def _groups(original: Original, batches: Iterable[Any]) -> Iterator[list[Batch]]:
    group: list[Batch] = []
    with progress.steps("read answers", len(batches) if isinstance(batches, Sized) else 0, "batch") as step:
        for pair in batches:
            step("")
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise InputError(f"each batch must be a pair of inputs and answers, not {type(pair).__name__}")
            with torch.inference_mode(False), torch.enable_grad():
                batch = Batch(pair[0], pair[1], original(pair[0]))
            if not batch.outputs.requires_grad:
                raise InputError(
                    "the original's outputs have no gradient: its forward must not detach them or use no_grad"
                )
            if group and group[0].kind != batch.kind:
                yield group
            group += [batch] if batch.count else []
            del batch
            if sum(one.count for one in group) >= _GROUP:
                yield group
    if group:
        yield group
