"""The multipurpose paper's Tables 1-3 and Figures 4-7, and a count of missed and wrongly blamed blocks.

    python -m bench.hidden.paper PHOTOS

"Accuracy" is the percentage of bits read right, averaged over HiDDeN's six distortions.
"""

import copy
import dataclasses
import warnings
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from statistics import fmean

import click
import matplotlib.pyplot as plt
import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

import srdw_fast as sf
from bench.hidden.inputs import KEY, figures_option, load_photos, photos_argument, print_table
from srdw_fast.files import new_file
from srdw_fast.hidden import Block, Codec, MarkSettings
from srdw_fast.hidden.evaluation import extractor, prepare_trial
from srdw_fast.hidden.protection import read_digits

DECODER_WEIGHTS = 223_812
FIFTEEN_PERCENT = 33_571

# From Gu et al. (2021). Table 1: chunks a layer -> share of blocks modified -> accuracy.
PAPER_TABLE_1 = {
    2: {4: 92.47, 8: 91.14, 12: 90.20, 16: 88.45},
    4: {10: 92.22, 20: 90.89, 30: 89.12, 40: 87.55},
    5: {10: 92.46, 20: 91.16, 30: 90.29, 40: 88.47},
    8: {10: 93.77, 20: 92.01, 30: 91.35, 40: 90.84},
}
PAPER_TABLE_2 = {"COCO 2014": (96.02, 95.51), "COCO 2017": (96.10, 95.58), "BOSS": (96.05, 95.52)}
PAPER_TABLE_3 = {256: (95.56, 95.45), 512: (95.56, 95.46), 1024: (95.55, 95.46), 2048: (95.55, 95.46)}


def protected(codec: Codec, marks: MarkSettings) -> Codec:
    codec = copy.deepcopy(codec)
    with warnings.catch_warnings(action="ignore", category=sf.ReceiptRequiredWarning):
        sf.hidden.protect(codec, KEY, "Acme", marks)
    return codec


def accuracy(codec: Codec, covers: Sequence[Image.Image]) -> float:
    """With images that this very model marked."""
    return fmean(sf.hidden.evaluate(codec, covers).accuracy.values())


def tamper(codec: Codec, blocks: Sequence[Block], kind: str, rng: np.random.Generator) -> Codec:
    codec = copy.deepcopy(codec)
    for block in blocks:
        weight = codec.get_parameter(block.tensor).detach()
        flat = weight.flatten().clone()
        span = flat[block.start : block.stop]
        if kind == "lowest bit of one weight":
            span.view(torch.int32)[rng.integers(len(span))] ^= 1
        elif kind == "0.01 on one weight":
            span[rng.integers(len(span))] += 0.01
        elif kind == "0.01 on every weight":
            span += torch.from_numpy(rng.choice([-0.01, 0.01], len(span))).float()
        else:
            span.zero_()
        weight.copy_(flat.view(weight.shape))
    return codec


def some(blocks: Sequence[Block], count: int, rng: np.random.Generator) -> list[Block]:
    return [blocks[index] for index in sorted(rng.choice(len(blocks), count, replace=False))]


