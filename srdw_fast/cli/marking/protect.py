"""`srdw-fast protect`."""

from pathlib import Path

import click

from srdw_fast.cli.options import PATH, force_option, given_files, include_option, json_option, key_option, payload_for
from srdw_fast.cli.output import show_protected
from srdw_fast.keys import Key


@click.command()
@click.argument("model")
@key_option
@click.option("--message", required=True, help="Whose copy this is. Up to 24 bytes survive changes to the model.")
@click.option("-o", "--output", type=PATH, required=True, help="The marked file or folder.")
@click.option(
    "--max-change",
    default=0.04,
    show_default=True,
    help="The relative change of the weights that the fingerprint may cost. More lets a small model hold the message.",
)
@click.option("--payload", type=PATH, help="A file of up to 4,096 bytes to embed too. `srdw-fast payload` reads it.")
@include_option
@force_option
@json_option
def protect(
    model: str,
    key: Key,
    message: str,
    output: Path,
    max_change: float,
    payload: Path | None,
    include: tuple[str, ...],
    force: bool,
    as_json: bool,
) -> None:
    """Write a marked copy of MODEL: a weight file, a model folder or a hub id.

    OUTPUT.receipt is for you to keep; OUTPUT.sig goes to the customer with the model.
    """
    from srdw_fast.release.marking import protect_checkpoint

    embedded = payload_for(output, payload)
    done = protect_checkpoint(
        model,
        key,
        message,
        output,
        force,
        max_change=max_change,
        payload=embedded,
        include=include,
        inputs=given_files(),
    )
    need = "the model had no room for its record, so only this can restore it" if done.receipt_required else "keep it"
    show_protected(as_json, done, done.marks, need)
