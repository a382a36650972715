"""Printing, for people and for programs."""

import json
import math
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import click

from srdw_fast.errors import ReceiptRequiredWarning
from srdw_fast.text import printable

if TYPE_CHECKING:
    from srdw_fast.marks.changes import Change
    from srdw_fast.protection.report import Report
    from srdw_fast.release.marking import Protected

HEADLINES = {
    "intact": "Owned and intact",
    "changed": "Owned, but changed",
    "unmarked": "No mark under this key",
    "inconclusive": "Inconclusive: too little of this model could be compared",
}
_SHOWN, _NAMED = 20, 6


def show(as_json: bool, fields: dict[str, Any], lines: Iterable[str]) -> None:
    if as_json:
        click.echo(json.dumps(fields, indent=2, default=str))
        return
    for line in lines:
        click.echo(printable(line))


def show_warnings(context: click.Context) -> None:
    context.with_resource(warnings.catch_warnings())
    warnings.simplefilter("ignore", ReceiptRequiredWarning)  # The summary says so.
    warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {printable(str(message))}", err=True)


def show_protected(as_json: bool, done: "Protected", marks: Sequence[str], receipt_advice: str) -> None:
    lines = [
        f"Protected {done.output} ({', '.join(marks)})",
        f"  receipt: {done.receipt} ({receipt_advice})",
        f"  signature: {done.signature} (ship it)",
    ]
    show(as_json, done.to_dict(), lines + note_lines(done.notes))


def chance(log10_p: float) -> str:
    from srdw_fast.protection.report import printed_bound

    return f"p < 1e{math.ceil(printed_bound(log10_p))}" if log10_p < -3 else f"p <= {10**log10_p:.2g}"


def report_lines(report: "Report") -> list[str]:
    lines = [f"{HEADLINES[report.verdict]} ({chance(report.log10_p)}){caveat(report.unchecked)}"]
    if report.verdict == "unmarked" and report.coverage is None:
        lines[0] += "; if the model may be disguised, give --receipt"
    if not report.owned:
        return lines + match_lines(report) + note_lines(report.notes)
    lines.append(f"  message: {'(not readable)' if report.message is None else report.message}")
    lines += [f"  {found.mark}: {found.detail} ({chance(found.log10_p)})" for found in report.evidence]
    return lines + match_lines(report) + change_lines(report.changes) + note_lines(report.notes)


def caveat(unchecked: Sequence[str]) -> str:
    """For the verdict's own line."""
    more = f", and {len(unchecked) - _NAMED:,} more" if len(unchecked) > _NAMED else ""
    return f"; not checked: {', '.join(unchecked[:_NAMED])}{more}" if unchecked else ""


def match_lines(report: "Report") -> list[str]:
    if report.coverage is None:
        return []
    ways = ", ".join(f"{count:,} {how}" for how, count in Counter(match.how for match in report.matches).items())
    advice = "; if its units were permuted or rescaled, give --original" if report.verdict == "inconclusive" else ""
    return [f"  compared: {report.coverage:.0%} of the fingerprint ({ways or 'no matrix was recognised'}){advice}"]


def term_lines(fields: dict[str, Any]) -> list[str]:
    """What a signature states."""
    return [f"  {term}: {fields[term] or '(not stated)'}" for term in ("licensee", "product", "date")]


def note_lines(notes: Sequence[str]) -> list[str]:
    more = [f"  and {len(notes) - _SHOWN:,} more notes"] if len(notes) > _SHOWN else []
    return [f"  note: {note}" for note in notes[:_SHOWN]] + more


def change_lines(changes: Sequence["Change"]) -> list[str]:
    if not changes:
        return []
    kinds = Counter(change.kind for change in changes)
    summary = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items())
    in_weights = "unverifiable" in kinds or any(change.kind == "modified" and change.stop for change in changes)
    rest = "" if in_weights else "; all remaining tensors are identical"
    lines = [f"  changes: {summary}{rest}"]
    for change in sorted(changes, key=lambda change: change.kind in ("renamed", "unverifiable"))[:_SHOWN]:
        extent = f"[{change.start}:{change.stop}]" if change.kind == "modified" and change.stop else ""
        lines.append(f"    {change.kind}: {change.tensor}{extent}" + (f" (was {change.was})" if change.was else ""))
    if len(changes) > _SHOWN:
        lines.append(f"    and {len(changes) - _SHOWN:,} more; --json lists them all")
    return lines
