"""`--answers`, with which `trace` and `report` read a transcript in place of a model."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from srdw_fast.cli.options import PATH
from srdw_fast.keys import Key

if TYPE_CHECKING:
    from srdw_fast.forensics.answers.verdicts import AnswerTrace

answers_option = click.option(
    "--answers", type=PATH, metavar="TRANSCRIPT", help="What `ask` wrote, in place of MODEL. It needs --original."
)
quantised_option = click.option(
    "--quantised", metavar="MODEL", help="With --answers: the original, quantised as you guess that the service is."
)


def traced(
    model: str | None,
    answers: Path | None,
    original: str | None,
    quantised: str | None,
    key: Key,
    ledger: Path | None,
    **unused: object,
) -> "AnswerTrace | None":
    """None if the suspect is a model."""
    if (model is None) == (answers is None):
        raise click.UsageError("give either MODEL or --answers")
    if answers is None:
        if quantised is not None:
            raise click.UsageError("--quantised has no use without --answers")
        return None
    if original is None:
        raise click.UsageError("--answers needs --original, the unmarked model")
    if given := [name for name, value in unused.items() if value is not None]:
        raise click.UsageError(f"--{given[0]} has no use with --answers")
    from srdw_fast.forensics.answers.services.language import trace_transcript

    return trace_transcript(answers, original, key, ledger or (), quantised=quantised)


def headline(found: "AnswerTrace") -> str:
    return f"{'Owned' if found.report.owned else 'Inconclusive'} after {found.answers:,} answers"
