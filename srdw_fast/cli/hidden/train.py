"""`srdw-fast hidden train`."""

import dataclasses
from pathlib import Path
from typing import Any

import click

import srdw_fast as sf
from srdw_fast.cli.options import PATH, device_option, force_option
from srdw_fast.cli.output import show_warnings
from srdw_fast.files import check_new
from srdw_fast.text import printable


@click.command()
@click.argument("images", type=PATH, required=False)
@click.option("-o", "--output", type=PATH, required=True, help="The model file to write.")
@click.option("--preset", type=click.Choice(["fast", "keyed", "paper"]), default="fast", show_default=True)
@click.option("--validation", type=PATH, help="A folder of other images.  [default: up to 96 are held out]")
@click.option("--steps", type=int, help="[default: the preset's]")
@click.option("--batch", type=int, help="Images a step on each device.  [default: the preset's]")
@click.option("--bits", type=int, help="The length of a message.  [default: 30; always 64 for keyed]")
@click.option("--psnr", type=float, help="The strength of the mark, in dB.  [default: 35 for fast, and 42 for keyed]")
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
    from srdw_fast.devices import choose_device
    from srdw_fast.hidden.training.processes import is_first_process
    from srdw_fast.hidden.training.recipes import PRESETS

    def changed(defaults: Any, **given: Any) -> Any:
        return dataclasses.replace(defaults, **{name: value for name, value in given.items() if value is not None})

    if psnr is not None and preset == "paper":
        raise click.UsageError(
            "the paper's encoder learns its own strength, so --psnr goes with the other presets only"
        )
    architecture = changed(PRESETS[preset].architecture, bits=bits, psnr=psnr)
    recipe = changed(PRESETS[preset], architecture=architecture, **settings)
    check_new(output, force)
    show_warnings(click.get_current_context())
    place, checkpoint = choose_device(device, kernels=False), Path(f"{output}.checkpoint")
    if images is None:
        data = sf.hidden.TrainingImages.generated(validation=validation)
    else:
        data = sf.hidden.TrainingImages.from_folder(images, validation)
    codec = sf.hidden.train(
        data,
        recipe,
        checkpoint=checkpoint,
        device=place,
        mixed_precision=mixed_precision,
        validate_every=validate_every,
        on_validation=click.echo,
    )
    if is_first_process():
        sf.hidden.save(codec, output, overwrite=force)
        checkpoint.unlink()
        click.echo(printable(f"Wrote {output}"))
