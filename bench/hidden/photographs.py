"""The large photographs on which the keyed model is measured. They played no part in training or tuning it.

apt-get install lomiri-wallpapers-16.04 lomiri-wallpapers-20.04 plasma-workspace-wallpapers
"""

import random
from collections.abc import Iterator
from pathlib import Path

import click
from PIL import Image, ImageOps

import srdw_fast as sf
from srdw_fast.hidden.images import colours_of, find_images, open_image

_LOMIRI = "Bridge Kleiber Picture_0B Picture_1A Wine aitzgorri analogpattern free friends greentock life picosdeeuropa"
_PLASMA = "BytheWater ColdRipple ColorfulCups DarkestHour EveningGlow FallenLeaf Grey Kite OneStandsOut summer_1am"
_PATTERNS = [
    *(f"backgrounds/{name}_by_*.jpg" for name in [*_LOMIRI.split(), "seeding", "sunset"]),
    *(f"wallpapers/{name}/contents/images/2560x1600.jpg" for name in _PLASMA.split()),
]

folder_option = click.option(
    "--photos",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder of your own.  [default: Debian's wallpapers]",
)
size_option = click.option("--size", type=(int, int), default=(768, 512), show_default=True, help="Width and height.")


def photographs(folder: Path | None, size: tuple[int, int]) -> Iterator[Image.Image]:
    """Each scaled and cut to this size."""
    paths = find_images(folder) if folder else [path for each in _PATTERNS for path in Path("/usr/share").glob(each)]
    if not folder and len(paths) != len(_PATTERNS):
        raise click.UsageError(f"some wallpapers are missing: {__doc__.splitlines()[-1]}")
    for path in paths:
        yield ImageOps.fit(colours_of(open_image(path, at_least=size[0])), size, Image.Resampling.LANCZOS)


def draw_key(chance: random.Random) -> sf.Key:
    return sf.Key(chance.randbytes(32))
