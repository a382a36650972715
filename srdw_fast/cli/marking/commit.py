"""`srdw-fast commit`."""

import sys
from pathlib import Path

import click

from srdw_fast.cli.options import PATH, json_option, key_option
from srdw_fast.cli.output import show
from srdw_fast.files import read_limited
from srdw_fast.keys import Key


@click.command()
@click.argument("original")
@key_option
@click.option("--receipt", type=PATH, help="An SRDW receipt, to bind its key samples too.")
@click.option(
    "--check", type=PATH, help="Instead, check a claim against the commitment in this file. Exits 1 if false."
)
@json_option
def commit(original: str, key: Key, receipt: Path | None, check: Path | None, as_json: bool) -> None:
    """Print a commitment to the key and the unmarked ORIGINAL, to publish or have timestamped before release.

    It reveals nothing. Later it shows that your key was not chosen to fit somebody else's model.
    """
    from srdw_fast.forensics import disputes

    if check is None:
        line = disputes.commit(original, key, receipt)
        show(as_json, {"commitment": line}, [line])
        return
    text = read_limited(check, 1 << 24, "a text with a commitment").decode(errors="replace")
    holds = disputes.check_commitment(text, original, key, receipt)
    show(
        as_json, {"holds": holds}, [f"The commitment was {'' if holds else 'NOT '}made for this key and these weights"]
    )
    sys.exit(0 if holds else 1)
