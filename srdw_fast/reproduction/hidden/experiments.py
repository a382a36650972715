"""The measurements behind each table. Accuracy is the percentage of bits read right, over HiDDeN's six distortions."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from statistics import fmean

import numpy as np
from PIL import Image

from srdw_fast import hidden, progress
from srdw_fast.errors import ReceiptRequiredWarning
from srdw_fast.hidden import Codec, MarkSettings
from srdw_fast.hidden.evaluation import extractor, prepare_trial
from srdw_fast.hidden.images import load_square
from srdw_fast.hidden.protection import read_digits
from srdw_fast.hidden.training.recipes import IMAGE_SIDE
from srdw_fast.keys import Key
from srdw_fast.reproduction.hidden import paper
from srdw_fast.reproduction.hidden.tampering import CHANGES, move_every_weight, some, tampered
from srdw_fast.vision.datasets import ImageTree

Row = list[object]

DECODER_WEIGHTS = 223_812
FIFTEEN_PERCENT = DECODER_WEIGHTS * 15 // 100
_KEY = Key(bytes(range(32)))


@dataclass(frozen=True)
class Scale:
    """How much is measured. The defaults cover the paper's tables and figures."""

    chunks: tuple[int, ...] = tuple(paper.TABLE_1)  # blocks in each layer, in Table 1
    capacities: tuple[int, ...] = tuple(paper.TABLE_3)  # lengths of W2, in Table 3
    decimals: tuple[int, ...] = (1, 2, 3, 4, 5)  # places of W2, in Figure 5
    pairs: tuple[tuple[int, int], ...] = ((2, 7), (0, 9), (3, 9), (7, 8))  # digits of W2, in Figure 6
    percentages: tuple[int, ...] = (1, 5, 15, 30, 60, 100)  # of the decoder's weights, in Figure 7
    trials: int = 25  # tampered models for each kind of change and chunking
    uchida_steps: int = 500  # of fine-tuning with Uchida's mark
    uchida_images: int = 500  # generated for that fine-tuning
    uchida_batch: int = hidden.FAST.batch  # images in each of its steps


def _protected(codec: Codec, marks: MarkSettings) -> Codec:
    codec = copy.deepcopy(codec)
    with warnings.catch_warnings(action="ignore", category=ReceiptRequiredWarning):
        hidden.protect(codec, _KEY, "Acme", marks)
    return codec


def _accuracy(codec: Codec, covers: Sequence[Image.Image]) -> float:
    """With images that this very model marked."""
    return fmean(hidden.evaluate(codec, covers).accuracy.values())


class Experiments:
    def __init__(self, codec: Codec, photos: Path, scale: Scale) -> None:
        self.codec, self.scale, tree = codec, scale, ImageTree(photos)
        self.covers = [load_square(path, IMAGE_SIDE) for path in progress.each(tree.paths, "reading", "photo")]
        self._folders = {
            name: [cover for cover, label in zip(self.covers, tree.labels, strict=True) if label == number]
            for number, name in enumerate(tree.classes)
        }
        self._trial = prepare_trial(partial(codec.embed_all, check=False), codec.bits, self.covers)
        self._rng = np.random.default_rng(0)
        self.baseline = self._decoder_accuracy(codec)
        self.change = cache(lambda marks: self._decoder_accuracy(_protected(codec, marks)) - self.baseline)

    def _decoder_accuracy(self, codec: Codec) -> float:
        """With the images that the unprotected model marked."""
        return fmean(self._trial.score(extractor(codec, find_scale=False)).accuracy.values())

    def table_1(self) -> Iterator[Row]:
        yield ["Chunks a layer", "% modified", "Blocks", "Named exactly", "Accuracy", "Paper"]
        for chunks in progress.each(self.scale.chunks, "Table 1"):
            marks = MarkSettings(chunks=chunks)
            sealed, blocks = _protected(self.codec, marks), hidden.blocks(self.codec, marks)
            for share, theirs in paper.TABLE_1[chunks].items():
                chosen = some(blocks, max(1, round(len(blocks) * share / 100)), self._rng)
                changed = tampered(sealed, chosen, move_every_weight, self._rng)
                exact = "yes" if list(hidden.verify(changed, _KEY, marks=marks).tampered) == chosen else "NO"
                yield [chunks, share, f"{len(chosen)} of {len(blocks)}", exact, self._decoder_accuracy(changed), theirs]

    def table_2(self) -> Iterator[Row]:
        yield ["Photos", "Before", "After", "Cost"]
        marked = _protected(self.codec, MarkSettings(FIFTEEN_PERCENT))
        sets = [*((f"{name}/", covers) for name, covers in self._folders.items()), ("all", self.covers)]
        for name, covers in progress.each(sets, "Table 2"):
            before, after = _accuracy(self.codec, covers), _accuracy(marked, covers)
            yield [name, before, after, f"{before - after:.3f}"]
        for name, (before, after) in paper.TABLE_2.items():
            yield [f"paper, {name}", before, after, f"{before - after:.3f}"]

    def table_3(self) -> Iterator[Row]:
        yield ["Bits", "W2 and W3", "Cost", "% of W2 read", "Uchida", "% of its mark read", "Paper", "Paper, Uchida"]
        codec, scale = self.codec, self.scale
        images = hidden.TrainingImages.generated(scale.uchida_images)
        images = replace(images, validation=images.validation[:4])
        recipe = replace(hidden.FAST, architecture=codec.architecture, learning_rate=1e-3, kernel_rate=None)
        recipe = replace(recipe, steps=scale.uchida_steps, batch=scale.uchida_batch)
        fine_tune = partial(hidden.train, images, recipe, start=codec, device=codec.device)
        before = _accuracy(codec, self.covers)
        yield [0, f"{before:.3f}", "", "", _accuracy(fine_tune(), self.covers), "", "", ""]
        for count in progress.each(scale.capacities, "Table 3"):
            ours = _protected(codec, marks := MarkSettings(count))
            after, read = _accuracy(ours, self.covers), 100 * read_digits(ours, _KEY, marks).agreement
            bits = "".join(map(str, self._rng.integers(2, size=count)))
            tuned = fine_tune(regulariser=(mark := hidden.UchidaMark(_KEY, bits)))
            uchida = _accuracy(tuned, self.covers), 100 * fmean(map(str.__eq__, mark.extract(tuned), bits))
            yield [count, f"{after:.3f}", f"{before - after:.3f}", read, *uchida, *paper.TABLE_3[count]]

    def tampering(self) -> Iterator[Row]:
        yield ["Change to a block", "Models", "Tampered", "Missed", "Clean", "Blamed"]
        settings = [MarkSettings(chunks=chunks) for chunks in (None, *self.scale.chunks)]
        sealed = {marks: _protected(self.codec, marks) for marks in settings}
        for name, change in CHANGES.items():
            counts = np.zeros(5, int)
            for _, marks in progress.each(list(product(range(self.scale.trials), settings)), name, "model"):
                blocks = hidden.blocks(sealed[marks], marks)
                chosen = some(blocks, int(self._rng.integers(len(blocks) + 1)), self._rng)
                result = hidden.verify(tampered(sealed[marks], chosen, change, self._rng), _KEY, marks=marks)
                found = len(set(result.tampered) & set(chosen))
                blamed = len(result.changes) - found
                counts += 1, len(chosen), len(chosen) - found, len(blocks) - len(chosen), blamed
            yield [name, *(f"{count:,}" for count in counts)]
