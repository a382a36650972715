"""`srdw-fast hidden embed` and `extract`."""

import dataclasses
import secrets
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import srdw_fast as sf
from srdw_fast.cli.exits import BAD_INPUT, EXIT_CODES
from srdw_fast.cli.hidden.options import image_key_option, load_codec, model_option, validation_option
from srdw_fast.cli.options import PATH, device_option, force_option, json_option
from srdw_fast.cli.output import show
from srdw_fast.errors import InputError
from srdw_fast.keys import Key

if TYPE_CHECKING:
    from srdw_fast.hidden import Outcome, Reading


def _sorted(outcomes: Sequence["Outcome"]) -> tuple[dict[Path, "Reading"], list[str]]:
    """The readings, and why the other files have none."""
    outcomes = sorted(outcomes, key=lambda outcome: outcome.path)
    readings = {outcome.path: outcome.reading for outcome in outcomes if outcome.reading is not None}
    errors = [outcome.error for outcome in outcomes if outcome.error is not None]
    if not readings:
        raise InputError("; ".join(errors) or "no image is a regular file")
    return readings, errors


def _show(as_json: bool, fields: dict[str, Any], lines: Iterable[str], errors: list[str]) -> None:
    """Files that failed do not hide the others' results, and JSON stays one object."""
    show(as_json, fields | ({"errors": errors} if errors else {}), lines)
    if errors and as_json:
        sys.exit(BAD_INPUT)
    if errors:
        raise InputError("; ".join(errors))


@click.command()
@click.argument("image", type=PATH)
@image_key_option
@click.option("--message", metavar="BITS", help="The raw bits: 30 for the shipped model, and 64 with a key.")
@click.option(
    "--number", type=int, help="A number of up to 32 bits with a key, and up to 65535 without.  [default: a random one]"
)
@validation_option
@click.option("-o", "--output", type=PATH, help="A file, or a folder for a folder.  [default: NAME.marked.EXT]")
@click.option("--psnr", type=float, help="In dB: higher is fainter and frailer.  [default: by the image's size]")
@model_option
@device_option
@force_option
@json_option
def embed(
    image: Path,
    key: Key | None,
    message: str | None,
    number: int | None,
    validation: int,
    output: Path | None,
    psnr: float | None,
    model: Path | None,
    device: str | None,
    force: bool,
    as_json: bool,
) -> None:
    """Mark IMAGE, or every image under a folder, and read each result back.

    With --key, only the key's holder can read or write the mark, and it outlives turning, mirroring and stretching.
    Exits with 1 if a written file does not read back right, and with 2 if a file could not be marked.
    To go on with an interrupted folder, repeat the command with its --number.
    """
    from srdw_fast.hidden.codec.payload import KEYED_NUMBER_BITS, number_bits
    from srdw_fast.hidden.formats import all_images, remedy, usable_suffixes
    from srdw_fast.release.outputs import check_file

    if message is not None and (number is not None or validation):
        raise click.UsageError("--message gives every bit, so it does not go with --number or --validation")
    codec = load_codec(model, device, key).for_key(key)
    at_random, refused = message is None and number is None, []
    if message is None:
        width = number_bits(codec.bits) if key is None else KEYED_NUMBER_BITS
        number = secrets.randbits(width) if number is None else number
        message = codec.pack(number, validation, key=key)

    if image.is_dir():
        output = output or Path(f"{image.resolve()}.marked")
        if output.resolve().is_relative_to(image.resolve()):
            raise InputError(f"the output {output} must lie outside {image}, or marked images would be marked again")
        if output.exists() and not output.is_dir():
            raise InputError(f"the output for a folder is a folder, but {output} is not a folder")
        targets = {}
        for path in all_images(image):
            if path.suffix.lower() in usable_suffixes():
                targets[path] = output / path.relative_to(image)
            else:
                why = remedy(path) or "; save it as PNG, TIFF or JPEG"
                refused.append(sf.hidden.Outcome(path, error=f"{path} was not marked: its kind cannot be written{why}"))
    else:
        output = output or image.with_stem(f"{image.stem}.marked")
        image.stat()
        check_file(output, force, [image, model])
        targets = {image: output}

    if at_random:
        click.echo(
            f"Picked the number {number}. If this run is interrupted, repeat it with --number {number}", err=True
        )
    outcomes = sf.hidden.embed_files(
        codec, targets, message, key=key, psnr=psnr, overwrite=force, resume=image.is_dir()
    )
    written, errors = _sorted(outcomes + refused)
    resumed = [str(outcome.path) for outcome in outcomes if outcome.resumed]
    dropped = {str(outcome.path): outcome.dropped for outcome in outcomes if outcome.dropped}
    misread = [str(path) for path, reading in written.items() if reading.bits != message]
    what = message if number is None else f"number {number} " + (f"({message})" if key is None else "under the key")
    where = f"{len(written):,} images under {output}" if image.is_dir() else output
    lines = [f"Hid {what} in {where}", *(f"  does not read back right: {path}" for path in misread)]
    lines += [f"  {len(resumed):,} of them were already marked, and were left as they are"] if resumed else []
    lines += [f"  dropped from {path}: {', '.join(names)}" for path, names in dropped.items()]
    fields = {"bits": message, "number": number, "written": list(map(str, written)), "misread": misread}
    _show(as_json, fields | {"resumed": resumed, "dropped": dropped}, lines, errors)
    sys.exit(EXIT_CODES["changed"] if misread else 0)


@click.command()
@click.argument("image", type=PATH)
@image_key_option
@click.option(
    "--number/--bits",
    "checked",
    default=None,
    help='Print the checked number (or "no watermark", and exit with 3), or the raw bits.  '
    "[default: the number, if there is a key or a validation value]",
)
@validation_option
@model_option
@device_option
@json_option
def extract(
    image: Path,
    key: Key | None,
    checked: bool | None,
    validation: int,
    model: Path | None,
    device: str | None,
    as_json: bool,
) -> None:
    """Print the number or the bits in IMAGE, or in every image under a folder.

    A mark that was made with --key is found only with it. An unmarked image gives bits too: only the number can tell
    that there is no watermark.
    """
    from srdw_fast.hidden.codec.payload import VALIDATION_BITS
    from srdw_fast.hidden.formats import all_images

    codec, folder = load_codec(model, device, key), image.is_dir()
    if checked := key is not None or validation != 0 if checked is None else checked:
        codec.pack(0, validation, key=key)  # Refuses a model or a value that cannot be checked.
    readings, errors = _sorted(sf.hidden.read_files(codec, all_images(image) if folder else [image], key=key))
    results, lines = [], []
    for path, reading in readings.items():
        number = reading.number(validation) if codec.bits > VALIDATION_BITS else None
        results.append({"path": str(path), **dataclasses.asdict(reading), "number": number})
        text = reading.bits if not checked else "no watermark" if number is None else str(number)
        lines.append(f"{text}  {path}" if folder else text)
    _show(as_json, {"images": results} if folder else results[0], lines, errors)
    missing = checked and any(result["number"] is None for result in results)
    sys.exit(EXIT_CODES["unmarked"] if missing else 0)
