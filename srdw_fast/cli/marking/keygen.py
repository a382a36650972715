"""`srdw-fast keygen`."""

from pathlib import Path

import click

from srdw_fast.cli.options import PATH, ask_passphrase, json_option, load_key
from srdw_fast.cli.output import show
from srdw_fast.files import check_new, write_new
from srdw_fast.keys import Key


@click.command()
@click.option("-o", "--output", type=PATH, required=True, help="Where to write the secret key.")
@click.option("--encrypt", is_flag=True, help="Encrypt it with a passphrase: $SRDW_FAST_PASSPHRASE, or one you type.")
@click.option("--from", "old", type=PATH, callback=load_key, help="Write this key again, instead of making a new one.")
@json_option
def keygen(output: Path, encrypt: bool, old: Key | None, as_json: bool) -> None:
    """Make a secret key, and OUTPUT.pub for your customers.

    An existing key is never replaced: every model marked with it would be lost to you.
    """
    key, public = old or Key.generate(), Path(f"{output}.pub")
    check_new(output)
    check_new(public)
    key.save(output, ask_passphrase(str(output), new=True) if encrypt else None)
    write_new(public, key.public_pem())
    show(
        as_json,
        {"key": str(output), "public_key": str(public), "id": key.id.hex()},
        [f"Wrote {output} (keep it secret, and back it up) and {public} (for customers). Key id: {key.id.hex()}"],
    )
