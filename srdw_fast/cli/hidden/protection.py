"""`srdw-fast hidden protect` and `verify`."""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import srdw_fast as sf
from srdw_fast.cli.exits import EXIT_CODES
from srdw_fast.cli.hidden.options import model_option
from srdw_fast.cli.options import PATH, force_option, json_option, key_option, mark_options, receipt_option
from srdw_fast.cli.output import chance, report_lines, show, show_warnings
from srdw_fast.keys import Key

if TYPE_CHECKING:
    from srdw_fast.hidden import Codec, MarkSettings, Verification


def _paper_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option(
            "--chunks", type=int, help="W3's blocks in each decoder layer.  [default: 5, or 2 in a linear one]"
        ),
        click.option("--pair", type=(int, int), default=(2, 7), show_default=True, help="W2's digits for 0 and 1."),
        click.option("--decimal", default=4, show_default=True, help="The decimal place that carries W2."),
        click.option("--bits", default=2048, show_default=True, help="The length of W2."),
    ):
        command = option(command)
    return command


@click.command()
@model_option
@click.option("--keyed", is_flag=True, help="Protect the keyed model, which `hidden embed --key` uses.")
@key_option
@click.option("--message", required=True, help="The owner's or the licensee's name.")
@click.option("-o", "--output", type=PATH, required=True, help="The model file to write, beside OUTPUT.receipt.")
@_paper_options
@mark_options
@force_option
@json_option
def protect(
    model: Path | None,
    keyed: bool,
    key: Key,
    message: str,
    output: Path,
    options: dict[str, Any],
    force: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Write W2 and W3 into a copy of a model, and print the validation value that pairs images with it."""
    from srdw_fast.hidden.codec.storage import model_file

    show_warnings(click.get_current_context())
    marks, receipt = sf.hidden.MarkSettings(**settings), Path(f"{output}.receipt")
    source = model_file(model, keyed)
    with_key = " --key KEY" if sf.hidden.load(source, keyed=keyed).architecture.keyed else ""
    protection = sf.hidden.protect(source, key, message, marks, output=output, overwrite=force, **options)
    lines = [
        f"Wrote {output} and {receipt}" + (", which restoring needs" if protection.receipt.required else ""),
        f"Pair images with it: hidden embed IMAGE --model {output}{with_key} --number N "
        f"--validation {protection.validation}",
    ]
    show(as_json, {"validation": protection.validation, "receipt_required": protection.receipt.required}, lines)


def _verification_lines(result: "Verification", codec: "Codec", marks: "MarkSettings") -> Iterator[str]:
    yield from report_lines(result.model)
    if result.owned:
        numbers = ", ".join(str(block.number) for block in result.tampered) or "none"
        yield f"W3: tampered blocks, of the decoder's {len(sf.hidden.blocks(codec, marks))}: {numbers}"
    digits = result.digits
    if digits.validation is None:
        yield "W2: not found with these settings"
    else:
        agreement = f"{digits.agreement:.1%} of the owner's bits ({chance(digits.log10_p)})"
        yield f"W2: {agreement}; validation value {digits.validation}"
    if result.belong_together:
        yield f"W1: number {result.number}. This image and this model belong together"
    elif result.image_bits is not None:
        yield "W1: no watermark that is paired with this model"


@click.command()
@click.argument("image", type=PATH, required=False)
@click.option("--model", type=PATH, required=True, help="The model in question: a file or a hub id.")
@key_option
@receipt_option
@_paper_options
@json_option
def verify(image: Path | None, model: Path, key: Key, receipt: Path | None, as_json: bool, **settings: Any) -> None:
    """Name the model's tampered blocks, read its owner's bits, and say whether IMAGE belongs with it.

    Give the settings that `hidden protect` was given. Exits with 0 if all is well, 1 if the model was changed, and 3 if
    the model or the image has no mark under this key.
    """
    from srdw_fast.hidden.images import open_image

    codec, marks = sf.hidden.load(model), sf.hidden.MarkSettings(**settings)
    result = sf.hidden.verify(codec, key, None if image is None else open_image(image), marks, receipt)
    show(as_json, result.to_dict(), _verification_lines(result, codec, marks))
    missing = result.digits.validation is None or (image is not None and not result.belong_together)
    sys.exit(EXIT_CODES[result.verdict] or (EXIT_CODES["unmarked"] if missing else 0))
