"""Bit accuracy through real 8-bit files. Blur, resize and JPEG are Pillow's here, not the training's stand-ins."""

import io
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image, ImageFilter, ImageOps

from srdw_fast.errors import InputError
from srdw_fast.hidden.codec.colour import from_bytes, luma, psnr
from srdw_fast.hidden.codec.model import Codec
from srdw_fast.hidden.images import to_pixels
from srdw_fast.keys import Key

Distortion = Callable[[Image.Image, Image.Image, np.random.Generator], Image.Image]
"""From the marked image and its cover, to what the decoder is given."""


def through_file(image: Image.Image, file_format: str = "PNG", **options: int) -> Image.Image:
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return Image.open(file).convert(image.mode)


def _box(image: Image.Image, area: float, rng: np.random.Generator) -> tuple[int, int, int, int]:
    width, height = (round(side * math.sqrt(area)) for side in image.size)
    left, top = int(rng.integers(image.width - width + 1)), int(rng.integers(image.height - height + 1))
    return left, top, left + width, top + height


def _dropout(marked: Image.Image, cover: Image.Image, rng: np.random.Generator) -> Image.Image:
    return Image.composite(marked, cover, Image.fromarray(rng.random(marked.size[::-1]) < 0.3))


def _cropout(marked: Image.Image, cover: Image.Image, rng: np.random.Generator) -> Image.Image:
    box, mixed = _box(marked, 0.3, rng), cover.copy()
    mixed.paste(marked.crop(box), box)
    return mixed


def _noise(marked: Image.Image, cover: Image.Image, rng: np.random.Generator) -> Image.Image:
    return Image.fromarray(rng.normal(np.asarray(marked), 10).round().clip(0, 255).astype(np.uint8))


