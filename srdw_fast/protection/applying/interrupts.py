"""Holds back Ctrl-C, and other signals whose handlers may raise, while a model is half changed."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGALRM  # a user, a scheduler and a timeout


@contextmanager
def deferred() -> Iterator[Callable[[], None]]:
    """Gives a function that delivers the held signals, for points where it is safe. The block's end is one."""
    watched = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
    handlers = {int(number): handler for number in watched if callable(handler := signal.getsignal(number))}
    held: dict[int, None] = {}

    def deliver() -> None:
        while held:
            number, _ = held.popitem()
            handlers[number](number, None)

    with ExitStack() as end:
        end.callback(deliver)
        for number, handler in handlers.items():
            end.callback(signal.signal, number, handler)
            signal.signal(number, lambda number, _: held.setdefault(number))
        yield deliver
