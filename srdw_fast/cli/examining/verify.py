"""`srdw-fast verify`."""

import sys
from pathlib import Path

import click

from srdw_fast.cli.exits import EXIT_CODES
from srdw_fast.cli.options import PATH, base_option, json_option, original_option, receipt_option
from srdw_fast.cli.output import caveat, change_lines, note_lines, report_lines, show
from srdw_fast.errors import InputError
from srdw_fast.keys import Key

_SIGNED = {"intact": "Signed and intact", "changed": "Signed, but changed", "unmarked": "Not signed by this key"}


@click.command()
@click.argument("model")
@click.option("--key", type=PATH, help="The owner's secret key file: read the marks.")
@receipt_option
@original_option
@base_option
@click.option("--public-key", type=PATH, help="The owner's public key: check the signed manifest instead.")
@click.option("--signature", type=PATH, help="The signed manifest.  [default: MODEL.sig]")
@json_option
def verify(
    model: str,
    key: Path | None,
    receipt: Path | None,
    original: str | None,
    base: str | None,
    public_key: Path | None,
    signature: Path | None,
    as_json: bool,
) -> None:
    """Say whether MODEL is yours, whose copy it is, and what has changed.

    \b
    Exit codes:
      0  owned and intact
      1  owned, but changed
      2  bad usage or input
      3  no mark under this key
      4  inconclusive: too little could be compared
    """
    if key and not (public_key or signature):
        from srdw_fast.forensics.examining import verify as examine

        report = examine(model, Key.load(key), receipt, original, base=base)
        show(as_json, report.to_dict(), report_lines(report))
        sys.exit(EXIT_CODES[report.verdict])
    if not public_key or key or receipt or original or base:
        raise InputError("give either --key (with --receipt or --original, if any) or --public-key (with --signature)")
    from srdw_fast.release.manifest import verify_signature

    checked = verify_signature(model, public_key, signature)
    headline = _SIGNED[checked.verdict] + caveat(checked.unchecked)
    show(as_json, checked.to_dict(), [headline, *change_lines(checked.changes), *note_lines(checked.notes)])
    sys.exit(EXIT_CODES[checked.verdict])
