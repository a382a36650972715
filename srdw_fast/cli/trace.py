"""`srdw-fast trace`."""

import sys
from dataclasses import asdict
from pathlib import Path

import click

from srdw_fast.cli.options import PATH, json_option, key_option
from srdw_fast.cli.output import EXIT_CODES, HEADLINES, chance, show
from srdw_fast.keys import Key


@click.command()
@click.argument("model")
@key_option
@click.option("--ledger", type=PATH, required=True, help="The ledger.csv that issue wrote.")
@json_option
def trace(model: str, key: Key, ledger: Path, as_json: bool) -> None:
    """Name the licensees whose copies went into MODEL.

    \b
    Exit codes:
      0  somebody is named
      1  owned, but nobody in this ledger can be named
      2  bad usage or input
      3  no mark under this key
      4  inconclusive: too little could be compared
    """
    from srdw_fast.release import tracing

    found = tracing.trace(model, key, ledger)
    if found.licensees:
        code, lines = 0, [f"Traced to {suspect.name} ({chance(suspect.log10_p)})" for suspect in found.licensees]
    elif found.owned:
        said = "" if found.message is None else f"; its message is {found.message!r}"
        code, lines = 1, [f"Owned, but nobody in this ledger can be named{said}"]
    else:
        verdict = "inconclusive" if found.inconclusive else "unmarked"
        code, lines = EXIT_CODES[verdict], [HEADLINES[verdict]]
    licensees = [asdict(suspect) | {"p_value": suspect.p_value} for suspect in found.licensees]
    show(as_json, asdict(found) | {"licensees": licensees}, lines)
    sys.exit(code)
