"""Which image files can be read and written, and which files of a folder are images."""

from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from PIL import Image

from srdw_fast.errors import InputError
from srdw_fast.files import PathLike, head

_FORMATS: dict[str, tuple[str, dict[str, Any]]] = {
    "AVIF": (".avif", {"quality": 90, "subsampling": "4:4:4"}),
    "BMP": (".bmp", {}),
    "GIF": (".gif", {}),
    "HEIF": (".heic .heif .hif", {"quality": 90, "chroma": 444}),
    "JPEG": (".jfif .jpe .jpeg .jpg", {"quality": 95, "subsampling": 0}),
    "PNG": (".png", {"compress_level": 3}),
    "PPM": (".pgm .pnm .ppm", {}),
    "TIFF": (".tif .tiff", {"compression": "tiff_deflate"}),
    "WEBP": (".webp", {"quality": 95}),
}
_NAMES = {suffix: name for name, (suffixes, _) in _FORMATS.items() for suffix in suffixes.split()}
_REMEDIES = {"AVIF": "AVIF needs Pillow 11.3 or later", "HEIF": "HEIC needs `pip install pillow-heif`"}
_OTHER_IMAGES = ".arw .cr2 .cr3 .dng .exr .hdr .jxl .nef .nrw .orf .pef .raf .raw .rw2 .srw .svg .xcf"
_NO_IMAGES = ("BUFR", "GRIB", "HDF5", "MPEG", "PDF")


@cache
def usable_formats() -> tuple[str, ...]:
    """Pillow's names for those of our formats that it can read and write here."""
    Image.init()
    with suppress(ImportError):
        import_module("pillow_heif").register_heif_opener()
    return tuple(name for name in _FORMATS if name in Image.SAVE)


def usable_suffixes() -> list[str]:
    return [suffix for suffix, name in _NAMES.items() if name in usable_formats()]


def remedy(path: PathLike) -> str:
    """The end of a sentence that refuses this file: what to install, if that would help."""
    name = _NAMES.get(Path(path).suffix.lower(), "")
    return f"; {_REMEDIES[name]}" if name in _REMEDIES and name not in usable_formats() else ""


def output_format(path: PathLike) -> tuple[str, dict[str, Any]]:
    suffix = Path(path).suffix.lower()
    if suffix not in usable_suffixes():
        raise InputError(
            f"cannot write {path}: the name must end in one of {', '.join(usable_suffixes())}{remedy(path)}"
        )
    return _NAMES[suffix], _FORMATS[_NAMES[suffix]][1]


def _begins_like_an_image(path: Path) -> bool:
    with suppress(OSError):
        start = head(path)
        tests = (Image.OPEN[name][1] for name in usable_formats() if name not in ("BMP", "PPM"))  # Text begins so too.
        return any(test and test(start) for test in tests)
    return False


def all_images(folder: Path) -> list[Path]:
    """Every file under the folder that is an image by its name or its first bytes, whether or not it can be used."""
    usable_formats()
    known = {suffix for suffix, name in Image.registered_extensions().items() if name not in _NO_IMAGES}
    known |= {*_NAMES, *_OTHER_IMAGES.split()}
    shown = (path for path in folder.rglob("*") if not any(part[0] == "." for part in path.relative_to(folder).parts))
    found = [path for path in shown if path.is_file() and (path.suffix.lower() in known or _begins_like_an_image(path))]
    if not found:
        raise InputError(f"{folder} holds no images ({', '.join(usable_suffixes())})")
    return sorted(found)
