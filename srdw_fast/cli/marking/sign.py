"""`srdw-fast sign`."""

from pathlib import Path

import click

from srdw_fast.cli.options import PATH, force_option, json_option, key_option, product_option
from srdw_fast.cli.output import note_lines, show, term_lines
from srdw_fast.keys import Key


@click.command()
@click.argument("model", type=PATH)
@key_option
@click.option("--licensee", help="Whose copy this is.")
@product_option
@click.option("-o", "--output", type=PATH, help="Where to write the signature.  [default: MODEL.sig]")
@force_option
@json_option
def sign(
    model: Path, key: Key, licensee: str | None, product: str | None, output: Path | None, force: bool, as_json: bool
) -> None:
    """Sign any file or folder as it is, such as an export of a marked copy. It adds no mark, and changes nothing."""
    from srdw_fast.release import signing

    done = signing.sign(model, key, licensee, product, signature=output, overwrite=force)
    lines = [f"Signed {model}: ship {done.signature} with it", *term_lines(done.to_dict()), *note_lines(done.notes)]
    show(as_json, done.to_dict(), lines)
