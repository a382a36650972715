"""`srdw-fast protect`."""

from pathlib import Path
from typing import Any

import click

from srdw_fast.cli.options import (
    PATH,
    base_option,
    force_option,
    given_files,
    include_option,
    json_option,
    key_option,
    mark_options,
    min_change_option,
    product_option,
)
from srdw_fast.cli.output import show_protected
from srdw_fast.keys import Key


@click.command()
@click.argument("model")
@key_option
@click.option("--message", required=True, help="Whose copy this is. Up to 24 bytes survive changes to the model.")
@click.option("-o", "--output", type=PATH, required=True, help="The marked file or folder.")
@mark_options
@min_change_option
@base_option
@include_option
@product_option
@force_option
@json_option
def protect(
    model: str,
    key: Key,
    message: str,
    output: Path,
    options: dict[str, Any],
    min_change: float | None,
    base: str | None,
    include: tuple[str, ...],
    product: str | None,
    force: bool,
    as_json: bool,
) -> None:
    """Write a marked copy of MODEL: a weight file, a model folder or a hub id.

    OUTPUT.receipt is for you to keep; OUTPUT.sig goes to the customer with the model.
    """
    from srdw_fast.release.marking import protect_checkpoint

    options |= {"min_change": min_change, "base": base, "include": include, "inputs": given_files()}
    done = protect_checkpoint(model, key, message, output, force, product=product, **options)
    need = "the model had no room for its record, so only this can restore it" if done.receipt_required else "keep it"
    show_protected(as_json, done, done.marks, need)
