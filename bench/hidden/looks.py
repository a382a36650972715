"""What the keyed mark costs in looks and in time, and what somebody without the key can do with its pattern."""

import random
import statistics
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import click
import numpy as np
import torch
import torch.nn.functional as F
from matplotlib import cbook
from PIL import Image, ImageFilter, ImageOps

import srdw_fast as sf
from bench.clock import Call, timed
from bench.hidden.inputs import figures_option
from bench.hidden.photographs import draw_key, folder_option, photographs
from bench.protection.subjects import table
from srdw_fast.hidden.codec.colour import LEVEL, from_bytes, luma, psnr
from srdw_fast.hidden.evaluation import through_file
from srdw_fast.hidden.images import load_square, save_image, to_pixels
from srdw_fast.hidden.keyed.pattern import PERIOD

SIZES = ((768, 512), (1920, 1080))
KEY = draw_key(random.Random(0))


def quality(cover: Image.Image, marked: Image.Image) -> tuple[float, float]:
    """The PSNR over RGB, and the SSIM of brightness with the usual 11 x 11 Gaussian window."""
    pair = from_bytes(to_pixels([cover, marked]))
    x, y = (luma(pair) + 1) / LEVEL
    window = torch.arange(-5.0, 6).square().div(-4.5).softmax(0).expand(4, 1, -1)
    planes = torch.stack([x, y, x * x + y * y, x * y], 1)
    mx, my, squares, product = F.conv2d(F.conv2d(planes, window[..., None], groups=4), window[:, None], groups=4)[0]
    means, (c1, c2) = mx * mx + my * my, (2.55**2, 7.65**2)
    ssim = (2 * mx * my + c1) * (2 * (product - mx * my) + c2) / ((means + c1) * (squares - means + c2))
    return float(psnr(pair[1:] - pair[:1])), float(ssim.mean())


def quality_row(name: str, covers: Sequence[Image.Image], key: sf.Key | None) -> list[str]:
    codec = sf.hidden.load()
    decibels, ssims = np.array([quality(cover, codec.embed_number(cover, 17, key=key)) for cover in covers]).T
    return [name, f"{decibels.mean():.1f}", f"{decibels.min():.1f}", f"{ssims.mean():.3f}", f"{ssims.min():.3f}"]


def time_rows(name: str, covers: Sequence[Image.Image]) -> Iterator[list[str]]:
    codec = sf.hidden.load()

    def cell(calls: Iterator[Call]) -> str:
        times = [1000 * min(timed(call).cpu for _ in range(2)) for call in calls]
        return f"{statistics.median(times):.1f} ({max(times):.0f})"

    for model, key in (("30-bit", None), ("Keyed", KEY)):
        yield [
            f"{model}, {name}",
            cell(partial(codec.embed_number, cover, 17, key=key) for cover in covers),
            cell(partial(codec.read, codec.embed_number(cover, 17, key=key), key=key) for cover in covers),
            cell(partial(codec.read, cover, key=key) for cover in covers),
        ]


def averaged(marked: Image.Image) -> np.ndarray:
    """The pattern as anyone can estimate it from one picture: the mean repeat of its faint detail, repeated."""
    grey = marked.convert("L")
    detail = (np.asarray(grey, float) - np.asarray(grey.filter(ImageFilter.GaussianBlur(4)))).clip(-4, 4)
    down, across = (side // PERIOD for side in detail.shape)
    return np.tile(detail.reshape(down, PERIOD, across, PERIOD).mean((0, 2)), (down, across))[..., None]


def pattern_rows(covers: Sequence[Image.Image]) -> Iterator[list[object]]:
    codec = sf.hidden.load()
    marked = [codec.embed_number(cover, 17, key=KEY) for cover in covers]
    patterns = [averaged(image) for image in marked]
    for name, images, factor in (
        ("Added to another picture", [*covers[1:], covers[0]], 2),
        ("Subtracted", marked, -1.5),
    ):
        changed = [
            Image.fromarray((np.asarray(image) + factor * pattern).round().clip(0, 255).astype(np.uint8))
            for image, pattern in zip(images, patterns, strict=True)
        ]
        read = sum(codec.read(through_file(image, "JPEG", quality=70), key=KEY).number() == 17 for image in changed)
        decibels = statistics.mean(quality(*pair)[0] for pair in zip(images, changed, strict=True))
        yield [name, f"{decibels:.1f}", f"{read} of {len(covers)}"]


def draw(path: Path) -> None:
    """A drawn sky and a face, pixel for pixel: the cover, its marked copy, and 16 times the change."""
    sky = ImageOps.colorize(Image.linear_gradient("L").resize((768, 512)), "#3b6fb6", "#cfe0f0")
    face = load_square(str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)), 512)
    rows = []
    for cover in (sky, face):
        plain, marked = np.asarray(cover, int), np.asarray(sf.hidden.load().embed_number(cover, 17, key=KEY), int)
        rows.append(np.hstack([each[80:336, 100:420] for each in (plain, marked, 128 + 16 * (marked - plain))]))
    save_image(Image.fromarray(np.vstack(rows).clip(0, 255).astype(np.uint8)), path, overwrite=True)


@click.command(help=__doc__)
@folder_option
@figures_option
def main(photos: Path | None, figures: Path) -> None:
    sets = {f"{width} x {height}": list(photographs(photos, (width, height))) for width, height in SIZES}
    models = (("30-bit", None), ("Keyed", KEY))
    rows = (quality_row(f"{model}, {name}", covers, key) for name, covers in sets.items() for model, key in models)
    table("Model | Mean PSNR, dB | Lowest | Mean SSIM | Lowest", rows)
    rows = (row for name, covers in sets.items() for row in time_rows(name, covers))
    table("Processor time in ms: median (longest) | Embed | Plain read | Search that finds nothing", rows)
    small = next(iter(sets.values()))
    table("The averaged pattern of one picture is | PSNR of that change | Read after JPEG 70", pattern_rows(small))
    draw(figures / "hidden-keyed.jpg")


if __name__ == "__main__":
    main()
