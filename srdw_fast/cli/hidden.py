"""`srdw-fast hidden`: image watermarks. The library is imported inside each command, so that help needs no torch."""

import dataclasses
import secrets
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import srdw_fast as sf
from srdw_fast.cli.options import PATH, force_option, json_option, key_option, receipt_option
from srdw_fast.cli.output import EXIT_CODES, chance, printable, report_lines, show
from srdw_fast.errors import InputError, ReceiptRequiredWarning
from srdw_fast.files import check_new
from srdw_fast.keys import Key

if TYPE_CHECKING:
    from srdw_fast.hidden import Codec, MarkSettings, Outcome, Validation, Verification

Command = Callable[..., None]

_MISREAD, _BAD_INPUT, _NO_MARK = 1, 2, 3

model_option = click.option("--model", type=PATH, help="A model file, ours or the port's.  [default: the shipped one]")
device_option = click.option("--device", help="cpu, cuda or cuda:N.  [default: a GPU if there is one]")
validation_option = click.option(
    "--validation", type=int, default=0, help="The value that `hidden protect` printed, to pair images with its model."
)


def mark_options(command: Command) -> Command:
    for option in (
        click.option("--chunks", type=int, help="W3's blocks in each decoder layer.  [default: 42 in all]"),
        click.option("--pair", type=(int, int), default=(2, 7), show_default=True, help="W2's digits for 0 and 1."),
        click.option("--decimal", default=4, show_default=True, help="The decimal place that carries W2."),
        click.option("--bits", default=2048, show_default=True, help="The length of W2."),
    ):
        command = option(command)
    return command


def _load(model: Path | None, device: str | None) -> "Codec":
    from srdw_fast.hidden.training import choose_device

    return sf.hidden.load(model).to(choose_device(device))


def _check_output(path: Path, force: bool, *inputs: Path | None) -> None:
    from srdw_fast.release.outputs import check_apart

    check_apart(path, [other for other in inputs if other])
    check_new(path, force)


def _usable(outcomes: Sequence["Outcome"]) -> Iterator[tuple[Path, "sf.hidden.Reading"]]:
    for outcome in sorted(outcomes, key=lambda outcome: outcome.path):
        if outcome.reading is None:
            click.echo(f"Error: {printable(str(outcome.error))}", err=True)
        else:
            yield outcome.path, outcome.reading


@click.group()
def hidden() -> None:
    """Hide bits in images, and protect the model that reads them."""


