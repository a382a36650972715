"""Progress of long work: a bar on a terminal, and a line now and then in the log "srdw_fast"."""

import logging
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from srdw_fast.text import printable

T = TypeVar("T")
Step = Callable[[str], None]

LOG = logging.getLogger("srdw_fast")
QUIET_SECONDS = 10.0  # between lines of the log


@contextmanager
def steps(title: str, total: int, unit: str = "step", done: int = 0) -> Iterator[Step]:
    """Gives a function to call, with a label, as each step begins. `done` were finished by an earlier run.

    Work of under a second shows no bar. The log has every step at DEBUG, and one at INFO after each quiet spell.
    """
    with ExitStack() as stack:
        bar = None
        if sys.stderr.isatty():
            from tqdm import tqdm

            bar = stack.enter_context(
                tqdm(total=total, initial=done, desc=title, unit=unit, delay=1, leave=False, miniters=0)
            )
        begun, started = done, time.monotonic()
        logged = started

        def step(label: str) -> None:
            nonlocal begun, logged
            if bar is not None:
                bar.set_postfix_str(printable(label[:40]), refresh=False)
                bar.update(begun > done)
            begun, now, level = begun + 1, time.monotonic(), logging.DEBUG
            if now - logged >= QUIET_SECONDS:
                logged, level = now, logging.INFO
            if LOG.isEnabledFor(level):
                detail = f" ({printable(label[:80])})" if label else ""
                count = f"{begun} of {total}" if total else begun  # 0 stands for an unknown total
                LOG.log(level, "%s: %s %s after %.0f s%s", title, unit, count, now - started, detail)

        yield step


def each(items: Collection[T], title: str, unit: str = "step") -> Iterator[T]:
    """The items, each as a step without a label."""
    with steps(title, len(items), unit) as step:
        for item in items:
            step("")
            yield item
