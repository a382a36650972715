"""`srdw-fast payload`."""

import sys
from pathlib import Path

import click

from srdw_fast.cli.exits import EXIT_CODES
from srdw_fast.cli.options import PATH, force_option, json_option, key_option, load_payload
from srdw_fast.cli.output import show
from srdw_fast.files import write_new
from srdw_fast.keys import Key


@click.command()
@click.argument("model")
@key_option
@click.option(
    "-o", "--output", type=PATH, help="Write the payload to this file, instead of printing it in hexadecimal."
)
@click.option("--known", type=PATH, help="The file given to `protect --payload`: also report the raw bit error rate.")
@force_option
@json_option
def payload(model: str, key: Key, output: Path | None, known: Path | None, force: bool, as_json: bool) -> None:
    """Read the payload that `protect --payload` put in MODEL, which may have changed since.

    Exits with 0 if it was read, and with 3 if there is none under this key or it is too damaged.
    """
    from srdw_fast.checkpoints import locate
    from srdw_fast.forensics.payloads import payload_error_rate, read_payload
    from srdw_fast.release.outputs import check_file

    root, expected = locate(model), load_payload(known)
    if output:
        check_file(output, force, [root, known])
    rate = None if expected is None else payload_error_rate(root, key, expected)
    found = read_payload(root, key)
    if found and output:
        write_new(output, found, force)
    lines = [f"Read {len(found):,} bytes: {output or found.hex()}" if found else "No payload can be read with this key"]
    if rate is not None:
        lines.append(f"  raw bit error rate against {known}: {rate:.2%}")
    show(as_json, {"payload": found.hex() if found else None, "bit_error_rate": rate}, lines)
    sys.exit(0 if found else EXIT_CODES["unmarked"])
