"""`srdw-fast trace`."""

import sys
from pathlib import Path

import click

from srdw_fast.cli.examining.answers import answers_option, headline, quantised_option, traced
from srdw_fast.cli.exits import EXIT_CODES
from srdw_fast.cli.options import PATH, base_option, json_option, key_option, original_option
from srdw_fast.cli.output import HEADLINES, chance, match_lines, note_lines, show
from srdw_fast.keys import Key


@click.command()
@click.argument("model", required=False)
@answers_option
@quantised_option
@key_option
@click.option("--ledger", type=PATH, required=True, help="The ledger.csv that issue wrote.")
@click.option("--receipt", type=PATH, help="Any one copy's receipt.  [default: one from beside the ledger]")
@original_option
@base_option
@json_option
def trace(
    model: str | None,
    answers: Path | None,
    quantised: str | None,
    key: Key,
    ledger: Path,
    receipt: Path | None,
    original: str | None,
    base: str | None,
    as_json: bool,
) -> None:
    """Name the licensees whose copies went into MODEL, or gave the answers in a transcript.

    \b
    Exit codes:
      0  somebody is named
      1  owned, but nobody in this ledger can be named
      2  bad usage or input
      3  no mark under this key
      4  inconclusive: too little could be compared, or too few answers
    """
    from srdw_fast.forensics import tracing

    heard = traced(model, answers, original, quantised, key, ledger, receipt=receipt, base=base)
    found = heard or tracing.trace(model, key, ledger, receipt, original, base)
    report = found.report
    if found.licensees:
        code, lines = 0, []
        for suspect in found.licensees:
            place = f" in {', '.join(suspect.parts)}" if suspect.parts else ""
            lines.append(f"Traced to {suspect.name} ({chance(suspect.log10_p)}){place}")
    elif report.owned:
        said = "" if report.message is None else f"; its message is {report.message!r}"
        code, lines = 1, [f"Owned, but nobody in this ledger can be named{said}"]
    else:
        code, lines = (
            EXIT_CODES[report.verdict],
            [f"{headline(heard)} ({chance(report.log10_p)})" if heard else HEADLINES[report.verdict]],
        )
    show(as_json, found.to_dict(), lines + match_lines(report) + note_lines(report.notes))
    sys.exit(code)
