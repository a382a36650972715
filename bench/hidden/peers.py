"""Speed and accuracy beside PyPI's invisible-watermark, which refuses images under 256 x 256.

    pip install invisible-watermark onnxruntime
    taskset -c 0 python -m bench.hidden.peers PHOTOS

It takes every third photo. Speeds are from PIL image to PIL image or bits,
in images per second of processor time, which other load hardly affects.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path

import click
import numpy as np
import torch
from PIL import Image

import srdw_fast as sf
from bench.clock import Call, fastest
from bench.hidden.inputs import load_photos, photos_argument, print_table
from srdw_fast.hidden.evaluation import DISTORTIONS, extractor, prepare_trial

PEER_SIDE = 256
SIZES = [(128, 128), (256, 256), (1024, 1024), (4000, 3000)]


@dataclass(frozen=True)
class Method:
    bits: int
    embed: Callable[[Sequence[Image.Image], list[str]], Sequence[Image.Image]]
    extract: Callable[[list[Image.Image]], Sequence[str]]
    areas: range = range(2**31)


def peer(name: str, largest: int) -> Method:
    library = import_module("imwatermark")
    if name == "rivaGan":
        library.WatermarkEncoder.loadModel()
    encoder, decoder = library.WatermarkEncoder(), library.WatermarkDecoder("bits", 32)
    swap = partial(import_module("cv2").cvtColor, code=import_module("cv2").COLOR_RGB2BGR)

    def embed(image: Image.Image, bits: str) -> Image.Image:
        encoder.set_watermark("bits", bits)
        return Image.fromarray(swap(encoder.encode(swap(np.asarray(image)), name)))

    def extract(image: Image.Image) -> str:
        return "".join(str(int(bit)) for bit in decoder.decode(swap(np.asarray(image)), name))

    return Method(
        32,
        lambda images, messages: list(map(embed, images, messages)),
        lambda images: list(map(extract, images)),
        range(PEER_SIDE**2, largest + 1),
    )


def rate(work: Call, images: int) -> str:
    best, _ = fastest(work, seconds=2)
    cpu, wall = best.cpu, best.wall
    return f"{float(f'{images / cpu:.3g}'):g}" + (
        f" ({images / wall:,.1f} by the clock)" if abs(wall / cpu - 1) > 0.2 else ""
    )


@click.command(help=__doc__)
@photos_argument
def main(photos: Path) -> None:
    codec, covers = sf.hidden.load(), load_photos(photos, PEER_SIDE)[::3]
    methods = {
        "srdw-fast": Method(codec.bits, codec.embed_all, extractor(codec)),
        "srdw-fast, no read-back": Method(codec.bits, partial(codec.embed_all, check=False), extractor(codec)),
        "dwtDct": peer("dwtDct", 2**31),
        "dwtDctSvd": peer("dwtDctSvd", 1024**2),
        "rivaGan": peer("rivaGan", 1024**2),
    }
    faint = Method(codec.bits, partial(codec.embed_all, psnr=40), extractor(codec))

    rows: list[list[object]] = []
    for name, method in {"srdw-fast, --psnr 40": faint, **methods}.items():
        readable = {label: each for label, each in DISTORTIONS.items() if label != "crop" or not method.areas.start}
        result = prepare_trial(method.embed, method.bits, covers, readable).score(method.extract)
        rows.append(
            [name, result.psnr, result.luma_psnr, *(result.accuracy.get(label, "refused") for label in DISTORTIONS)]
        )
    print_table(f"% of bits, {len(covers)} photos scaled to 256 x 256", ["", "PSNR", "Luma PSNR", *DISTORTIONS], rows)

    rows = []
    for name, method in methods.items():
        embeds, extracts = [], []
        for width, height in SIZES:
            if width * height not in method.areas:
                embeds.append("-")
                extracts.append("-")
                continue
            images = [cover.resize((width, height)) for cover in covers[: max(1, 2**20 // (width * height))]]
            embed = partial(method.embed, images, [("0110" * 8)[: method.bits]] * len(images))
            extract = partial(method.extract, list(embed()))
            embeds.append(rate(embed, len(images)))
            extracts.append(rate(extract, len(images)))
        rows += [[name, "embed", *embeds], [name, "extract", *extracts]]
    header = ["", "", *(f"{width} x {height}" for width, height in SIZES)]
    print_table(f"Images a second, {torch.get_num_threads()} thread(s)", header, rows)


if __name__ == "__main__":
    main()
