"""Shares the predictions that may change among the fingerprint, the tilt and the core, in that order."""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn

from srdw_fast import progress
from srdw_fast.srdw.core.edits import Core
from srdw_fast.srdw.core.forecast import Forecast
from srdw_fast.srdw.costs import USUAL_CHANGES, Costs

SPARE, DOUBT = 0.15, 6.0
"""The marks are sized for less than the limit: by this share, and by this over the root of the held-out images."""
LEAST_SHARE = 0.45
"""Of that aim, what the core and the tilt each get however much the fingerprint takes."""
TOO_LOW, TOO_HIGH, MOST_RAISE = 0.8, 1.1, 2.0
"""Against the tilt's share."""


class Sizing:
    """Shifts that are unrelated add in their squares, and so do the shares of predictions that they change."""

    def __init__(
        self, forecast: Forecast, costs: Costs, allowed: float, fingerprinted: Callable[[float], nn.Module | None]
    ) -> None:
        """`fingerprinted` gives a copy that bears the fingerprint alone, at a `max_change`, if that fits."""
        self._forecast, self._allowed = forecast, allowed
        self._aim = allowed / (1 + SPARE + DOUBT / math.sqrt(min(map(len, forecast.logits))))

        @cache
        def shifts(max_change: float) -> list[Tensor] | None:
            trial = fingerprinted(max_change)
            return None if trial is None else costs.shifts(trial)

        self._shifts = shifts

    def used_by(self, max_change: float, wary: bool) -> float:
        """The share of the allowed changes that a fingerprint takes. A strict limit must not cost the message."""
        shifts = self._shifts(max_change)
        return math.inf if shifts is None else self._forecast.changes(shifts, wary) / max(self._allowed, USUAL_CHANGES)

    def for_tilt(self, max_change: float) -> float:
        return self._left(self._fingerprint(max_change), LEAST_SHARE * self._aim)

    def fitting(self, tilt: Core, share: float, every_class: bool) -> float:
        """The multiple that brings the tilt near its share on the held-out images, since it was planned on few others.

        A tilt of only some classes is never raised, for they would bear all of that share.
        """
        found = self._changed_by(tilt) / share
        if every_class and 0 < found < TOO_LOW:
            return min(1 / found, MOST_RAISE)
        return TOO_HIGH / max(found, TOO_HIGH)

    def for_core(self, max_change: float, tilt: Core) -> float:
        taken = self._fingerprint(max_change), self._changed_by(tilt)
        shares = (
            "the fingerprint should change %.2f%% of predictions and the tilt %.2f%%, and the core may change %.2f%%"
        )
        progress.LOG.info("srdw: " + shares, *(100 * share for share in (*taken, self._left(*taken))))
        return self._left(*taken)

    def added_to(self, tilt: Core) -> Callable[[Core], float]:
        """From a tilted core to what the core changes. The tilt magnifies a core's effect on the head's inputs."""
        tilted = self._forecast.shifts(tilt)

        def changes(both: Core) -> float:
            return self._forecast.changes([*map(torch.sub, self._forecast.shifts(both), tilted)])

        return changes

    def _changed_by(self, core: Core) -> float:
        return self._forecast.changes(self._forecast.shifts(core))

    def _fingerprint(self, max_change: float) -> float:
        shifts = self._shifts(max_change)
        return 0.0 if shifts is None else self._forecast.changes(shifts)

    def _left(self, *taken: float) -> float:
        return math.sqrt(max(self._aim**2 - math.hypot(*taken) ** 2, (LEAST_SHARE * self._aim) ** 2))
