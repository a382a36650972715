"""Keeps Python's cycle collector out of work that makes several objects for each tensor.

Those objects form no cycles, but so many new ones set off full collections, each of which walks all that torch has
imported. On 10,000 tensors that took more time than the work itself.
"""

import gc
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from srdw_fast.ops.compiling import never_compiled

P = ParamSpec("P")
T = TypeVar("T")


class _Pause:
    def __enter__(self) -> None:
        self._was_on = gc.isenabled()
        if self._was_on:  # otherwise another thread's pause could end just now, and leave it off for good
            gc.disable()

    def __exit__(self, *_: object) -> None:
        if self._was_on:
            gc.enable()

    def __call__(self, function: Callable[P, T]) -> Callable[P, T]:
        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            with _Pause():
                return function(*args, **kwargs)

        return never_compiled(call)


def paused() -> _Pause:
    """A collector that was off stays off. As a decorator it also keeps torch.compile out, which cannot trace this."""
    return _Pause()
