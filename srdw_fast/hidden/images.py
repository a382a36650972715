"""Image files and PIL images, to and from 8-bit tensors."""

import struct
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from srdw_fast.errors import InputError
from srdw_fast.files import PathLike, new_file
from srdw_fast.hidden.codec.tiles import TILE
from srdw_fast.hidden.formats import output_format, remedy, usable_formats, usable_suffixes
from srdw_fast.hidden.metadata import EXIF_ERRORS, Metadata, metadata_of, read_ahead, save_options
from srdw_fast.vision.datasets import list_images

_DAMAGED = (OSError, SyntaxError, ValueError, EOFError, RuntimeError, Image.DecompressionBombError)


def find_images(folder: PathLike) -> list[Path]:
    """The images under the folder to train or test on. GIFs are left out, as they are often animated."""
    suffixes = set(usable_suffixes()) - {".gif"}
    return [path for path in list_images(Path(folder), suffixes, follow_links=False) if path.is_file()]


def open_image(path: PathLike, at_least: int | None = None) -> Image.Image:
    """Decode a file. With `at_least`, a JPEG may be decoded smaller, down to that many pixels a side."""
    with Path(path).open("rb") as file:
        try:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                image = Image.open(file, formats=usable_formats())
            # A phone's JPEG often holds a preview or a depth map as a second picture.
            several = image.format != "MPO" and getattr(image, "n_frames", 1) > 1
            if at_least:
                image.draft(None, (at_least, at_least))
            read_ahead(image)
            image.load()
        except Image.UnidentifiedImageError:
            formats = ", ".join(usable_formats())
            raise InputError(f"{path} is not an image in one of these formats: {formats}{remedy(path)}") from None
        except _DAMAGED as error:
            raise InputError(f"cannot read the image {path}: {error}") from None
    if several:
        raise InputError(f"{path} is animated or has several pages; save each as an image of its own")
    return image


def _loses_transparency(image: Image.Image, name: str) -> bool:
    if not image.has_transparency_data:
        return False
    if name == "GIF":
        return any(image.convert("RGBA").getchannel("A").histogram()[1:255])
    return name in ("BMP", "JPEG", "PPM")


def save_image(image: Image.Image, path: PathLike, *, overwrite: bool = False) -> None:
    """Write atomically, with all of the image's metadata that the format holds."""
    name, options = output_format(path)
    if _loses_transparency(image, name):
        raise InputError(f"cannot write {path}: {name} would lose the transparency; use .png")
    with new_file(Path(path), overwrite=overwrite) as temporary:
        try:
            (_with_palette(image) if name == "GIF" else image).save(
                temporary, name, **options | save_options(image, name)
            )
        except (ValueError, RuntimeError, struct.error) as error:
            raise InputError(f"cannot write {path}: {error}") from None


def _with_palette(image: Image.Image) -> Image.Image:
    """Dithered, since the nearest of 256 colours would round the mark away."""
    if image.mode == "L":
        return image
    colours = image.convert("RGB")
    indexed = colours.quantize(palette=colours.quantize(255))
    indexed.info.clear()
    if image.has_transparency_data:
        indexed.putpalette((indexed.getpalette() or []) + [0] * (768 - len(indexed.getpalette() or [])))
        indexed.paste(255, mask=ImageOps.invert(image.convert("RGBA").getchannel("A")))
        indexed.info["transparency"] = 255
    return indexed


def require_markable(image: Image.Image) -> None:
    if not isinstance(image, Image.Image):
        raise InputError(f"expected a PIL image, not {type(image).__name__}")
    if image.mode.startswith(("I", "F", "LAB")):
        raise InputError(f"cannot use an image of mode {image.mode}; convert it to 8-bit grey or RGB")
    if min(image.size) < TILE:
        raise InputError(f"an image needs at least {TILE} x {TILE} pixels, not {image.width} x {image.height}")


@dataclass(frozen=True)
class Picture:
    """An upright image, split into the pixels that carry a mark and all that passes by it."""

    pixels: Tensor
    """uint8, [3, H, W]."""
    grey: bool
    alpha: Image.Image | None
    metadata: Metadata

    @classmethod
    def of(cls, image: Image.Image) -> "Picture":
        require_markable(image)
        source, image = image, _upright(image)
        metadata = metadata_of(source, image)
        grey = image.mode in ("1", "L", "LA", "La")
        alpha = None
        if image.has_transparency_data:
            image = image.convert("LA" if grey else "RGBA")
            alpha = image.getchannel("A")
        pixels = torch.from_numpy(np.array(image if image.mode == "RGB" else image.convert("RGB")))
        return cls(pixels.permute(2, 0, 1), grey, alpha, metadata)

    def with_pixels(self, pixels: Tensor) -> Image.Image:
        image = to_image(pixels, grey=self.grey)
        if self.alpha is not None:
            image.putalpha(self.alpha)
        image.info.update(self.metadata)
        return image


def _upright(image: Image.Image) -> Image.Image:
    read_ahead(image)
    image.load()  # A PNG's metadata may follow its pixels.
    with suppress(*EXIF_ERRORS):
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            return ImageOps.exif_transpose(image)
    return image


def colours_of(image: Image.Image) -> Image.Image:
    """The image, upright and in RGB. It is not copied if it already is."""
    require_markable(image)
    image = _upright(image)
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode == "La" else "RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")


def to_image(pixels: Tensor, *, grey: bool = False) -> Image.Image:
    """A PIL image from uint8 [3, H, W]."""
    return Image.fromarray((pixels[0] if grey else pixels.permute(1, 2, 0)).contiguous().cpu().numpy())


def reduced_pixels(image: Image.Image, factor: int) -> Tensor:
    """uint8 [1, 3, H, W] from an upright RGB image: the mean of each square of this side."""
    return torch.from_numpy(np.array(image.reduce(factor) if factor > 1 else image)).permute(2, 0, 1)[None]


def to_pixels(images: Sequence[Image.Image]) -> Tensor:
    """uint8 [N, 3, H, W] from PIL images of one size."""
    return torch.stack([Picture.of(image).pixels for image in images])


def load_square(path: PathLike, side: int) -> Image.Image:
    """The file's central square, upright and scaled to this side, in RGB."""
    image = open_image(path, at_least=2 * side)
    try:
        upright = to_image(Picture.of(image).pixels)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return ImageOps.fit(upright, (side, side), Image.Resampling.BICUBIC)
