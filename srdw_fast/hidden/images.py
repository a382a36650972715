"""Image files and PIL images, to and from 8-bit tensors."""

import struct
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from srdw_fast.errors import InputError
from srdw_fast.files import PathLike, new_file
from srdw_fast.hidden.codec.tiles import TILE
from srdw_fast.vision.datasets import list_images

_JPEG = ("JPEG", {"quality": 95, "subsampling": 0})
_TIFF = ("TIFF", {"compression": "tiff_deflate"})
_FORMATS: dict[str, tuple[str, dict[str, Any]]] = {
    ".bmp": ("BMP", {}),
    ".jpeg": _JPEG,
    ".jpg": _JPEG,
    ".png": ("PNG", {"compress_level": 3}),
    ".tif": _TIFF,
    ".tiff": _TIFF,
    ".webp": ("WEBP", {"quality": 95}),
}
_READABLE = sorted({name for name, _ in _FORMATS.values()} | {"GIF", "PPM"})
_KEPT = ("dpi", "exif", "icc_profile")
_DESCRIPTIVE = {
    ExifTags.Base[name] for name in ("Artist", "Copyright", "DateTime", "ImageDescription", "Make", "Model")
}


def find_images(folder: PathLike) -> list[Path]:
    """The images under the folder that could be written again in their own format."""
    return [path for path in list_images(Path(folder), _FORMATS, follow_links=False) if path.is_file()]


def open_image(path: PathLike, at_least: int | None = None) -> Image.Image:
    """Decode a file. With `at_least`, a JPEG may be decoded smaller, down to that many pixels a side."""
    with Path(path).open("rb") as file:
        try:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                image = Image.open(file, formats=_READABLE)
            # A phone's JPEG often holds a preview or a depth map as a second picture.
            several = image.format != "MPO" and getattr(image, "n_frames", 1) > 1
            if at_least:
                image.draft(None, (at_least, at_least))
            image.load()
        except Image.UnidentifiedImageError:
            raise InputError(f"{path} is not an image in one of these formats: {', '.join(_READABLE)}") from None
        except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError) as error:
            raise InputError(f"cannot read the image {path}: {error}") from None
    if several:
        raise InputError(f"{path} is animated or has several pages; save each as an image of its own")
    return image


def output_format(path: PathLike) -> tuple[str, dict[str, Any]]:
    suffix = Path(path).suffix.lower()
    if suffix not in _FORMATS:
        raise InputError(f"cannot write {path}: the name must end in one of {', '.join(_FORMATS)}")
    return _FORMATS[suffix]


def save_image(image: Image.Image, path: PathLike, *, overwrite: bool = False) -> None:
    """Write atomically, with the image's EXIF data, colour profile and resolution."""
    name, options = output_format(path)
    if image.has_transparency_data and name in ("BMP", "JPEG"):
        raise InputError(f"cannot write {path}: {name} would lose the transparency; use .png")
    metadata = {label: image.info[label] for label in _KEPT if image.info.get(label)}
    if name == "TIFF" and "exif" in metadata:
        options = {}  # Pillow's compressing writer cannot store a camera's tags
    with new_file(Path(path), overwrite=overwrite) as temporary:
        try:
            image.save(temporary, name, **options, **metadata)
        except ValueError as error:
            raise InputError(f"cannot write {path}: {error}") from None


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
    metadata: dict[str, Any]

    @classmethod
    def of(cls, image: Image.Image) -> "Picture":
        require_markable(image)
        image, metadata = _upright(image)
        if image.mode == "CMYK":
            metadata.pop("icc_profile", None)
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


def _upright(image: Image.Image) -> tuple[Image.Image, dict[str, Any]]:
    """Also gives the metadata to keep. EXIF data that cannot be read is dropped."""
    metadata = {label: image.info[label] for label in _KEPT if label in image.info and label != "exif"}
    try:
        exif = Image.Exif()
        if image.format == "TIFF":  # its tags mostly describe the file's own layout
            exif.update({tag: value for tag, value in image.getexif().items() if tag in _DESCRIPTIVE})
        elif "exif" in image.info:
            exif.load(image.info["exif"])
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            image = ImageOps.exif_transpose(image)
    except (SyntaxError, ValueError, struct.error):
        return image, metadata
    if exif:
        metadata["exif"] = image.info.get("exif") or exif.tobytes()
    return image, metadata


def to_image(pixels: Tensor, *, grey: bool = False) -> Image.Image:
    """A PIL image from uint8 [3, H, W]."""
    return Image.fromarray((pixels[0] if grey else pixels.permute(1, 2, 0)).contiguous().cpu().numpy())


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
