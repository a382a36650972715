"""Progress of long work, on a terminal only."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from srdw_fast.text import printable

Step = Callable[[str], None]


@contextmanager
def steps(title: str, total: int, unit: str = "step") -> Iterator[Step]:
    """Gives a function to call, with a label, as each step begins. Work of under a second shows nothing."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from tqdm import tqdm

    with tqdm(total=total, desc=title, unit=unit, delay=1, leave=False, miniters=0) as bar:
        begun = False

        def step(label: str) -> None:
            nonlocal begun
            bar.set_postfix_str(printable(label[:40]), refresh=False)
            bar.update(begun)
            begun = True

        yield step
