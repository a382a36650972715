"""The evidence as one self-contained HTML page, for a reader who is no specialist."""

import base64
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from srdw_fast.checkpoints import label
from srdw_fast.files import PathLike, check_new, write_new
from srdw_fast.forensics.answers.verdicts import AnswerTrace
from srdw_fast.forensics.examining import Examination, Opened
from srdw_fast.forensics.tracing import Trace, inquire
from srdw_fast.keys import Key, checked
from srdw_fast.marks.changes import Change
from srdw_fast.marks.names import natural
from srdw_fast.protection.receipt import Receipt, parts_in
from srdw_fast.protection.report import THRESHOLD, Report, convinces, printed_bound
from srdw_fast.release import outputs
from srdw_fast.text import printable

MAX_ROWS = 1000  # of the map and of the table of matches
_STRIP = 400  # a map row's width in cells; smaller changes are drawn one cell wide
_MAX_TEXT = 200


@dataclass(frozen=True)
class _Row:
    name: str
    count: int
    kinds: str
    runs: list[tuple[str, int, int]]  # kind, first cell, cells


def write_report(
    model: Any,
    key: Key,
    output: PathLike,
    *,
    receipt: Receipt | PathLike | None = None,
    original: Any = None,
    ledger: PathLike | Iterable[str] | None = None,
    key_samples: Sequence[bytes] = (),
    overwrite: bool = False,
) -> Trace:
    """Examines a model as `verify` and `trace` do, and writes the page. `key_samples` are PNG files to show.

    `model` may also be the result of `trace_answers`.
    The page holds nothing secret unless key samples are given, and names no licensee but those traced.
    """
    check_new(output, overwrite)
    inputs = [Path(path) for path in (model, receipt, original, ledger) if isinstance(path, str | Path)]
    outputs.check_apart(Path(output), [path for path in inputs if path.exists()])
    examination, heard = None, model if isinstance(model, AnswerTrace) else None
    trace: Trace
    if heard:
        trace, ledger_size = heard, heard.ledger_size
    elif ledger is None:
        known = parts_in(receipt, key)
        examination = Examination(Opened(model, checked(key), known), key, known, original)
        trace, ledger_size = Trace((), examination.report), 0
    else:
        inquiry = inquire(model, checked(key), ledger, receipt, original)
        examination, trace, ledger_size = inquiry.examination, inquiry.trace, len(inquiry.licensees)
    rows = _map(examination, trace.report) if examination else []
    unnamed = "a service's answers" if heard else "a model in memory"
    page = _template().render(
        name=Path(model).resolve().name if isinstance(model, str | Path) else unnamed,
        heard=heard,
        report=trace.report,
        licensees=trace.licensees,
        mixed=trace.mixed,
        ledger_size=ledger_size,
        rows=rows[:MAX_ROWS],
        more_rows=len(rows) - MAX_ROWS,
        matches=trace.report.matches[:MAX_ROWS],
        strip=_STRIP,
        samples=[base64.b64encode(png).decode() for png in key_samples],
        threshold=math.log10(THRESHOLD),
        key_id=key.id.hex(),
        version=version("srdw-fast"),
        date=datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
    )
    write_new(output, page.encode(), overwrite)
    return trace


@cache
def _template() -> Template:
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    environment.filters |= {"odds": _odds, "text": _text, "convinces": convinces}
    return environment.get_template("page.html")


def _map(examination: Examination, report: Report) -> list[_Row]:
    """Every changed tensor and, as far as there is room, the untouched matrices among them."""
    changes: defaultdict[str, list[Change]] = defaultdict(list)
    for change in report.changes:
        changes[change.tensor].append(change)
    if not changes:
        return []
    named = {
        label(examination.parts, part, name): entry
        for part, weights in examination.parts.items()
        for entry in weights.entries
        for name in entry.names
    }
    untouched = [name for name, entry in named.items() if name not in changes and len(entry.shape) > 1]
    rows = []
    for name in sorted([*changes, *untouched[: max(0, MAX_ROWS - len(changes))]], key=natural):
        own = changes.get(name, [])
        count = named[name].count if name in named else own[0].stop
        runs: list[tuple[str, int, int]] = []
        for change in sorted(own, key=lambda change: (change.kind != "renamed", change.start)):
            first = change.start * _STRIP // max(count, 1)
            stop = -(-change.stop * _STRIP // count) if count else _STRIP
            if runs and runs[-1][0] == change.kind and first <= sum(runs[-1][1:]):
                first = runs.pop()[1]
            runs.append((change.kind, first, stop - first))
        rows.append(_Row(name, count, ", ".join(dict.fromkeys(change.kind for change in own)) or "identical", runs))
    return rows


def _odds(log10_p: float) -> int:
    """The n in "less than 1 in 10^n"."""
    return math.floor(-printed_bound(log10_p))


def _text(value: str) -> str:
    return printable(value if len(value) <= _MAX_TEXT else f"{value[:_MAX_TEXT]}...")
