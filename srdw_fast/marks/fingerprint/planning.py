"""How hard to push the fingerprint's bins: as far as robustness needs, and no further than `max_change` allows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np

from srdw_fast.errors import InputError
from srdw_fast.keys import Key
from srdw_fast.marks import codes
from srdw_fast.marks.bearers.choosing import Bearers
from srdw_fast.marks.fingerprint import payloads
from srdw_fast.marks.fingerprint.pattern import MAX_STEP, MESSAGE, Reading
from srdw_fast.ops.fingerprint import BINS, STEP_BITS
from srdw_fast.stored.plan import Layer, Plan

MAX_CHANGE, MOST_CHANGE = 0.04, 0.3  # the default allowance, and its limit

# Pushes and targets are for the pilot, message and copy code, in units of an unmarked bin's spread.
# At full strength each bin is brought to its target, which also cancels the model's own contribution.
TARGETS = (1.0, 1.6, 0.6)
_FREE_CHANGE, _MOST_BOOST = 0.005, 4  # a very large model's targets are raised until they cost that much
# At the least, the pilot and copy code get a plain push, and only message bins that fall short of their target move.
_LEAN = (0.7, 0.7, 0.45)
# A model too small even for that goes without the message.
_LIGHT_PUSH = (1.0, 0.0, 0.6)
_LIGHT_SHARE, _LEAST_PUSH, _MOST_PUSH = 0.625, 0.55, 2.0  # the share is of the allowance

# Replacing an earlier mark cancels every bin, so that no trace of its codes is left, and lower targets then do.
_LEAST_REPLACING = 0.6

# Moving a bit pattern by a share of a binade changes the value by ln 2 times that share, on average.
_CHANGE_PER_STEP = math.log(2) / 2**STEP_BITS
_ROUNDS, _DAMPING, _TOLERANCE = 6, 0.8, 0.025
_RESERVE = 0.97  # of the allowance; the rest is for correcting bins that miss
_LEVELS = 24  # a payload's steps are rounded to this fraction of its spacing, which shortens the record


@dataclass(frozen=True)
class Cost:
    """The relative RMS change of the largest matrices that the message, and any payload, would cost.

    With a `max_change` of `least` they just fit. Robustness grows up to about `full`, and more is not used.
    Both are infinite if the model has no matrix that can bear a fingerprint.
    """

    least: float  # the smallest `max_change` with which they fit
    full: float  # the change at full strength


class _Lever:
    """Turns pushes of one pattern's bins into steps, and into the change that they cost."""

    def __init__(self, reading: Reading, bearers: Bearers) -> None:
        self.slots = {number: slot for number, slot in reading.slots.items() if number in bearers}
        self.spread = math.sqrt(sum(value * value for value in reading.sums.tolist()) / BINS)
        mass = sum(reading.masses[number] * slot.weight for number, slot in self.slots.items())
        self.works = bool(mass and self.spread)
        if self.works:
            self.own = reading.sums / self.spread
            self.steps_per_spread = self.spread * BINS / (mass * _CHANGE_PER_STEP)
            self._heaviest = max(slot.weight for slot in self.slots.values())

    def cost_of(self, mean_square: float) -> float:
        if not self.works:
            return math.inf
        return math.sqrt(mean_square) * self.steps_per_spread * self._heaviest * _CHANGE_PER_STEP

    def cost(self, pushes: np.ndarray) -> float:
        return self.cost_of(math.fsum(np.square(pushes).tolist()) / BINS)

    def limited(self, pushes: np.ndarray) -> np.ndarray:
        return pushes.clip(-MAX_STEP / self.steps_per_spread, MAX_STEP / self.steps_per_spread)

    def steps(self, pushes: np.ndarray, unit: int = 1) -> np.ndarray:
        most = MAX_STEP // unit
        return np.rint(pushes * self.steps_per_spread / unit).clip(-most, most).astype(np.int64) * unit


@dataclass(frozen=True)
class Aim:
    """How far each pattern's bins should move. The fingerprint's own pattern comes first, and then a payload's."""

    levers: list[_Lever]
    pushes: list[np.ndarray]
    grids: dict[int, str]
    max_change: float
    strength: float | None  # of the message and payload, from 0 for the least to 1 for full; None without the message
    exact: bool = False  # so that a few per cent of an earlier mark's codes do not stay behind, and name its licensee

    def plan(self, measure: Callable[[Plan], Sequence[np.ndarray]]) -> Plan:
        """The steps. `measure` gives each pattern's sums as they would be under a plan.

        Where few weights share a bin, or several patterns share the weights, bins miss their goals and are corrected.
        """
        pushes, plan = self.pushes, self._plan(self.pushes)
        close = self.strength == 1 and plan.change <= MAX_CHANGE and not plan.payload
        if self.strength is None or (close and not self.exact):
            return plan
        goals = [lever.own + push for lever, push in zip(self.levers, pushes, strict=True)]
        for _ in range(_ROUNDS):
            misses = [g - sums / lever.spread for g, sums, lever in zip(goals, measure(plan), self.levers, strict=True)]
            if max(math.fsum(np.square(miss).tolist()) for miss in misses) <= BINS * _TOLERANCE**2 * (not self.exact):
                break
            pushes = [lever.limited(p + _DAMPING * m) for lever, p, m in zip(self.levers, pushes, misses, strict=True)]
            plan = self._plan(pushes := _within(self.levers, pushes, self.max_change))
        return plan

    def _plan(self, pushes: list[np.ndarray]) -> Plan:
        first, *rest = self.levers
        unit = max(1, int(payloads.spacing(self.strength or 0) * rest[0].steps_per_spread / _LEVELS)) if rest else 1
        layers = tuple(Layer(lever.steps(p, unit), lever.slots) for lever, p in zip(rest, pushes[1:], strict=True))
        change = min(_cost(self.levers, pushes), self.max_change)
        return Plan(first.steps(pushes[0]), first.slots, self.grids, {}, self.strength is not None, change, layers)


