"""`srdw-fast restore`."""

from pathlib import Path

import click

from srdw_fast.cli.options import PATH, force_option, json_option, key_option, receipt_option
from srdw_fast.cli.output import note_lines, show
from srdw_fast.keys import Key


@click.command()
@click.argument("model")
@key_option
@receipt_option
@click.option("-o", "--output", type=PATH, required=True, help="The restored file or folder.")
@force_option
@json_option
def restore(model: str, key: Key, receipt: Path | None, output: Path, force: bool, as_json: bool) -> None:
    """Write the original of an intact marked MODEL, bit for bit."""
    from srdw_fast.release.marking import restore_checkpoint

    notes = restore_checkpoint(model, key, output, receipt, force)
    lines = [f"Restored {output}: its weights match the original's digest", *note_lines(notes)]
    show(as_json, {"output": output, "notes": notes}, lines)