class Experiments:
    def __init__(self, codec: Codec, photos: Path) -> None:
        self.codec, self.photos, self.covers = codec, photos, load_photos(photos)
        self.trial = prepare_trial(partial(codec.embed_all, check=False), codec.bits, self.covers)
        self.baseline = self.decoder_accuracy(codec)
        self.with_marks = cache(lambda marks: self.decoder_accuracy(protected(codec, marks)))
        self.rng = np.random.default_rng(0)

    def decoder_accuracy(self, codec: Codec) -> float:
        """With the images that the unprotected model marked."""
        return fmean(self.trial.score(extractor(codec, find_scale=False)).accuracy.values())

    def table_1(self) -> None:
        rows = []
        for chunks, shares in tqdm(PAPER_TABLE_1.items(), "table 1", leave=False, disable=None):
            marks = MarkSettings(chunks=chunks)
            sealed, blocks = protected(self.codec, marks), sf.hidden.blocks(self.codec, marks)
            for share, theirs in shares.items():
                chosen = some(blocks, max(1, round(len(blocks) * share / 100)), self.rng)
                changed = tamper(sealed, chosen, "0.01 on every weight", self.rng)
                named = sf.hidden.verify(changed, KEY, marks=marks).tampered
                exact = "yes" if list(named) == chosen else "NO"
                rows.append(
                    [chunks, share, f"{len(chosen)} of {len(blocks)}", exact, self.decoder_accuracy(changed), theirs]
                )
        header = ["Chunks a layer", "% modified", "Blocks", "Named exactly", "Accuracy", "Paper"]
        print_table(f"Table 1: blocks moved by 0.01 (untouched: {self.baseline:.2f})", header, rows)

    def table_2(self) -> None:
        marked = protected(self.codec, MarkSettings(FIFTEEN_PERCENT))
        sets = {folder.name: load_photos(folder) for folder in sorted(self.photos.iterdir()) if folder.is_dir()}
        scores = {
            name: (accuracy(self.codec, c), accuracy(marked, c)) for name, c in {**sets, "all": self.covers}.items()
        }
        scores |= {f"paper, {name}": pair for name, pair in PAPER_TABLE_2.items()}
        rows = [[name, before, after, f"{before - after:.3f}"] for name, (before, after) in scores.items()]
        print_table("Table 2: W2 in 15% of the weights", ["Photos", "Before", "After", "Cost"], rows)

    def table_3(self, steps: int) -> None:
        images = sf.hidden.TrainingImages.generated(500)
        images = dataclasses.replace(images, validation=images.validation[:4])
        recipe = dataclasses.replace(
            sf.hidden.FAST, architecture=self.codec.architecture, steps=steps, learning_rate=1e-3, kernel_rate=None
        )
        fine_tune = partial(sf.hidden.train, images, recipe, start=self.codec, device=self.codec.device)
        before = accuracy(self.codec, self.covers)
        rows: list[list[object]] = [[0, f"{before:.3f}", "", "", accuracy(fine_tune(), self.covers), "", "", ""]]
        for count, theirs in PAPER_TABLE_3.items():
            marks = MarkSettings(count)
            ours = protected(self.codec, marks)
            after, read = accuracy(ours, self.covers), 100 * read_digits(ours, KEY, marks).agreement
            bits = "".join(map(str, self.rng.integers(2, size=count)))
            mark = sf.hidden.UchidaMark(KEY, bits)
            tuned = fine_tune(regulariser=mark)
            right = 100 * fmean(map(str.__eq__, mark.extract(tuned), bits))
            rows.append(
                [count, f"{after:.3f}", f"{before - after:.3f}", read, accuracy(tuned, self.covers), right, *theirs]
            )
        header = ["Bits", "W2 and W3", "Cost", "% of W2 read", "Uchida", "% of its mark read", "Paper", "Paper, Uchida"]
        print_table(f"Table 3: capacity (Uchida after {steps} steps of fine-tuning)", header, rows)

    def tampering(self, trials: int) -> None:
        rows = []
        sealed = {marks: protected(self.codec, marks) for marks in (MarkSettings(chunks=n) for n in (None, 2, 4, 5, 8))}
        for kind in ("lowest bit of one weight", "0.01 on one weight", "0.01 on every weight", "zeroed"):
            counts = np.zeros(4, int)
            for marks, codec in tqdm(list(sealed.items()) * trials, kind, leave=False, disable=None):
                blocks = sf.hidden.blocks(codec, marks)
                chosen = some(blocks, int(self.rng.integers(len(blocks) + 1)), self.rng)
                result = sf.hidden.verify(tamper(codec, chosen, kind, self.rng), KEY, marks=marks)
                blamed = len(result.model.changes) - len(set(result.tampered) & set(chosen))
                counts += len(chosen), len(set(chosen) - set(result.tampered)), len(blocks) - len(chosen), blamed
            rows.append([kind, *(f"{count:,}" for count in counts)])
        header = ["Change to a block", "Tampered", "Missed", "Clean", "Blamed"]
        print_table(f"Locating tampering with the key alone ({4 * trials * len(sealed):,} models)", header, rows)

    def figures(self, path: Path) -> None:
        figure, axes = plt.subplots(2, 2, figsize=(10, 7), layout="constrained")
        capacity, decimal, pairs, share = axes.flat

        counts = [256, 512, 1024, 2048, 8192, FIFTEEN_PERCENT]
        capacity.semilogx(
            counts, [self.with_marks(MarkSettings(n)) - self.baseline for n in counts], "o-", label="ours"
        )
        unmarked, marked = PAPER_TABLE_2["COCO 2014"]
        theirs = [scores[0] - unmarked for scores in PAPER_TABLE_3.values()]
        capacity.plot(list(PAPER_TABLE_3), theirs, "s--", color="grey", label="paper (Table 3 less Table 2's baseline)")
        capacity.set(title="Figure 4: the length of W2", xlabel="bits")

        for count in (2048, FIFTEEN_PERCENT):
            scores = [self.with_marks(MarkSettings(count, place)) - self.baseline for place in range(1, 6)]
            decimal.plot(range(1, 6), scores, "o-", label=f"{count:,} bits")
        decimal.set(title="Figure 5: the decimal place", xlabel="decimal place", xticks=range(1, 6))

        for pair in ((2, 7), (0, 9), (3, 9), (7, 8)):
            scores = [self.with_marks(MarkSettings(FIFTEEN_PERCENT, k, pair)) - self.baseline for k in range(1, 5)]
            pairs.plot(range(1, 5), scores, "o-", label=str(pair))
        pairs.set(title="Figure 6: the digit pair, in 15% of the weights", xlabel="decimal place", xticks=range(1, 5))
        for axis in (decimal, pairs):
            axis.set_yscale("symlog", linthresh=0.1)

        shares = [1, 5, 15, 30, 60, 100]
        scores = [self.with_marks(MarkSettings(DECODER_WEIGHTS * each // 100)) - self.baseline for each in shares]
        share.plot(shares, scores, "o-", label="ours")
        share.plot([15], [marked - unmarked], "s", color="grey", label="paper (Table 2)")
        share.set(title="Figure 7: the share of weights marked", xlabel="% of the decoder's weights")

        for axis in axes.flat:
            axis.axhline(0, color="black", linewidth=0.6)
            axis.set_ylabel("change in accuracy, points")
            axis.legend()
        path.parent.mkdir(parents=True, exist_ok=True)
        with new_file(path, overwrite=True) as draft:
            figure.savefig(draft, dpi=90)
        print(f"\nFigures 4-7: {path}")


@click.command(help=__doc__)
@photos_argument
@figures_option
@click.option("--uchida-steps", default=500, show_default=True)
@click.option("--trials", default=25, show_default=True, help="Tampered models for each kind of change and chunking.")
def main(photos: Path, figures: Path, uchida_steps: int, trials: int) -> None:
    experiments = Experiments(sf.hidden.load(), photos)
    experiments.table_1()
    experiments.table_2()
    experiments.table_3(uchida_steps)
    experiments.tampering(trials)
    experiments.figures(figures / "hidden-paper.png")


if __name__ == "__main__":
    main()
