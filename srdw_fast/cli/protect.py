"""`srdw-fast protect`."""

from dataclasses import asdict
from pathlib import Path

import click

from srdw_fast.cli.options import PATH, force_option, json_option, key_option
from srdw_fast.cli.output import note_lines, show
from srdw_fast.keys import Key


@click.command()
@click.argument("model")
@key_option
@click.option("--message", required=True, help="Whose copy this is. Up to 24 bytes survive changes to the model.")
@click.option("-o", "--output", type=PATH, required=True, help="The marked file or folder.")
@force_option
@json_option
def protect(model: str, key: Key, message: str, output: Path, force: bool, as_json: bool) -> None:
    """Write a marked copy of MODEL: a weight file, a model folder or a hub id.

    OUTPUT.receipt is for you to keep; OUTPUT.sig goes to the customer with the model.
    """
    from srdw_fast.release.marking import protect_checkpoint

    done = protect_checkpoint(model, key, message, output, force)
    need = "the model had no room for its record, so only this can restore it" if done.receipt_required else "keep it"
    lines = [
        f"Protected {done.output} ({', '.join(done.marks)})",
        f"  receipt: {done.receipt} ({need})",
        f"  signature: {done.signature} (ship it)",
    ]
    show(as_json, asdict(done), lines + note_lines(done.notes))
