"""How many keyed numbers are read after everyday edits.

Each trial has a key and a number of its own. The marked photograph is written as `hidden embed` writes a JPEG, opened,
edited, written as a JPEG of the given quality, and read from that file.
"""

import random
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import click
from PIL import Image

import srdw_fast as sf
from bench.hidden.edits import EDITS, EXTREMES, Edit
from bench.hidden.photographs import draw_key, folder_option, photographs, size_option
from bench.protection.subjects import table
from srdw_fast.hidden.images import open_image, save_image


def outcomes(covers: Sequence[Image.Image], edits: Sequence[Edit], quality: int, chance: random.Random) -> Counter[str]:
    codec, counts = sf.hidden.load(), Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "photo.jpg")
        for cover in covers:
            key, number = draw_key(chance), chance.getrandbits(32)
            save_image(codec.embed_number(cover, number, key=key), file, overwrite=True)
            image = open_image(file)
            for edit in edits:
                image = edit(image, chance)
            image.save(file, quality=quality)
            read = codec.read(open_image(file), key=key).number()
            counts["right" if read == number else "missed" if read is None else "wrong"] += 1
    return counts


@click.command(help=__doc__)
@folder_option
@size_option
@click.option("--draws", default=1, show_default=True, help="Trials of each photograph in each row.")
@click.option("--quality", multiple=True, default=[70], show_default=True, help="A column's JPEG quality.")
@click.option("--pairs", is_flag=True, help="Apply each pair of edits, in place of each edit.")
def main(photos: Path | None, size: tuple[int, int], draws: int, quality: tuple[int, ...], pairs: bool) -> None:
    covers, total = list(photographs(photos, size)) * draws, Counter[str]()

    def cell(*names: str, level: int) -> int:
        edits = [(EDITS | EXTREMES)[name] for name in names]
        total.update(counts := outcomes(covers, edits, level, random.Random(f"{names} {level}")))
        return counts["right"]

    def pair_rows(level: int) -> Iterator[list[object]]:
        for index, first in enumerate(names[:-1]):
            later = names[index + 1 :]
            yield [first, *[""] * index, *(cell(first, second, level=level) for second in later)]

    names = list(EDITS)
    print(f"Numbers read, of {len(covers)} in each cell, from photographs of {size[0]} x {size[1]}:")
    if pairs:
        for level in quality:
            table([f"First this, then the column's, then JPEG {level}", *names[1:]], pair_rows(level))
    else:
        rows = ([name, *(cell(name, level=level) for level in quality)] for name in EDITS | EXTREMES)
        table(["Edit", *(f"Then JPEG {level}" for level in quality)], rows)
    share = total["right"] / total.total()
    print(
        f"\nIn all, {total['right']:,} of {total.total():,} were read ({share:.1%}), and {total['wrong']} were wrong."
    )


if __name__ == "__main__":
    main()
