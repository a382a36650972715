"""The shipped model's bit accuracy in colour and in grey, and how it trades against strength.

python -m bench.hidden.robustness PHOTOS
"""

from functools import partial
from pathlib import Path

import click
import matplotlib.pyplot as plt
import numpy as np
from matplotlib import cbook

import srdw_fast as sf
from bench.hidden.inputs import figures_option, load_photos, photos_argument, print_table
from srdw_fast.files import new_file
from srdw_fast.hidden.evaluation import DISTORTIONS, MORE_DISTORTIONS, extractor, jpeg, prepare_trial
from srdw_fast.hidden.images import load_square


@click.command(help=__doc__)
@photos_argument
@figures_option
@click.option("--messages", default=5, show_default=True, help="Random messages for each photo.")
def main(photos: Path, figures: Path, messages: int) -> None:
    codec, covers = sf.hidden.load(), load_photos(photos)
    distortions = DISTORTIONS | {"jpeg 75": jpeg(75), "jpeg 30": jpeg(30)} | MORE_DISTORTIONS
    colour = sf.hidden.evaluate(codec, covers * messages, distortions)
    grey = sf.hidden.evaluate(codec, [cover.convert("L") for cover in covers], distortions)
    print_table(
        f"{len(covers)} photos at {colour.psnr:.2f} dB (luma {colour.luma_psnr:.2f}; grey {grey.psnr:.2f})",
        ["Distortion", "% of bits", "% of whole messages", "Grey photos, % of bits"],
        [[name, colour.accuracy[name], f"{colour.whole[name]:.1f}", grey.accuracy[name]] for name in distortions],
    )
    unmarked = codec.read_all(covers)
    print(f"\nUnmarked photos that pass the check: {sum(r.number() is not None for r in unmarked)} of {len(covers)}")

    figure, axes = plt.subplots(1, 4, figsize=(13, 3.3), layout="constrained", width_ratios=[1, 1, 1, 1.3])
    cover = load_square(str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)), 256)
    marked = codec.embed_number(cover, 17)
    change = (128 + 8 * (np.asarray(marked, int) - np.asarray(cover))).clip(0, 255)
    for axis, title, image in zip(
        axes, ("cover", "marked at 35 dB", "change x 8"), (cover, marked, change), strict=False
    ):
        axis.imshow(image)
        axis.set_title(title)
        axis.set_axis_off()
    strengths = [32, 35, 38, 41, 44]
    trials = (prepare_trial(partial(codec.embed_all, psnr=db, check=False), codec.bits, covers) for db in strengths)
    results = [trial.score(extractor(codec, find_scale=False)) for trial in trials]
    for name in DISTORTIONS:
        axes[-1].plot(strengths, [result.accuracy[name] for result in results], "o-", label=name)
    axes[-1].set(title="128 x 128 photos", xlabel="PSNR, dB", ylabel="% of bits", xticks=strengths)
    axes[-1].legend()
    figures.mkdir(parents=True, exist_ok=True)
    with new_file(figures / "hidden-strength.jpg", overwrite=True) as draft:
        figure.savefig(draft, dpi=100, pil_kwargs={"quality": 92, "subsampling": 0})


if __name__ == "__main__":
    main()
