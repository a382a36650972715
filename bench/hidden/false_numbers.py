"""How often the keyed reader gives a number that is not there.

Half of the pictures are unmarked, and half are marked under another key; each has had a random edit and JPEG 70.
The search for a picture's geometry does not depend on the key, so it is done once and read under many keys.
"""

import random
from pathlib import Path

import click
import torch

import srdw_fast as sf
from bench.hidden.edits import EDITS
from bench.hidden.photographs import draw_key, folder_option, photographs, size_option
from bench.protection.subjects import table
from srdw_fast import progress
from srdw_fast.hidden.evaluation import through_file
from srdw_fast.hidden.keyed.networks import KeyedDecoder, KeyedEncoder
from srdw_fast.hidden.keyed.reading import conclude, survey

PARTS = (4, 8, 12, 32)


@click.command(help=__doc__)
@folder_option
@size_option
@click.option("--pictures", default=100, show_default=True, help="Of each kind.")
@click.option("--keys", default=50, show_default=True, help="For each picture.")
@torch.no_grad()
def main(photos: Path | None, size: tuple[int, int], pictures: int, keys: int) -> None:
    codec, covers, chance = sf.hidden.load(keyed=True), list(photographs(photos, size)), random.Random(0)
    encoder, decoder = codec.encoder, codec.decoder
    assert isinstance(encoder, KeyedEncoder) and isinstance(decoder, KeyedDecoder)

    def row(name: str, marked: bool) -> list[object]:
        readings = []
        for index in progress.each(range(pictures), name, "picture"):
            image = covers[index % len(covers)]
            if marked:
                image = codec.embed_number(image, chance.getrandbits(32), key=draw_key(chance))
            image = through_file(chance.choice(list(EDITS.values()))(image, chance), "JPEG", quality=70)
            glanced, views, zoom = survey(encoder, decoder, image)
            searched = list(views)
            readings += [conclude(draw_key(chance), glanced, searched, zoom) for _ in range(keys)]
        partly = [sum("1" not in reading.bits[:length] for reading in readings) for length in PARTS[:-1]]
        return [name, f"{len(readings):,}", *partly, sum(reading.number() is not None for reading in readings)]

    expected = ["Expected in each row", "", *(f"{pictures * keys / 2**length:.3g}" for length in PARTS)]
    headings = [
        "Pictures",
        "Readings",
        *(f"Passed {length} bits of the check" for length in PARTS[:-1]),
        "Gave a number",
    ]
    table(headings, [row("Unmarked", False), row("Under another key", True), expected])


if __name__ == "__main__":
    main()
