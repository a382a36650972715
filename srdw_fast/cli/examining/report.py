"""`srdw-fast report`."""

from pathlib import Path

import click

from srdw_fast.cli.examining.answers import answers_option, headline, quantised_option, traced
from srdw_fast.cli.options import PATH, force_option, json_option, key_option, original_option, receipt_option
from srdw_fast.cli.output import HEADLINES, show
from srdw_fast.files import check_new
from srdw_fast.keys import Key


@click.command()
@click.argument("model", required=False)
@answers_option
@quantised_option
@key_option
@receipt_option
@original_option
@click.option("--ledger", type=PATH, help="The ledger.csv that issue wrote, to name the licensee.")
@click.option("--key-samples", type=PATH, metavar="RECEIPT", help="Also show this SRDW receipt's secret key samples.")
@click.option("-o", "--output", type=PATH, required=True, help="The HTML file.")
@force_option
@json_option
def report(
    model: str | None,
    answers: Path | None,
    quantised: str | None,
    key: Key,
    receipt: Path | None,
    original: str | None,
    ledger: Path | None,
    key_samples: Path | None,
    output: Path,
    force: bool,
    as_json: bool,
) -> None:
    """Write the evidence on MODEL, or in a transcript, as one HTML page, for a reader who is no specialist."""
    from srdw_fast.forensics.page import write_report
    from srdw_fast.release.outputs import check_apart

    pictures = []
    if key_samples:
        from srdw_fast.srdw import KeySamples

        pictures = KeySamples.of(key, key_samples).as_png()
        check_apart(output, [key_samples])
    if answers:
        check_new(output, force)
        check_apart(output, [answers, *([Path(quantised)] if quantised else [])])
    heard = traced(model, answers, original, quantised, key, ledger, receipt=receipt)
    found = write_report(
        heard or model,
        key,
        output,
        receipt=receipt,
        original=original,
        ledger=ledger,
        key_samples=pictures,
        overwrite=force,
    )
    said = headline(heard) if heard else HEADLINES[found.report.verdict]
    show(as_json, {"output": output, **found.to_dict()}, [f"Wrote {output}. {said}"])