@hidden.command()
@click.argument("image", type=PATH)
@click.option("--message", metavar="BITS", help="The raw bits: 30 for the shipped model.")
@click.option("--number", type=int, help="A number up to 65535, stored with a check.  [default: a random one]")
@validation_option
@click.option("-o", "--output", type=PATH, help="A file, or a folder for a folder.  [default: NAME.marked.EXT]")
@click.option("--psnr", type=float, help="In dB: higher is fainter and frailer.  [default: by the image's size]")
@model_option
@device_option
@force_option
@json_option
def embed(
    image: Path,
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

    Exits with 1 if a written file does not read back right, and with 2 if a file could not be marked.
    """
    from srdw_fast.hidden.images import find_images
    from srdw_fast.hidden.payload import number_bits

    if message is not None and (number is not None or validation):
        raise click.UsageError("--message gives every bit, so it does not go with --number or --validation")
    codec = _load(model, device)
    if message is None:
        number = secrets.randbits(number_bits(codec.bits)) if number is None else number
        message = sf.hidden.pack(number, codec.bits, validation)

    if image.is_dir():
        output = output or Path(f"{image.resolve()}.marked")
        if output.resolve().is_relative_to(image.resolve()):
            raise InputError(f"the output {output} must lie outside {image}, or marked images would be marked again")
        if output.exists() and not output.is_dir():
            raise InputError(f"the output for a folder is a folder, but {output} is not a folder")
        targets = {path: output / path.relative_to(image) for path in find_images(image)}
    else:
        output = output or image.with_stem(f"{image.stem}.marked")
        image.stat()
        _check_output(output, force, image, model)
        targets = {image: output}

    outcomes = sf.hidden.embed_files(codec, targets, message, psnr=psnr, overwrite=force)
    written = dict(_usable(outcomes))
    misread = [str(path) for path, reading in written.items() if reading.bits != message]
    if written:
        what = message if number is None else f"number {number} ({message})"
        where = f"{len(written):,} images under {output}" if image.is_dir() else output
        lines = [f"Hid {what} in {where}", *(f"  does not read back right: {path}" for path in misread)]
        show(
            as_json, {"bits": message, "number": number, "written": list(map(str, written)), "misread": misread}, lines
        )
    sys.exit(_BAD_INPUT if len(written) < len(outcomes) else _MISREAD if misread else 0)


@hidden.command()
@click.argument("image", type=PATH)
@click.option("--number", "checked", is_flag=True, help='Print the checked number, or "no watermark" and exit with 3.')
@validation_option
@model_option
@device_option
@json_option
def extract(image: Path, checked: bool, validation: int, model: Path | None, device: str | None, as_json: bool) -> None:
    """Print the bits in IMAGE, or in every image under a folder.

    An unmarked image gives bits too: only --number can tell that there is no watermark.
    """
    from srdw_fast.hidden.images import find_images
    from srdw_fast.hidden.payload import VALIDATION_BITS

    codec, folder = _load(model, device), image.is_dir()
    if checked := checked or validation != 0:
        sf.hidden.pack(0, codec.bits, validation)  # Refuses a model or a value that cannot be checked.
    outcomes = sf.hidden.read_files(codec, find_images(image) if folder else [image])
    results, lines = [], []
    for path, reading in _usable(outcomes):
        number = reading.number(validation) if codec.bits > VALIDATION_BITS else None
        results.append({"path": str(path), **dataclasses.asdict(reading), "number": number})
        text = reading.bits if not checked else "no watermark" if number is None else str(number)
        lines.append(f"{text}  {path}" if folder else text)
    if results:
        show(as_json, {"images": results} if folder else results[0], lines)
    missing = checked and any(result["number"] is None for result in results)
    sys.exit(_BAD_INPUT if len(results) < len(outcomes) else _NO_MARK if missing else 0)


@hidden.command()
@click.argument("images", type=PATH, required=False)
@click.option("-o", "--output", type=PATH, required=True, help="The model file to write.")
@click.option("--preset", type=click.Choice(["fast", "paper"]), default="fast", show_default=True)
@click.option("--validation", type=PATH, help="A folder of other images.  [default: up to 96 are held out]")
@click.option("--steps", type=int, help="[default: the preset's]")
@click.option("--batch", type=int, help="Images a step on each device.  [default: the preset's]")
@click.option("--bits", type=int, help="The length of a message.  [default: 30]")
@click.option("--psnr", type=float, help="The strength of the fast preset's mark, in dB.  [default: 35]")
@click.option("--seed", type=int, help="[default: 0]")
@click.option("--validate-every", default=500, show_default=True, help="Steps between validations and checkpoints.")
@click.option("--mixed-precision/--float32", default=None, help="[default: mixed where the hardware has bfloat16]")
@device_option
@force_option
def train(
    images: Path | None,
    output: Path,
    preset: str,
    validation: Path | None,
    bits: int | None,
    psnr: float | None,
    validate_every: int,
    mixed_precision: bool | None,
    device: str | None,
    force: bool,
    **settings: int | None,
) -> None:
    """Train a model on the folder IMAGES, or without it on generated images.

    An interrupted run leaves OUTPUT.checkpoint, and the same command resumes from it. For several devices, run
    `torchrun --nproc-per-node N -m srdw_fast hidden train ...`.
    """
    from tqdm import tqdm

    from srdw_fast.hidden.recipes import PRESETS
    from srdw_fast.hidden.training import choose_device, is_first_process

    def changed(defaults: Any, **given: Any) -> Any:
        return dataclasses.replace(defaults, **{name: value for name, value in given.items() if value is not None})

    def report(result: "Validation") -> None:
        tqdm.write(f"step {result.step:,}  loss {result.message_loss:.4f}  {result.evaluation}")

    if psnr is not None and preset == "paper":
        raise click.UsageError("the paper's encoder learns its own strength, so --psnr goes with the fast preset only")
    architecture = changed(PRESETS[preset].architecture, bits=bits, psnr=psnr)
    recipe = changed(PRESETS[preset], architecture=architecture, **settings)
    _check_output(output, force)
    place, checkpoint = choose_device(device), Path(f"{output}.checkpoint")
    if images is None:
        data = sf.hidden.TrainingImages.generated(validation=validation)
    else:
        data = sf.hidden.TrainingImages.from_folder(images, validation)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: tqdm.write(f"Warning: {message}", sys.stderr)
        codec = sf.hidden.train(
            data,
            recipe,
            checkpoint=checkpoint,
            device=place,
            mixed_precision=mixed_precision,
            validate_every=validate_every,
            on_validation=report,
        )
    if is_first_process():
        sf.hidden.save(codec, output, overwrite=force)
        checkpoint.unlink()
        click.echo(printable(f"Wrote {output}"))


@hidden.command()
@click.argument("images", type=PATH)
@model_option
@device_option
@json_option
def evaluate(images: Path, model: Path | None, device: str | None, as_json: bool) -> None:
    """Score a model on up to 1,000 images of a folder, at 128 x 128, through real 8-bit files."""
    from srdw_fast.hidden.dataset import load_folder
    from srdw_fast.hidden.evaluation import DISTORTIONS, MORE_DISTORTIONS
    from srdw_fast.hidden.images import to_image

    codec = _load(model, device)
    covers = [to_image(pixels) for pixels in load_folder(images, 1000)]
    result = sf.hidden.evaluate(codec, covers, DISTORTIONS | MORE_DISTORTIONS)
    lines = [
        f"{len(covers):,} images; PSNR {result.psnr:.2f} dB, luma {result.luma_psnr:.2f} dB",
        f"{'':14}{'% of bits':>10}{'% of messages':>15}",
        *(f"{name:14}{value:10.2f}{result.whole[name]:15.1f}" for name, value in result.accuracy.items()),
    ]
    show(as_json, dataclasses.asdict(result), lines)


@hidden.command()
@model_option
@key_option
@click.option("--message", required=True, help="The owner's or the licensee's name.")
@click.option("-o", "--output", type=PATH, required=True, help="The model file to write, beside OUTPUT.receipt.")
@mark_options
@force_option
@json_option
def protect(
    model: Path | None, key: Key, message: str, output: Path, force: bool, as_json: bool, **settings: Any
) -> None:
    """Write W2 and W3 into a copy of a model, and print the validation value that pairs images with it."""
    from srdw_fast.hidden.storage import SHIPPED

    marks, receipt = sf.hidden.MarkSettings(**settings), Path(f"{output}.receipt")
    for path in (output, receipt):
        _check_output(path, force, model or SHIPPED)
    codec = sf.hidden.load(model)
    with warnings.catch_warnings(action="ignore", category=ReceiptRequiredWarning):
        protection = sf.hidden.protect(codec, key, message, marks)
    protection.receipt.save(receipt, force)
    sf.hidden.save(codec, output, overwrite=force)
    lines = [
        f"Wrote {output} and {receipt}" + (", which restoring needs" if protection.receipt.required else ""),
        f"Pair images with it: hidden embed IMAGE --model {output} --number N --validation {protection.validation}",
    ]
    show(as_json, {"validation": protection.validation, "receipt_required": protection.receipt.required}, lines)


def _verification_lines(result: "Verification", codec: "Codec", marks: "MarkSettings") -> Iterator[str]:
    yield from report_lines(result.model)
    if result.model.owned:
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


@hidden.command()
@click.argument("image", type=PATH, required=False)
@click.option("--model", type=PATH, required=True, help="The model file in question.")
@key_option
@receipt_option
@mark_options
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
    sys.exit(EXIT_CODES[result.model.verdict] or (_NO_MARK if missing else 0))
