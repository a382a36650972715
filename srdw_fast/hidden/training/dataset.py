"""The images that training sees, decoded once and kept as bytes."""

import hashlib
import random
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import torch
from PIL import Image
from torch import Tensor

from srdw_fast import progress
from srdw_fast.errors import InputError
from srdw_fast.files import PathLike
from srdw_fast.hidden.images import Picture, find_images, load_square, to_image
from srdw_fast.hidden.training.recipes import IMAGE_SIDE
from srdw_fast.hidden.training.synthetic import generate_image

MAX_IMAGES = 20_000
"""About 1 GB. A larger folder is sampled."""
_VALIDATION_IMAGES = 96

Source = TypeVar("Source")


def _load(sources: Sequence[Source], load: Callable[[Source], Image.Image], side: int = IMAGE_SIDE) -> Tensor:
    pixels = torch.empty(len(sources), 3, side, side, dtype=torch.uint8)
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        indices = progress.each(range(len(sources)), "loading", "image")
        for index, image in zip(indices, pool.map(load, sources), strict=True):
            pixels[index] = Picture.of(image).pixels
    return pixels


def load_folder(folder: PathLike, limit: int = MAX_IMAGES, side: int = IMAGE_SIDE) -> Tensor:
    """uint8 [N, 3, side, side]: the central squares of the folder's images, in a fixed shuffled order."""
    paths = find_images(folder)
    random.Random(0).shuffle(paths)
    return _load(paths[:limit], lambda path: load_square(path, side), side)


@dataclass(frozen=True)
class TrainingImages:
    """The images to train on, and those to validate on."""

    training: Tensor
    """uint8 [N, 3, 128, 128]."""
    validation: list[Image.Image]  # those that are held out, to score the model on

    @classmethod
    def from_folder(cls, folder: PathLike, validation: PathLike | None = None) -> "TrainingImages":
        """Without a `validation` folder, a tenth of the images, up to 96, are held out."""
        return cls._split(load_folder(folder), validation)

    @classmethod
    def generated(cls, count: int = 3000, validation: PathLike | None = None) -> "TrainingImages":
        """Pictures of random shapes and textures, the same in every run."""
        if not 1 <= count <= MAX_IMAGES:
            raise InputError(f"generate from 1 to {MAX_IMAGES:,} images, not {count}")
        return cls._split(_load(range(count), lambda seed: generate_image(seed, IMAGE_SIDE)), validation)

    @classmethod
    def _split(cls, pixels: Tensor, validation: PathLike | None) -> "TrainingImages":
        if validation is not None:
            return cls(pixels, [to_image(image) for image in load_folder(validation, _VALIDATION_IMAGES)])
        if len(pixels) < 2:
            raise InputError("training needs at least two images, since one is held out for validation")
        held = min(_VALIDATION_IMAGES, max(1, len(pixels) // 10))
        return cls(pixels[held:], [to_image(image) for image in pixels[:held]])

    def mosaics(self) -> list[Image.Image]:
        """The validation images, 16 to a picture, since a keyed mark needs more room than one has."""
        pictures = []
        for first in range(0, len(self.validation), 16):
            pictures.append(Image.new("RGB", (4 * IMAGE_SIDE, 4 * IMAGE_SIDE)))
            for place in range(16):
                image = self.validation[(first + place) % len(self.validation)]
                pictures[-1].paste(image, (place % 4 * IMAGE_SIDE, place // 4 * IMAGE_SIDE))
        return pictures

    def digest(self) -> str:
        """A hash of the training images, by which a checkpoint knows its run."""
        return hashlib.sha256(self.training.contiguous().numpy().data).hexdigest()
