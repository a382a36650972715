"""The fingerprint's bins, read from answers.

A copy's outputs differ from the original's by about J x steps, where J is the original's Jacobian. The reading is
J's transpose applied to that difference. It uses the key's pattern, but never the pilot or a code: so an innocent's
signs are independent of it, however the suspect was made, and the bounds of a reading of the weights hold for it too.
"""

from collections.abc import Callable, Iterable, Iterator, Sized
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
from srdw_fast.forensics.answers.scores import Scores
from srdw_fast.forensics.answers.verdicts import Stage
from srdw_fast.marks import codes
from srdw_fast.marks.fingerprint.planning import TARGETS
from srdw_fast.ops.fingerprint import BINS

_GROUP = 16  # smaller batches are fitted together, until they hold so many answers
_LEAST_SHARE = 0.2  # a way of rounding that shows less in the answers is not tried again
_SIZES = np.repeat(TARGETS, codes.LENGTH)  # how far each bin is expected to have moved, whichever way


class Reader:
    """Adds up the evidence under one arrangement.

    Each group's answers are first cleared of changes that are known up to a factor: the part of the mark that cancels
    the original's own reading; the steps that the earlier groups suggest; and, for a service in int8, the rounding of
    the small matrices, which makes most of its noise. So what the inputs have in common counts once, and each group
    adds what is new. That whitens the reading without forming J.
    """

    def __init__(self, bins: Bins, heads: Heads) -> None:
        self._bins, self._heads, self._sums = bins, heads, np.zeros(BINS)
        self._scores, self._choices = Scores(), Choices()
        self._roundings = {by_row: list[float]() for by_row in (True, False) if bins.unmoved}  # the shares seen of each

    @property
    def reading(self) -> np.ndarray:
        """With an RMS of 1, unless there is no evidence at all."""
        weighed = self._sums * _SIZES
        return weighed / (np.sqrt(np.square(weighed).mean()) or 1)

    def add(self, group: list[Batch]) -> None:
        outputs = torch.cat([batch.outputs.detach().cpu() for batch in group]).double()
        columns = [outputs]
        for run in self._runs():
            moved = torch.cat([batch.beside(run(batch.inputs)).cpu() for batch in group]) if run else outputs
            columns.append(moved - outputs)
        first, values = group[0], torch.cat([batch.values for batch in group])
        if first.chosen:
            misfit = self._choices.misfit(values, torch.stack(columns))
        else:
            picked = [batch.columns for batch in group if batch.columns is not None]
            axes = self._heads.axes(first.width, torch.cat(picked) if picked else None)
            misfit = self._scores.misfit(values, torch.stack(columns), first.dense, axes)
        shares = (self._choices if first.chosen else self._scores).shares[2:]
        for seen, share in zip(self._roundings.values(), shares, strict=False):
            seen.append(share)
        if (size := float(misfit.abs().max())) > 0:
            for batch, own in zip(group, misfit.split([batch.count for batch in group]), strict=True):
                self._sums += size * self._bins.gradient(batch.outputs, own / size)

    def _runs(self) -> Iterator[Callable[[Any], Any] | None]:
        """What gives the outputs under each known change, or None for one that is of no use now."""
        for direction in (self._bins.unmarked, self.reading * _SIZES):
            yield partial(self._bins.nudged, direction=direction) if direction.any() else None
        for by_row, seen in self._roundings.items():
            yield partial(self._bins.rounded, by_row=by_row) if not seen or np.mean(seen) > _LEAST_SHARE else None


def read(original: Original, ways: list[Bins], batches: Iterable[Any]) -> Iterator[Stage]:
    """The readings after each group of answers."""
    heads = Heads(original.tensors.values())
    readers, count = [Reader(bins, heads) for bins in ways], 0
    for group in _groups(original, batches):
        with torch.inference_mode(False), torch.no_grad():
            for reader in readers:
                reader.add(group)
        count += sum(batch.count for batch in group)
        group.clear()  # lets the activations go before the next forward pass
        yield Stage(count, [reader.reading for reader in readers])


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
