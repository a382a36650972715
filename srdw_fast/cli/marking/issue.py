"""`srdw-fast issue`."""

from pathlib import Path
from typing import Any

import click

from srdw_fast.cli.options import (
    PATH,
    base_option,
    given_files,
    include_option,
    json_option,
    key_option,
    mark_options,
    min_change_option,
    product_option,
    receipt_option,
)
from srdw_fast.cli.output import note_lines, show
from srdw_fast.keys import Key


@click.command()
@click.argument("model")
@key_option
@click.option("--licensees", type=PATH, required=True, help="A text file with one name on each line, or a CSV file.")
@click.option("--column", help="The CSV column with the names.  [default: licensee, name or customer]")
@click.option("-o", "--output", type=PATH, required=True, help="The folder for copies/, receipts/ and ledger.csv.")
@click.option("--copies-to", metavar="URL", help="Stream the copies to this place, such as s3://bucket/folder.")
@receipt_option
@click.option("--device", help="Mark on cuda, cuda:N or cpu, instead of in the files.")
@mark_options
@min_change_option
@base_option
@include_option
@product_option
@json_option
def issue(
    model: str,
    key: Key,
    licensees: Path,
    column: str | None,
    output: Path,
    copies_to: str | None,
    receipt: Path | None,
    device: str | None,
    options: dict[str, Any],
    min_change: float | None,
    base: str | None,
    include: tuple[str, ...],
    product: str | None,
    as_json: bool,
) -> None:
    """Write a marked copy of MODEL for each licensee.

    Ship each licensee their own files from OUTPUT/copies; keep the ledger and the receipts. Running it again skips
    finished copies. To share the work: torchrun --nproc-per-node 8 -m srdw_fast issue ...
    """
    from srdw_fast.release.copies import issuing

    done = issuing.issue(
        model,
        key,
        licensees,
        output,
        min_change=min_change,
        base=base,
        column=column,
        receipt=receipt,
        device=device,
        include=include,
        inputs=given_files(),
        product=product,
        copies_to=copies_to,
        **options,
    )
    headline = f"Issued {len(done.written):,} copies; {len(done.skipped):,} were already there. Ledger: {done.ledger}"
    show(as_json, done.to_dict(), [headline, *note_lines(done.notes)])
