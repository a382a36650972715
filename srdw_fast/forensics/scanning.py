"""Many suspects against many ledgers."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal

from srdw_fast import progress
from srdw_fast.errors import InputError, SrdwError, first_line
from srdw_fast.files import PathLike
from srdw_fast.forensics.examining import Examination, Opened
from srdw_fast.forensics.products import Product
from srdw_fast.forensics.tracing import LOOKS, Inquiry, Suspect, Trace
from srdw_fast.keys import Key, checked
from srdw_fast.protection.report import Verdict, p_value
from srdw_fast.results import plain


@dataclass(frozen=True)
class Scanned:
    """One suspect, and one product that it came from."""

    path: str  # which suspect this is
    verdict: Verdict | Literal["error"]  # as in a `Report`, or "error" if the suspect could not be read
    ledger: str | None = None  # the path of the ledger that names the licensees
    licensees: tuple[Suspect, ...] = ()  # those who are named, if any
    log10_p: float = 0.0  # of ownership; like the licensees' bounds, it counts every suspect and ledger of the scan
    notes: tuple[str, ...] = ()  # with the verdict "error", what kept it from being read

    def to_dict(self) -> dict[str, Any]:
        return plain(self) | {"p_value": p_value(self.log10_p)}


def scan(suspects: Iterable[Any], key: Key, ledgers: Iterable[PathLike]) -> Iterator[Scanned]:
    """Traces each suspect through each ledger, and yields its result as soon as it is known.

    A suspect is opened once, and one reading with the key alone serves all ledgers. If that names nobody, it is traced
    as `trace` would, through each product in turn. One that holds several products gives
    a result for each, and one that cannot be read gives the verdict "error".
    """
    models = [suspects] if isinstance(suspects, str | os.PathLike) else list(suspects)
    given = [ledgers] if isinstance(ledgers, str | os.PathLike) else ledgers
    paths = list(dict.fromkeys(os.fspath(ledger) for ledger in given))
    if not paths:
        raise InputError("give at least one ledger")
    with ExitStack() as stack, progress.steps("scan", len(models), "suspect") as step:
        products = {path: stack.enter_context(Product(path, checked(key))) for path in paths}
        for number, model in enumerate(models):
            step(name := os.fspath(model) if isinstance(model, str | os.PathLike) else f"model {number}")
            try:
                yield from _scanned(name, Opened(model, key), key, products, len(models) * len(paths) * (1 + LOOKS))
            except (SrdwError, OSError, MemoryError) as error:
                yield Scanned(name, "error", notes=(first_line(error, limit=None),))


def _scanned(name: str, suspect: Opened, key: Key, products: dict[str, Product], tries: int) -> list[Scanned]:
    blind = Examination(suspect, key, {}, tries=tries)
    inquiries = {path: Inquiry(suspect, product, tries) for path, product in products.items()}
    traces = {path: inquiry.judge(blind) for path, inquiry in inquiries.items()}
    if not blind.report.intact and not any(trace.licensees for trace in traces.values()):
        traces = {path: inquiry.run() for path, inquiry in inquiries.items()}
    if naming := {path: trace for path, trace in traces.items() if trace.licensees}:
        return [_result(name, trace, path) for path, trace in naming.items()]
    # A product that was not found in the suspect says nothing of it, unless it found the mark.
    telling = [trace for trace in traces.values() if trace.report.owned or trace.report.coverage]
    order = ("intact", "changed", "unmarked", "inconclusive")
    best = min(telling, key=lambda trace: order.index(trace.report.verdict), default=Trace((), blind.report))
    return [_result(name, best, None)]


def _result(name: str, trace: Trace, ledger: str | None) -> Scanned:
    return Scanned(name, trace.report.verdict, ledger, trace.licensees, trace.report.log10_p, trace.report.notes)
