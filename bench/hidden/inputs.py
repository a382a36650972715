"""What the HiDDeN benchmarks share: their photos and their way of printing a table."""

from collections.abc import Iterable
from pathlib import Path

import click
from PIL import Image

from bench.protection.subjects import table
from srdw_fast.hidden.images import find_images, load_square

photos_argument = click.argument("photos", type=click.Path(exists=True, file_okay=False, path_type=Path))
figures_option = click.option("--figures", type=click.Path(path_type=Path), default="docs/figures", show_default=True)


def load_photos(folder: Path, side: int = 128) -> list[Image.Image]:
    return [load_square(path, side) for path in find_images(folder)]


def print_table(title: str, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    print(f"\n### {title}")
    cells = ([f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row] for row in rows)
    table(header, cells)