def _halve_and_restore(marked: Image.Image, cover: Image.Image, rng: np.random.Generator) -> Image.Image:
    return marked.resize((marked.width // 2, marked.height // 2)).resize(marked.size)


def jpeg(quality: int) -> Distortion:
    return lambda marked, cover, rng: through_file(marked, "JPEG", quality=quality)


def resize(scale: float) -> Distortion:
    return lambda marked, cover, rng: marked.resize((round(marked.width * scale), round(marked.height * scale)))


DISTORTIONS: dict[str, Distortion] = {
    "clean": lambda marked, cover, rng: marked,
    "dropout": _dropout,
    "cropout": _cropout,
    "crop": lambda marked, cover, rng: marked.crop(_box(marked, 0.035, rng)),
    "blur": lambda marked, cover, rng: marked.filter(ImageFilter.GaussianBlur(2)),
    "jpeg": jpeg(50),
}
"""HiDDeN's six: 30% of pixels kept, 30% of the area kept, a crop to 3.5%, sigma 2, and quality 50 with 4:2:0."""

MORE_DISTORTIONS: dict[str, Distortion] = {
    "noise": _noise,
    "half and back": _halve_and_restore,
    "resize 0.7": resize(0.7),
    "resize 1.5": resize(1.5),
    "made grey": lambda marked, cover, rng: marked.convert("L"),
}


def _turn(marked: Image.Image, cover: Image.Image, rng: np.random.Generator) -> Image.Image:
    return marked.rotate(rng.uniform(0, 360), Image.Resampling.BICUBIC, expand=True)


def _then_jpeg(distort: Distortion) -> Distortion:
    return lambda marked, cover, rng: through_file(distort(marked, cover, rng), "JPEG", quality=70)


KEYED_DISTORTIONS: dict[str, Distortion] = {
    "clean": DISTORTIONS["clean"],
    "jpeg": jpeg(50),
    "turned": _then_jpeg(_turn),
    "mirrored": _then_jpeg(lambda marked, cover, rng: ImageOps.mirror(marked)),
    "resize 0.4": _then_jpeg(resize(0.4)),
    "crop": _then_jpeg(lambda marked, cover, rng: marked.crop(_box(marked, 0.25, rng))),
}
"""For a keyed model, on pictures of 512 x 512 or more. The last four end in JPEG at quality 70."""


@dataclass(frozen=True)
class Evaluation:
    """How well a model's marks are read after each distortion, and how faint they are."""

    accuracy: Mapping[str, float]
    """The percentage of bits read right after each distortion."""
    whole: Mapping[str, float]
    """The percentage of messages without one wrong bit."""
    psnr: float  # the mean over the images, in dB over RGB
    luma_psnr: float  # the same for brightness alone

    def __str__(self) -> str:
        scores = "  ".join(f"{name} {value:.2f}" for name, value in self.accuracy.items())
        return f"{scores}  PSNR {self.psnr:.1f} dB (luma {self.luma_psnr:.1f})"


@dataclass(frozen=True)
class Trial:
    """Images that were marked and distorted once, to score any number of decoders on."""

    messages: list[str]
    distorted: dict[str, list[Image.Image]]
    psnr: float
    luma_psnr: float

    def score(self, extract: Callable[[list[Image.Image]], Sequence[str]]) -> Evaluation:
        sent = np.array([list(bits) for bits in self.messages])
        right = {
            name: np.array([list(bits) for bits in extract(images)]) == sent for name, images in self.distorted.items()
        }
        accuracy = {name: 100 * float(bits.mean()) for name, bits in right.items()}
        whole = {name: 100 * float(bits.all(1).mean()) for name, bits in right.items()}
        return Evaluation(accuracy, whole, self.psnr, self.luma_psnr)


def prepare_trial(
    embed: Callable[[Sequence[Image.Image], list[str]], Sequence[Image.Image]],
    bits: int,
    covers: Sequence[Image.Image],
    distortions: Mapping[str, Distortion] = DISTORTIONS,
    seed: int = 0,
) -> Trial:
    """Give each cover a random message. Every image passes through a PNG file before and after its distortion."""
    if not covers:
        raise InputError("an evaluation needs at least one image")
    rng = np.random.default_rng(seed)
    messages = ["".join(map(str, rng.integers(2, size=bits))) for _ in covers]
    marked = [through_file(image, compress_level=0) for image in embed(covers, messages)]
    pairs = list(zip(marked, covers, strict=True))
    distorted = {
        name: [through_file(distort(image, cover, rng), compress_level=0) for image, cover in pairs]
        for name, distort in distortions.items()
    }
    changes = (from_bytes(to_pixels([image])) - from_bytes(to_pixels([cover])) for image, cover in pairs)
    means = np.mean([(float(psnr(change)), float(psnr(luma(change)))) for change in changes], 0)
    return Trial(messages, distorted, *map(float, means))


def _trial_key(codec: Codec) -> Key | None:
    """One key serves as well as another."""
    return Key(bytes(32)) if codec.architecture.keyed else None


def extractor(codec: Codec, find_scale: bool = True) -> Callable[[list[Image.Image]], list[str]]:
    read = partial(codec.read_all, key=_trial_key(codec), find_scale=find_scale)
    return lambda images: [reading.bits for reading in read(images)]


def _trial(codec: Codec, covers: Sequence[Image.Image], distortions: Mapping[str, Distortion], seed: int) -> Trial:
    embed = partial(codec.embed_all, key=_trial_key(codec), check=False)
    return prepare_trial(embed, codec.bits, covers, distortions, seed)


def decoder_accuracy(codec: Codec, covers: Sequence[Image.Image]) -> float:
    """On unharmed images, and without the reader's search, which can fit a message that the decoder cannot read."""
    trial = _trial(codec, covers, {"clean": DISTORTIONS["clean"]}, 0)
    return trial.score(extractor(codec, find_scale=False)).accuracy["clean"]


def evaluate(
    codec: Codec, covers: Sequence[Image.Image], distortions: Mapping[str, Distortion] | None = None, seed: int = 0
) -> Evaluation:
    """Score the networks on upright RGB or L images, with no second try for a mark that reads back poorly.

    The distortions are by default HiDDeN's six, or for a keyed model six of everyday handling.
    """
    if distortions is None:
        distortions = KEYED_DISTORTIONS if codec.architecture.keyed else DISTORTIONS
    return _trial(codec, covers, distortions, seed).score(extractor(codec))
