"""Keeps Python's cycle collector out of work that makes several objects for each tensor.

Those objects form no cycles, but so many new ones set off full collections, each of which walks all that torch has
imported. On 10,000 tensors that took more time than the work itself.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused() -> Iterator[None]:
    """Also serves as a decorator. A collector that was off stays off."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
