"""The options that choose a model."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

import srdw_fast as sf
from srdw_fast.cli.options import PATH
from srdw_fast.devices import choose_device

if TYPE_CHECKING:
    from srdw_fast.hidden import Codec

model_option = click.option(
    "--model", type=PATH, help="A model file, ours or the port's, or a hub id.  [default: the shipped one]"
)
validation_option = click.option(
    "--validation", type=int, default=0, help="The value that `hidden protect` printed, to pair images with its model."
)


def load_codec(model: Path | None, device: str | None) -> "Codec":
    place = choose_device(device, kernels=False)
    return sf.hidden.load(model).to(place)
