"""Image watermarks, beside what Pillow takes to handle the same picture."""

import io
import pathlib
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from PIL import Image, ImageFilter

import srdw_fast as sf
from bench.clock import Call
from bench.paths.commands import command
from bench.paths.limits import starting
from bench.paths.path import Path

PHOTOS = {"128px": (128, 128), "2MP": (1920, 1080), "24MP": (6000, 4000)}
_BITS = "011010011001011010010110011010"


def photo(name: str) -> Image.Image:
    """Smooth colours with some grain. What a picture shows does not change the work."""
    random, (width, height) = np.random.default_rng(0), PHOTOS[name]
    coarse = Image.fromarray(random.integers(0, 248, (height // 32, width // 32, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BILINEAR))
    return Image.fromarray(smooth + random.integers(0, 8, smooth.shape, np.uint8))


def limits(image: Image.Image, folder: pathlib.Path) -> dict[str, Call]:
    image.save(folder / "photo.jpg", quality=95, subsampling=0)
    decoder, tile = sf.hidden.load().decoder.eval(), torch.zeros(1, 3, 16, 16)
    return {
        "network": torch.no_grad()(partial(decoder.get_submodule("blocks"), tile)),
        "blur": partial(image.filter, ImageFilter.BoxBlur(1)),
        "decode": lambda: Image.open(folder / "photo.jpg").load(),
        "encode": lambda: image.save(io.BytesIO(), "JPEG", quality=95, subsampling=0),
        "spectra": partial(torch.fft.rfft2, torch.zeros(3, *(min(side, 1024) * 3 // 2 for side in image.size))),
        "torch": starting("torch"),
    }


def _holds(number: int | None, reading: sf.hidden.Reading) -> bool:
    return reading.number() == number


def paths(image: Image.Image, folder: pathlib.Path) -> Iterator[Path]:
    codec = sf.hidden.load()
    marked = codec.embed(image, _BITS)
    marked.save(folder / "marked.jpg", quality=95, subsampling=0)
    yield Path("hidden embed", partial(codec.embed, image, _BITS), {"blur": 2, "network": 1})
    yield Path(
        "hidden extract", partial(codec.extract, marked), {"blur": 1, "network": 1}, check=lambda bits: bits == _BITS
    )
    written = {"torch": 1, "decode": 2, "blur": 2, "encode": 1}  # the written file is read back
    yield command("hidden embed", f"hidden embed photo.jpg --message {_BITS} -o out.jpg", written, folder)
    yield command("hidden extract", "hidden extract marked.jpg", {"torch": 1, "decode": 1, "blur": 1}, folder)

    key = sf.Key(bytes(32))
    key.save(folder / "owner.key")
    keyed = codec.embed_number(image, 17, key=key)
    keyed.save(folder / "keyed.jpg", quality=95, subsampling=0)
    yield Path("hidden embed, keyed", partial(codec.embed_number, image, 17, key=key), {"blur": 2, "network": 1})
    for name, picture, number, limit in (("keyed", keyed, 17, {}), ("keyed search", image, None, {"spectra": 3})):
        read = partial(codec.read, picture, key=key)
        yield Path(f"hidden extract, {name}", read, {"blur": 1, "network": 1} | limit, check=partial(_holds, number))
    reading = {"torch": 1, "decode": 1, "blur": 1}
    yield command("hidden embed, keyed", "hidden embed photo.jpg --key owner.key -o out.jpg", written, folder)
    yield command("hidden extract, keyed", "hidden extract keyed.jpg --key owner.key", reading, folder)
    searching = reading | {"spectra": 3}
    yield command("hidden extract, keyed search", "hidden extract photo.jpg --key owner.key", searching, folder, code=3)
