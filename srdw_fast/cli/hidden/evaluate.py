"""`srdw-fast hidden evaluate`."""

import dataclasses
from pathlib import Path

import click

import srdw_fast as sf
from srdw_fast.cli.hidden.options import load_codec, model_option
from srdw_fast.cli.options import PATH, device_option, json_option
from srdw_fast.cli.output import show


@click.command()
@click.argument("images", type=PATH)
@model_option
@device_option
@json_option
def evaluate(images: Path, model: Path | None, device: str | None, as_json: bool) -> None:
    """Score a model on up to 1,000 images of a folder, at 128 x 128, through real 8-bit files.

    A keyed model is scored on up to 100, at 512 x 512.
    """
    from srdw_fast.hidden.evaluation import DISTORTIONS, MORE_DISTORTIONS
    from srdw_fast.hidden.images import to_image
    from srdw_fast.hidden.training.dataset import load_folder

    codec = load_codec(model, device)
    keyed = codec.architecture.keyed
    covers = [to_image(pixels) for pixels in (load_folder(images, 100, 512) if keyed else load_folder(images, 1000))]
    result = sf.hidden.evaluate(codec, covers, None if keyed else DISTORTIONS | MORE_DISTORTIONS)
    lines = [
        f"{len(covers):,} images; PSNR {result.psnr:.2f} dB, luma {result.luma_psnr:.2f} dB",
        f"{'':14}{'% of bits':>10}{'% of messages':>15}",
        *(f"{name:14}{value:10.2f}{result.whole[name]:15.1f}" for name, value in result.accuracy.items()),
    ]
    show(as_json, dataclasses.asdict(result), lines)
