"""`srdw-fast pubkey`."""

from pathlib import Path

import click

from srdw_fast.cli.options import PATH, key_option
from srdw_fast.files import write_new
from srdw_fast.keys import Key


@click.command()
@key_option
@click.option("-o", "--output", type=PATH, help="A new file for it.  [default: the standard output]")
def pubkey(key: Key, output: Path | None) -> None:
    """Export the public key, with which customers check signatures, old and new."""
    if output:
        write_new(output, key.public_pem())
    else:
        click.echo(key.public_pem(), nl=False)
