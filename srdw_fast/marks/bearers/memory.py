"""Remembers what was found out about tensors, for as long as they are sure not to change."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
_found: ContextVar[dict[Hashable, Any] | None] = ContextVar("found", default=None)


@contextmanager
def remembering() -> Iterator[None]:
    """For a block that writes to no tensor."""
    token = _found.set({} if _found.get() is None else _found.get())
    try:
        yield
    finally:
        _found.reset(token)


def recalled(question: Hashable, answer: Callable[[], T]) -> T:
    """Inside `remembering`, each question is answered only once."""
    if (found := _found.get()) is None:
        return answer()
    if question not in found:
        found[question] = answer()
    return found[question]
