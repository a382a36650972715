"""A path to time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from bench.clock import Call


@dataclass(frozen=True)
class Path:
    """`limit` counts the plain steps that the work cannot do without. `check` judges the call's result."""

    name: str
    call: Call
    limit: Mapping[str, float]
    before: Call = lambda: None
    check: Callable[..., object] = lambda _: True
    items: int = 1  # the time is given for each
