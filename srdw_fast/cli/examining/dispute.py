"""`srdw-fast dispute`."""

import sys
from pathlib import Path

import click

from srdw_fast.cli.exits import EXIT_CODES
from srdw_fast.cli.options import PATH, json_option, load_key
from srdw_fast.cli.output import chance, show


@click.command()
@click.argument("model")
@click.option("--first", type=(PATH, str), required=True, metavar="KEY ORIGINAL", help="One party's claim.")
@click.option("--second", type=(PATH, str), required=True, metavar="KEY ORIGINAL", help="The other party's claim.")
@json_option
def dispute(model: str, first: tuple[Path, str], second: tuple[Path, str], as_json: bool) -> None:
    """Say who marked MODEL first, when two parties claim it. Exits 4 if that cannot be decided."""
    from srdw_fast.forensics.disputes import Claim, settle

    context = click.get_current_context()
    ruling = settle(model, *(Claim(load_key(context, None, key), original) for key, original in (first, second)))
    lines = [
        f"The {ruling.owner} party is the owner: {ruling.reason}" if ruling.owner else f"Undecided: {ruling.reason}"
    ]
    for at, party in enumerate(("first", "second")):
        reports = {"model": ruling.in_suspect[at], "rival's original": ruling.in_rivals_original[at]}
        for place, report in reports.items():
            lines.append(
                f"  {party}'s mark in the {place}: {'yes' if report.owned else 'no'} ({chance(report.log10_p)})"
            )
    show(as_json, ruling.to_dict(), lines)
    sys.exit(0 if ruling.owner else EXIT_CODES["inconclusive"])
