"""What happens to a published photograph, with Pillow. Each edit draws its own amount."""

import math
import random
from collections.abc import Callable

from PIL import Image, ImageDraw, ImageEnhance, ImageOps

Edit = Callable[[Image.Image, random.Random], Image.Image]


def resized(image: Image.Image, across: float, down: float | None = None) -> Image.Image:
    size = round(image.width * across), round(image.height * (down or across))
    return image.resize(size, Image.Resampling.LANCZOS)


def on_a_page(image: Image.Image, size: tuple[int, int], chance: random.Random) -> Image.Image:
    """The picture somewhere on a page of text, under a coloured bar."""
    page, (width, height) = Image.new("RGB", size, "white"), size
    ImageDraw.Draw(page).rectangle((0, 0, width, 50), "navy")
    line = Image.new("RGB", (width, 20), "white")
    words = "A page holds more words than pictures. " * (width // 256)
    ImageDraw.Draw(line).text((20, 0), words, "black", font_size=14)
    for top in range(60, height, 20):
        page.paste(line, (-chance.randrange(20), top))
    framed = ImageOps.expand(image, 12, "white")
    page.paste(framed, (chance.randrange(width - framed.width), chance.randrange(50, height - framed.height)))
    return page


def _turned(image: Image.Image, chance: random.Random) -> Image.Image:
    """Half of the time on a canvas that holds it all, and half with its corners cut off."""
    return image.rotate(chance.uniform(0, 360), Image.Resampling.BICUBIC, expand=chance.random() < 0.5)


def _stretched(image: Image.Image, chance: random.Random) -> Image.Image:
    factors = [1, chance.choice([1.5, chance.uniform(1, 1.5)]) ** chance.choice([1, -1])]
    return resized(image, *chance.sample(factors, 2))


def _cropped(image: Image.Image, chance: random.Random) -> Image.Image:
    width, height = image.width // 2, image.height // 2
    left, top = chance.randrange(width + 1), chance.randrange(height + 1)
    return image.crop((left, top, left + width, top + height))


def _screenshot(image: Image.Image, chance: random.Random) -> Image.Image:
    """Shown at 60% to 125% on a screen of 1920 x 1080, or smaller if that does not fit."""
    scale = min(chance.uniform(0.6, 1.25), 1800 / image.width, 960 / image.height)
    return on_a_page(resized(image, scale), (1920, 1080), chance)


def _toned(image: Image.Image, chance: random.Random) -> Image.Image:
    brighter = ImageEnhance.Brightness(image).enhance(chance.uniform(0.7, 1.3))
    return ImageEnhance.Contrast(brighter).enhance(chance.uniform(0.7, 1.3))


EDITS: dict[str, Edit] = {
    "Any angle": _turned,
    "Mirror": lambda image, chance: ImageOps.mirror(image),
    "Scale 0.4 to 2": lambda image, chance: resized(image, math.exp(chance.uniform(math.log(0.4), math.log(2)))),
    "Aspect up to 3:2": _stretched,
    "Crop to a quarter": _cropped,
    "Grey": lambda image, chance: image.convert("L"),
    "Brightness and contrast": _toned,
    "Screenshot": _screenshot,
}
EXTREMES: dict[str, Edit] = {
    "Scale 0.4": lambda image, chance: resized(image, 0.4),
    "Scale 2": lambda image, chance: resized(image, 2),
}
