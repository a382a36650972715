"""The paper's Figures 4-7, on one sheet."""

import io
from typing import Any

from srdw_fast import progress
from srdw_fast.extras import require
from srdw_fast.hidden import MarkSettings
from srdw_fast.reproduction.hidden import paper
from srdw_fast.reproduction.hidden.experiments import DECODER_WEIGHTS, FIFTEEN_PERCENT, Experiments


def sheet(experiments: Experiments) -> bytes:
    """Measures the curves, and gives a PNG file."""
    figure = require("matplotlib.figure", "plotting the results").Figure((10, 7), dpi=90, layout="constrained")
    capacity, decimal, pairs, share = panels = list(figure.subplots(2, 2).flat)
    scale, (unmarked, marked) = experiments.scale, paper.TABLE_2["COCO 2014"]

    def curve(axes: Any, label: str, points: dict[int, MarkSettings]) -> None:
        changes = map(experiments.change, progress.each(points.values(), "Figures 4-7", "model"))
        axes.plot(list(points), list(changes), "o-", label=label)

    curve(capacity, "ours", {bits: MarkSettings(bits) for bits in (*scale.capacities, 8192, FIFTEEN_PERCENT)})
    theirs = [scores[0] - unmarked for scores in paper.TABLE_3.values()]
    capacity.plot(list(paper.TABLE_3), theirs, "s--", color="grey", label="paper (Table 3 less Table 2's baseline)")
    capacity.set(title="Figure 4: the length of W2", xlabel="bits", xscale="log")

    for bits in (2048, FIFTEEN_PERCENT):
        curve(decimal, f"{bits:,} bits", {place: MarkSettings(bits, place) for place in scale.decimals})
    decimal.set(title="Figure 5: the decimal place", xlabel="decimal place", xticks=scale.decimals)

    places = [place for place in scale.decimals if place <= 4]
    for pair in scale.pairs:
        curve(pairs, str(pair), {place: MarkSettings(FIFTEEN_PERCENT, place, pair) for place in places})
    pairs.set(title="Figure 6: the digit pair, in 15% of the weights", xlabel="decimal place", xticks=places)
    for axes in (decimal, pairs):
        axes.set_yscale("symlog", linthresh=0.1)

    curve(share, "ours", {each: MarkSettings(DECODER_WEIGHTS * each // 100) for each in scale.percentages})
    share.plot([15], [marked - unmarked], "s", color="grey", label="paper (Table 2)")
    share.set(title="Figure 7: the share of weights marked", xlabel="% of the decoder's weights")

    for axes in panels:
        axes.axhline(0, color="black", linewidth=0.6)
        axes.set_ylabel("change in accuracy, points")
        axes.legend()
    file = io.BytesIO()
    figure.savefig(file, format="png")
    return file.getvalue()
