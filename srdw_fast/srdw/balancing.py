"""Find the strength at which the marks prove ownership and cost little, or the cheapest at which they prove it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from srdw_fast import progress
from srdw_fast.srdw.blackbox import KeyReport
from srdw_fast.srdw.costs import Excess

T = TypeVar("T")


class Strength(NamedTuple):
    changes: float  # a multiple of the predictions that the core and the tilt are at first allowed to change
    tilt: float  # a share of the planned tilt
    size: float = 1.0  # the share of both that is kept, once the core is taught


WEAKER = Strength(0.85, 0.7), Strength(0.65, 0.45), Strength(0.4, 0.25)
SIZES = 0.8, 0.65, 0.5
"""With few images for each class, a stricter core spares only those that it is taught on. A smaller one spares all."""
FOR_EVERY_SAMPLE = (Strength(1.1, 0.6),)
FOR_A_VERDICT = Strength(1.2, 0.4), Strength(2, 0.4), Strength(4, 0.4), Strength(20, 0.4)


@dataclass(frozen=True)
class Attempt(Generic[T]):
    result: T
    strength: Strength
    report: KeyReport
    excess: Excess | None

    @property
    def learnt(self) -> bool:
        return self.report.matches == self.report.total

    @property
    def proves(self) -> bool:
        """Too few key samples can never give a verdict. Then all of them are the most that can be asked."""
        return self.report.owned or self.learnt


def balanced(attempt: Callable[[Strength], Attempt[T]]) -> Attempt[T]:
    """Backs off while a cost is too high and a verdict remains. Presses on, within the costs, for unlearnt samples."""

    def again(strength: Strength, reason: str) -> Attempt[T]:
        progress.LOG.info(
            "srdw: %s; trying %g times the changes, with %g of the tilt, at %g of the size", reason, *strength
        )
        return attempt(strength)

    first = attempt(Strength(1, 1))
    return (_backed_off if first.proves and first.excess else _pressed_on)(first, again)


def _backed_off(best: Attempt[T], again: Callable[[Strength, str], Attempt[T]]) -> Attempt[T]:
    """First teaches the core more strictly, and then shrinks it.

    A weaker mark with the very same cost is not kept, and ends its stage unless that cost harms the model.
    """
    for stage in (lambda _: WEAKER, lambda taught: [taught._replace(size=size) for size in SIZES]):
        for strength in stage(best.strength):
            if not best.excess:
                return best
            found = again(strength, best.excess.words)
            if not found.proves or (2 * found.report.matches < found.report.total and not best.excess.harms):
                return best
            if found.excess == best.excess and not best.excess.harms:
                break
            best = found
    return best


def _pressed_on(best: Attempt[T], again: Callable[[Strength, str], Attempt[T]]) -> Attempt[T]:
    """Once there is a verdict, some of the tilt is given up only for more key samples at no excess."""
    for strength in FOR_EVERY_SAMPLE if best.proves else FOR_A_VERDICT:
        if best.learnt or (best.proves and best.excess):
            break
        found = again(strength, f"{best.report.matches} of {best.report.total} key samples are learnt")
        if best.proves and (found.excess or found.report.matches <= best.report.matches):
            break
        best = found
    return best
