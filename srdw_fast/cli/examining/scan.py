"""`srdw-fast scan`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from srdw_fast.cli.exits import BAD_INPUT, EXIT_CODES
from srdw_fast.cli.options import PATH, json_option, key_option
from srdw_fast.cli.output import HEADLINES, chance, show
from srdw_fast.keys import Key

if TYPE_CHECKING:
    from srdw_fast.forensics.scanning import Scanned


@click.command()
@click.argument("suspects", nargs=-1, required=True)
@key_option
@click.option(
    "--ledger", "ledgers", type=PATH, multiple=True, required=True, help="A product's ledger.csv. Repeatable."
)
@json_option
def scan(suspects: tuple[str, ...], key: Key, ledgers: tuple[Path, ...], as_json: bool) -> None:
    """Trace many SUSPECTS through many ledgers, with a line for each. One that cannot be read does not stop the rest.

    \b
    Exit codes, of which the first that applies is given:
      0  somebody is named
      1  a suspect is owned, but nobody can be named
      2  bad usage, or a suspect could not be read
      4  a suspect is inconclusive
      3  no suspect bears a mark under this key
    """
    from srdw_fast.forensics import scanning

    results, signatures = [], {f"{suspect.rstrip('/')}.sig" for suspect in suspects}  # which `copies/*` lists too
    for result in scanning.scan(suspects, key, ledgers):
        if result.verdict == "error" and result.path in signatures:
            continue
        results.append(result)
        if not as_json:
            show(False, {}, [f"{result.path}: {_said(result)}"])
    show(as_json, {"suspects": [result.to_dict() for result in results]}, [])
    codes = EXIT_CODES | {"intact": 1, "error": BAD_INPUT}
    sys.exit(min((0 if one.licensees else codes[one.verdict] for one in results), key=[0, 1, 2, 4, 3].index))


def _said(result: "Scanned") -> str:
    if result.verdict == "error":
        return f"not read: {result.notes[0]}"
    named = (
        f"{one.name} ({chance(one.log10_p)}){' in ' * bool(one.parts)}{', '.join(one.parts)}"
        for one in result.licensees
    )
    if result.licensees:
        return f"traced through {result.ledger} to {'; '.join(named)}"
    owned = result.verdict in ("intact", "changed")
    return "Owned, but nobody in these ledgers can be named" if owned else HEADLINES[result.verdict]
