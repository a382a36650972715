"""Holds back Ctrl-C while a model is half changed."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def deferred() -> Iterator[Callable[[], None]]:
    """Gives a function that delivers a held interrupt, for points where it is safe. The block's end is one."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield lambda: None
        return
    held: list[int] = []

    def deliver() -> None:
        if held:
            held.clear()
            handler(signal.SIGINT, None)

    signal.signal(signal.SIGINT, lambda number, _: held.append(number))
    try:
        yield deliver
    finally:
        signal.signal(signal.SIGINT, handler)
    deliver()