def checked_change(change: float, name: str = "max_change") -> float:
    if isinstance(change, bool) or not isinstance(change, Real) or not 0 <= change <= MOST_CHANGE:
        raise InputError(f"{name} is a relative change from 0 to {MOST_CHANGE}, such as 0.04, not {change!r}")
    return float(change)


def cost(readings: Sequence[Reading], bearers: Bearers) -> Cost:
    """For the readings of the fingerprint's pattern and of a payload's. It is the mean over all messages."""
    return _expected([_Lever(reading, bearers) for reading in readings])


def aim(
    readings: Sequence[Reading],
    bearers: Bearers,
    key: Key,
    message: bytes,
    payload: bytes | None,
    max_change: float,
    replacing: bool = False,
    min_change: float = 0,
) -> Aim | None:
    """The strongest marks within the allowance, or None if the model is too small for any fingerprint.

    `replacing` says that the bins hold an earlier fingerprint under this key. `min_change` raises the targets.
    """
    levers = [_Lever(reading, bearers) for reading in readings]
    first, fits = levers[0], replacing or _expected(levers).least <= max_change
    if payload is not None and not fits:
        raise _refusal(levers, len(payload), max_change)
    if not first.works:
        return None
    grids = {number: bearers[number].grid.name for lever in levers for number in lever.slots}
    signs = np.concatenate(
        [codes.pilot(key, "fingerprint"), codes.encode(key, message), *codes.copy_codes(key, [message])]
    )
    if not fits:
        light = signs * np.repeat(_LIGHT_PUSH, codes.LENGTH)
        push = min(_LIGHT_SHARE * max_change / first.cost(light), _MOST_PUSH)
        return Aim(levers, [light * push], grids, max_change, None) if push >= _LEAST_PUSH else None

    targets, lean = signs * np.repeat(TARGETS, codes.LENGTH), np.repeat(_LEAN, codes.LENGTH)
    boost = min(max(_FREE_CHANGE / first.cost(targets), readings[0].boost), _MOST_BOOST)
    full = targets * max(boost, min_change / first.cost(targets)) - first.own
    lean[MESSAGE] = np.maximum(lean - signs * first.own, 0)[MESSAGE]
    least = _LEAST_REPLACING * targets - first.own if replacing else signs * lean
    phases = [] if payload is None else payloads.phases(key, payload)

    def pushes(strength: float) -> list[np.ndarray]:
        layers = (payloads.pushes(lever.own, own, strength) for lever, own in zip(levers[1:], phases, strict=True))
        return [strength * full + (1 - strength) * least, *layers]

    if replacing and (needed := _cost(levers, pushes(0)) / _RESERVE) > max_change:
        raise InputError(
            f"this model has changed since it was marked with this key, and replacing that mark does not fit within "
            f"max_change={max_change:g}: it needs {math.ceil(1000 * needed) / 1000}"
        )
    strength = 1.0
    if _cost(levers, pushes(strength)) > (_RESERVE if replacing else 1) * max_change:
        strength = 0.0
        for step in (0.5**power for power in range(1, 8)):
            strength += step * (_cost(levers, pushes(strength + step)) <= _RESERVE * max_change)
    return Aim(levers, _within(levers, pushes(strength), max_change), grids, max_change, strength, replacing)


def _cost(levers: Sequence[_Lever], pushes: Sequence[np.ndarray]) -> float:
    return math.hypot(*(lever.cost(push) for lever, push in zip(levers, pushes, strict=True)))


def _within(levers: Sequence[_Lever], pushes: list[np.ndarray], max_change: float) -> list[np.ndarray]:
    share = min(1.0, max_change / _cost(levers, pushes))
    return [push * share for push in pushes]


def _expected(levers: Sequence[_Lever]) -> Cost:
    """Takes the unmarked bins to be bell-shaped, and a payload's goals to lie anywhere within a spacing of them."""
    pilot, margin, copy = _LEAN
    short = (1 + margin**2) * math.erfc(-margin / math.sqrt(2)) / 2
    short += margin * math.exp(-(margin**2) / 2) / math.sqrt(2 * math.pi)
    squares = (pilot**2 + short + copy**2) / 3, 1 + sum(target**2 for target in TARGETS) / 3
    least, full = (
        math.hypot(
            levers[0].cost_of(own), *(lever.cost_of(payloads.spacing(strength) ** 2 / 3) for lever in levers[1:])
        )
        for strength, own in enumerate(squares)
    )
    return Cost(least, full)


def _refusal(levers: Sequence[_Lever], length: int, max_change: float) -> InputError:
    needed = _expected(levers).least
    layers = sum(_expected(levers[: count + 1]).least <= max_change for count in range(1, len(levers)))
    room = f"at most {payloads.capacity(layers):,} bytes do" if layers else "no payload does"
    remedy = f"it needs {math.ceil(1000 * needed) / 1000}" if needed <= MOST_CHANGE else "the model is too small for it"
    return InputError(f"a payload of {length:,} bytes does not fit within max_change={max_change:g}: {room}; {remedy}")
