"""Marking and reading many image files, a batch at a time. A file that cannot be used does not stop the others."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from srdw_fast import progress
from srdw_fast.errors import InputError
from srdw_fast.files import PathLike, check_new
from srdw_fast.hidden.codec.model import Codec, Reading
from srdw_fast.hidden.images import open_image, output_format, require_markable, save_image

_BATCH_FILES = 64
_BATCH_PIXELS = 2**23


@dataclass(frozen=True)
class Outcome:
    """What was read from a file (after marking, from the file that was written), or why nothing was."""

    path: Path
    reading: Reading | None = None
    error: str | None = None


def _open(path: Path) -> Image.Image | Outcome:
    try:
        image = open_image(path)
    except InputError as error:
        return Outcome(path, error=str(error))
    except OSError as error:
        return Outcome(path, error=f"{path}: {error.strerror}")
    try:
        require_markable(image)
    except InputError as error:
        return Outcome(path, error=f"{path}: {error}")
    return image


def _batches(paths: Sequence[Path], title: str) -> Iterator[tuple[dict[Path, Image.Image], list[Outcome]]]:
    """The images that opened and the files that did not, within a bound on memory."""
    images, failures, pixels = {}, [], 0
    for count, path in enumerate(progress.each(paths, title, "image"), 1):
        if isinstance(opened := _open(path), Outcome):
            failures.append(opened)
        else:
            images[path] = opened
            pixels += opened.width * opened.height
        if pixels >= _BATCH_PIXELS or len(images) == _BATCH_FILES or count == len(paths):
            yield images, failures
            images, failures, pixels = {}, [], 0


def read_files(codec: Codec, paths: Sequence[PathLike]) -> list[Outcome]:
    outcomes = []
    for images, failures in _batches([Path(path) for path in paths], "reading"):
        outcomes += [*failures, *map(Outcome, images, codec.read_all(list(images.values())))]
    return outcomes


def embed_files(
    codec: Codec, files: Mapping[Any, PathLike], bits: str, *, psnr: float | None = None, overwrite: bool = False
) -> list[Outcome]:
    """Mark each source file into its target, making folders as needed, and read the written file back.

    A target that is in the way, or that is one of the sources, is refused before anything is written.
    """
    targets, outcomes = {Path(source): Path(target) for source, target in files.items()}, []
    sources = {(status.st_dev, status.st_ino) for status in map(Path.stat, targets)}
    for target in targets.values():
        output_format(target)
        if target.exists() and ((status := target.stat()).st_dev, status.st_ino) in sources:
            raise InputError(f"{target} is an input, and is never overwritten: choose another output")
        if target.parent.exists():
            check_new(target, overwrite)

    def write(source: Path, image: Image.Image) -> Image.Image | Outcome:
        targets[source].parent.mkdir(parents=True, exist_ok=True)
        try:
            save_image(image, targets[source], overwrite=overwrite)
        except InputError as error:
            return Outcome(source, error=str(error))
        return _open(targets[source])

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for images, failures in _batches(list(targets), "marking"):
            outcomes += failures
            marked = codec.embed_all(list(images.values()), [bits] * len(images), psnr=psnr)
            results = dict(zip(images, pool.map(write, images, marked), strict=True))
            outcomes += [result for result in results.values() if isinstance(result, Outcome)]
            written = {targets[path]: result for path, result in results.items() if not isinstance(result, Outcome)}
            outcomes += map(Outcome, written, codec.read_all(list(written.values()), find_scale=False))
    return outcomes
