"""The options that choose a model."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

import srdw_fast as sf
from srdw_fast.cli.options import PATH, load_key
from srdw_fast.devices import choose_device
from srdw_fast.keys import Key

if TYPE_CHECKING:
    from srdw_fast.hidden import Codec

model_option = click.option(
    "--model", type=PATH, help="A model file, ours or the port's, or a hub id.  [default: the shipped one]"
)
image_key_option = click.option(
    "--key",
    type=PATH,
    callback=load_key,
    help="The owner's secret key, for the keyed mark: a file, env:VARIABLE, or - for the standard input.",
)
validation_option = click.option(
    "--validation", type=int, default=0, help="The value that `hidden protect` printed, to pair images with its model."
)


def load_codec(model: Path | None, device: str | None, key: Key | None = None) -> "Codec":
    place = choose_device(device, kernels=False)
    return sf.hidden.load(model, keyed=key is not None).to(place)
