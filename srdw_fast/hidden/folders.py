"""Marking and reading many image files, a batch at a time. A file that cannot be used does not stop the others."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from srdw_fast import progress
from srdw_fast.errors import InputError
from srdw_fast.files import PathLike, check_new
from srdw_fast.hidden.codec.model import Codec, require_original
from srdw_fast.hidden.codec.payload import VALIDATION_BITS, require_bits
from srdw_fast.hidden.codec.readings import Reading
from srdw_fast.hidden.formats import output_format
from srdw_fast.hidden.images import colours_of, open_image, require_markable, save_image
from srdw_fast.hidden.metadata import dropped
from srdw_fast.keys import Key

_BATCH_FILES = 64
_BATCH_PIXELS = 2**23
_SAME_LEVELS = 12

_Requirement = Callable[[Image.Image], None]


@dataclass(frozen=True)
class Outcome:
    """What was read from a file (after marking, from the file that was written), or why nothing was."""

    path: Path  # the file that was read or written, or the source that could not be used
    reading: Reading | None = None  # None if there is an error
    error: str | None = None  # why the file could not be used
    dropped: tuple[str, ...] = ()
    """The source's metadata that the written file lacks."""
    resumed: bool = False
    """An earlier run wrote the file, and it was left as it is."""


def _open(path: Path, require: _Requirement = require_markable) -> Image.Image | Outcome:
    try:
        image = open_image(path)
    except InputError as error:
        return Outcome(path, error=str(error))
    except OSError as error:
        return Outcome(path, error=f"{path}: {error.strerror}")
    try:
        require(image)
    except InputError as error:
        return Outcome(path, error=f"{path}: {error}")
    return image


def _batches(
    paths: Sequence[Path], title: str, require: _Requirement = require_markable
) -> Iterator[tuple[dict[Path, Image.Image], list[Outcome]]]:
    """The images that opened and the files that did not, within a bound on memory."""
    images, failures, pixels = {}, [], 0
    for count, path in enumerate(progress.each(paths, title, "image"), 1):
        if isinstance(opened := _open(path, require), Outcome):
            failures.append(opened)
        else:
            images[path] = opened
            pixels += opened.width * opened.height
        if pixels >= _BATCH_PIXELS or len(images) == _BATCH_FILES or count == len(paths):
            yield images, failures
            images, failures, pixels = {}, [], 0


def read_files(codec: Codec, paths: Sequence[PathLike], *, key: Key | None = None) -> list[Outcome]:
    """Read each file: its keyed mark, if a key is given."""
    codec, outcomes = codec.for_key(key), []
    for images, failures in _batches([Path(path) for path in paths], "reading"):
        outcomes += [*failures, *map(Outcome, images, codec.read_all(list(images.values()), key=key))]
    return outcomes


def _look_alike(first: Image.Image, second: Image.Image) -> bool:
    one, other = colours_of(first), colours_of(second)
    small = [np.asarray(image.resize((8, 8), Image.Resampling.BOX), int) for image in (one, other)]
    return one.size == other.size and np.abs(small[0] - small[1]).max() <= _SAME_LEVELS


def _earlier_work(codec: Codec, source: Path, target: Path, bits: str, key: Key | None) -> Outcome:
    """A target that exists is done if it shows the source, is no older, and holds these bits."""
    advice = "choose another name"
    if target.is_file() and target.stat().st_mtime >= source.stat().st_mtime:
        cover, marked = _open(source), _open(target)
        if isinstance(cover, Image.Image) and isinstance(marked, Image.Image) and _look_alike(cover, marked):
            if (reading := codec.read(marked, key=key)).bits == bits:
                return Outcome(target, reading, dropped=dropped(cover, marked), resumed=True)
            if codec.bits > VALIDATION_BITS and (number := reading.number()) is not None:
                advice = f"it holds the number {number}; give that number to go on, or {advice}"
    return Outcome(source, error=f"{target} already exists: {advice}")


def embed_files(
    codec: Codec,
    files: Mapping[Any, PathLike],
    bits: str,
    *,
    key: Key | None = None,
    psnr: float | None = None,
    overwrite: bool = False,
    resume: bool = False,
) -> list[Outcome]:
    """Mark each source file into its target, making folders as needed, and read the written file back.

    A target that is in the way, or that is one of the sources, is refused before anything is written. With `resume`,
    targets that already are their sources marked with these bits are kept; if there are any, the run goes on past
    the others.
    """
    codec = codec.for_key(key)
    require_bits(bits, codec.bits)
    require = require_markable if key is None else partial(require_original, codec, bits=bits, key=key)
    targets, outcomes = {Path(source): Path(target) for source, target in files.items()}, []
    sources = {(status.st_dev, status.st_ino) for status in map(Path.stat, targets)}
    existing = []
    for source, target in targets.items():
        output_format(target)
        if target.exists() and ((status := target.stat()).st_dev, status.st_ino) in sources:
            raise InputError(f"{target} is an input, and is never overwritten: choose another output")
        if resume and not overwrite and target.exists():
            existing.append(source)
        elif target.parent.exists():
            check_new(target, overwrite)
    if existing:
        checked = progress.each(existing, "checking", "image")
        outcomes += [_earlier_work(codec, source, targets.pop(source), bits, key) for source in checked]
        if not any(outcome.resumed for outcome in outcomes):
            raise InputError(str(outcomes[0].error))

    def write(source: Path, image: Image.Image) -> Image.Image | Outcome:
        targets[source].parent.mkdir(parents=True, exist_ok=True)
        try:
            save_image(image, targets[source], overwrite=overwrite)
        except InputError as error:
            return Outcome(source, error=str(error))
        return _open(targets[source])

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for images, failures in _batches(list(targets), "marking", require):
            outcomes += failures
            marked = codec.embed_all(list(images.values()), [bits] * len(images), key=key, psnr=psnr, check=key is None)
            results = dict(zip(images, pool.map(write, images, marked), strict=True))
            outcomes += [result for result in results.values() if isinstance(result, Outcome)]
            written = {path: result for path, result in results.items() if not isinstance(result, Outcome)}
            readings = codec.read_all(list(written.values()), key=key)
            for (source, image), reading in zip(written.items(), readings, strict=True):
                outcomes.append(Outcome(targets[source], reading, dropped=dropped(images[source], image)))
    return outcomes
