"""Image data on disk, as datasets of (image, label).

source = sf.srdw.open_dataset("photos/train")                       # a folder per class, or one flat folder
source = sf.srdw.open_dataset("mnist/train-images-idx3-ubyte.gz")   # labels are read from the file beside it
"""

import gzip
import math
import os
import struct
import zlib
from collections.abc import Collection
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from torch.utils.data import Dataset

from srdw_fast.errors import InputError

IMAGE_SUFFIXES = frozenset({".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"})
MAX_IDX_BYTES = 2**31
UNLABELLED = -1


class UnreadableImageError(InputError):
    """A file is named like an image and cannot be decoded."""


def list_images(root: str | Path, suffixes: Collection[str] = IMAGE_SUFFIXES, follow_links: bool = True) -> list[Path]:
    """Every image under a folder, by suffix, in a fixed order. Hidden files and folders are left out."""
    if not Path(root).is_dir():
        raise InputError(f"{root} is not a folder")
    found, visited = [], {Path(root).resolve()}
    for folder, folders, files in os.walk(root, followlinks=follow_links):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        if follow_links:  # to each folder once, so that they cannot loop
            places = {Path(folder, name).resolve(): name for name in folders}
            folders[:] = [name for place, name in places.items() if place not in visited]
            visited.update(places)
        found += [Path(folder, name) for name in files if name[0] != "." and Path(name).suffix.lower() in suffixes]
    if not found:
        raise InputError(f"{root} holds no images ({', '.join(sorted(suffixes))})")
    return sorted(found)


class ImageTree(Dataset[tuple[Image.Image, int]]):
    """The images under a folder. Each first-level folder is a class; images beside those folders are unlabelled.

    Hidden files and folders, and files without an image's suffix, are passed over.
    """

    def __init__(self, root: str | Path) -> None:
        self.root = Path(root)
        self.paths = list_images(self.root)
        routes = [path.relative_to(self.root).parts for path in self.paths]
        self.classes = sorted({p[0] for p in routes if len(p) > 1})
        numbers = {name: number for number, name in enumerate(self.classes)}
        self.labels = [numbers.get(p[0], UNLABELLED) for p in routes]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        path = self.paths[index]
        try:
            with Image.open(path) as image:
                return ImageOps.exif_transpose(image), self.labels[index]
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise UnreadableImageError(f"{path} cannot be read as an image: {error}") from error


class IdxImages(Dataset[tuple[Image.Image, int]]):
    """MNIST's format, gzipped or not. Without a labels file, given or beside the images, they are unlabelled."""

    def __init__(self, images: str | Path, labels: str | Path | None = None) -> None:
        images = Path(images)
        self.pixels = read_idx(images, dimensions=3)
        beside = images.with_name(images.name.replace("images", "labels").replace("idx3", "idx1"))
        if labels is None and beside != images and beside.exists():
            labels = beside
        self.labels = np.full(len(self.pixels), UNLABELLED) if labels is None else read_idx(Path(labels), dimensions=1)
        if len(self.labels) != len(self.pixels):
            raise InputError(f"{labels} has {len(self.labels)} labels for the {len(self.pixels)} images of {images}")

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        return Image.fromarray(self.pixels[index]), int(self.labels[index])


def read_idx(path: Path, dimensions: int) -> np.ndarray:
    """Read an IDX file of unsigned bytes: 0, 0, 8, the rank, a big-endian 32-bit length per axis, then the data."""
    with path.open("rb") as raw:
        stream = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        try:
            header = stream.read(4 + 4 * dimensions)
            if len(header) < 4 + 4 * dimensions or header[:4] != bytes([0, 0, 8, dimensions]):
                raise InputError(f"{path} is not an IDX file of bytes with {dimensions} dimension(s)")
            shape = struct.unpack(f">{dimensions}I", header[4:])
            size = math.prod(shape)
            if not 0 < size <= MAX_IDX_BYTES:
                raise InputError(f"{path} declares {size:,} bytes; an IDX file must hold 1 to {MAX_IDX_BYTES:,}")
            data = bytearray()  # it grows with what the file holds, not with what it declares
            while len(data) <= size and (piece := stream.read(1 << 20)):
                data += piece
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{path} is a damaged or cut-off gzip file: {error}") from error
    if len(data) != size:
        raise InputError(f"{path} declares {size:,} bytes and holds {'more' if len(data) > size else len(data)}")
    return np.frombuffer(data, np.uint8).reshape(shape)


def open_dataset(path: str | Path) -> ImageTree | IdxImages:
    """Open a tree of images, an IDX file of images, or a folder that holds MNIST's training files."""
    path = Path(path)
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if path.is_file():
        return IdxImages(path)
    training_files = sorted(path.glob("train-images*idx3-ubyte*"))
    return IdxImages(training_files[0]) if training_files else ImageTree(path)
