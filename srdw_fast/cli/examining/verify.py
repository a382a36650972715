"""`srdw-fast verify`."""

import sys
from pathlib import Path

import click

from srdw_fast.cli.exits import EXIT_CODES
from srdw_fast.cli.options import PATH, base_option, json_option, load_key, original_option, receipt_option
from srdw_fast.cli.output import caveat, change_lines, note_lines, report_lines, show, term_lines
from srdw_fast.errors import InputError
from srdw_fast.keys import Key

_SIGNED = {"intact": "Signed and intact", "changed": "Signed, but changed", "unmarked": "Not signed by this key"}


@click.command()
@click.argument("model")
@click.option("--key", type=PATH, callback=load_key, help="The owner's secret key, to read the marks.")
@receipt_option
@original_option
@base_option
@click.option("--public-key", type=PATH, help="The owner's public key: check the signature instead.")
@click.option("--signature", type=PATH, help="The signature.  [default: MODEL.sig]")
@click.option("--licensee", help="Insist that the signature names this licensee.")
@click.option("--product", help="Insist that the signature names this product.")
@click.option("--since", metavar="YYYY-MM-DD", help="Insist that the signature is from this day or a later one.")
@json_option
def verify(
    model: str,
    key: Key | None,
    receipt: Path | None,
    original: str | None,
    base: str | None,
    public_key: Path | None,
    signature: Path | None,
    as_json: bool,
    **terms: str | None,
) -> None:
    """Say whether MODEL is yours, whose copy it is, and what has changed.

    \b
    Exit codes:
      0  owned and intact
      1  owned, but changed, or not signed with the terms insisted on
      2  bad usage or input
      3  no mark under this key
      4  inconclusive: too little could be compared
    """
    if key and not (public_key or signature or any(term is not None for term in terms.values())):
        from srdw_fast.forensics.examining import verify as examine

        report = examine(model, key, receipt, original, base=base)
        show(as_json, report.to_dict(), report_lines(report))
        sys.exit(EXIT_CODES[report.verdict])
    if not public_key or key or receipt or original or base:
        raise InputError(
            "give either --key (with --receipt, --original or --base, if any) "
            "or --public-key (with --signature, --licensee, --product or --since)"
        )
    from srdw_fast.release.checking import verify_signature

    checked = verify_signature(model, public_key, signature, **terms)
    headline = f"Signed, but {'; '.join(checked.unmet)}" if checked.unmet else _SIGNED[checked.verdict]
    lines = [headline + caveat(checked.unchecked), *(term_lines(checked.to_dict()) if checked.signed else ())]
    show(as_json, checked.to_dict(), [*lines, *change_lines(checked.changes), *note_lines(checked.notes)])
    sys.exit(EXIT_CODES[checked.verdict])
