"""A path to time, and how it is timed."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from bench.kernels.timing import Call

_MOST_REPEATS = 9
_SLOW = 1.0  # seconds; a quicker call is always repeated, since the first one pays for fresh memory


@dataclass(frozen=True)
class Path:
    """`limit` counts the plain steps that the work cannot do without. `check` judges the call's result."""

    name: str
    call: Call
    limit: Mapping[str, float]
    before: Call = lambda: None
    check: Callable[..., object] = lambda _: True
    items: int = 1  # the time is given for each


def fastest(call: Call, seconds: float, before: Call = lambda: None) -> tuple[float, object]:
    """The best time in milliseconds, of as many calls as start within `seconds`, and the last one's result."""
    times, result = list[float](), None
    while sum(times) < (seconds if len(times) > 1 else _SLOW) and len(times) < _MOST_REPEATS:
        before()
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
    return 1e3 * min(times), result
