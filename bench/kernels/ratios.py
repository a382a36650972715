"""A time beside another, and whether their ratio meets a goal."""

from collections.abc import Sequence
from typing import NamedTuple

import click

from srdw_fast.reproduction.markdown import table


class Ratio(NamedTuple):
    subject: str
    job: str
    beside: str
    ours: float  # milliseconds
    theirs: float
    goal: float | None = None  # the most that the ratio should be


def show(ratios: Sequence[Ratio]) -> None:
    """The table goes to the standard output, and the goals to the standard error."""
    rows = ([*one[:3], f"{one.ours:.1f}", f"{one.theirs:.1f}", f"{one.ours / one.theirs:.2f}"] for one in ratios)
    click.echo(table(["Model", "Job", "Beside", "srdw_fast, ms", "That, ms", "Ratio"], rows, left=3))
    for one in ratios:
        if one.goal is not None:
            outcome = "Met" if one.ours <= one.goal * one.theirs else "MISSED"
            click.echo(f"{outcome}: {one.subject}, {one.job}, at most {one.goal:.2g} x {one.beside}", err=True)
