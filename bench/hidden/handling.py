"""How many numbers are read after everyday handling, and how many unmarked pictures give one.

python -m bench.hidden.handling LARGE_PHOTOS SMALL_PHOTOS
"""

import random
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import click
from PIL import Image, ImageDraw

import srdw_fast as sf
from bench.hidden.edits import on_a_page, resized
from srdw_fast.hidden.evaluation import through_file
from srdw_fast.hidden.images import find_images, load_square

Step = Callable[[Image.Image], Image.Image]
FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


def jpeg(image: Image.Image) -> Image.Image:
    return through_file(image, "JPEG", quality=80)


def screenshot(image: Image.Image, scale: float, chance: random.Random) -> Image.Image:
    return on_a_page(resized(image, scale), (1024, 640), chance)


def cut_out(image: Image.Image, backdrop: str) -> Image.Image:
    page, mask = Image.new("RGB", (384, 384), backdrop), Image.new("L", image.size)
    ImageDraw.Draw(mask).ellipse((0, 0, *image.size), 255)
    page.paste(image, (70, 150), mask)
    return page


@click.command(help=__doc__)
@click.argument("large_photos", type=FOLDER)
@click.argument("small_photos", type=FOLDER)
@click.option("--numbers", default=100, show_default=True, help="Numbers, from 0, for each kind of handling.")
@click.option("--unmarked", default=0, show_default=True, help="Unmarked pictures for each kind of handling.")
def main(large_photos: Path, small_photos: Path, numbers: int, unmarked: int) -> None:
    codec, chance = sf.hidden.load(), random.Random(0)
    large = [load_square(path, 512) for path in find_images(large_photos)]
    small = [load_square(path, 144) for path in find_images(small_photos)[: max(numbers, unmarked)]]
    kinds: dict[str, tuple[list[Image.Image], Step]] = {
        "Halved": (large, partial(resized, across=0.5)),
        "Halved, JPEG 80": (large, lambda image: jpeg(resized(image, 0.5))),
        "Screenshot at 80%": (small, partial(screenshot, scale=0.8, chance=chance)),
        "Screenshot at 125%": (small, partial(screenshot, scale=1.25, chance=chance)),
        "On white, JPEG 80": ([cut_out(image, "white") for image in small], jpeg),
        "On black, JPEG 80": ([cut_out(image, "black") for image in small], jpeg),
    }
    for name, (covers, handle) in kinds.items():
        pictures = (covers[n % len(covers)] for n in range(numbers))
        read = [codec.read(handle(codec.embed_number(cover, n))).number() for n, cover in enumerate(pictures)]
        missed = [n for n in range(numbers) if read[n] != n]
        wrong = sum(read[n] is not None for n in missed)
        controls, start = [handle(cover) for cover in covers[:unmarked]], time.process_time()
        false = sum(reading.number() is not None for reading in codec.read_all(controls))
        each = 1000 * (time.process_time() - start) / max(1, len(controls))
        print(f"{name}: {numbers - len(missed)} of {numbers} read, {wrong} wrong; first missed: {missed[:10]}")
        if controls:
            print(f"  unmarked: {false} of {len(controls)} gave a number, {each:.0f} ms each")


if __name__ == "__main__":
    main()
