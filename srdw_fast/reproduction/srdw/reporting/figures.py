"""The paper's Figures 5-12, on one sheet. A line is the mean over seeds, and its band their range."""

import io
from collections.abc import Callable, Sequence
from operator import itemgetter
from statistics import fmean
from typing import Any

from srdw_fast.extras import require
from srdw_fast.reproduction.srdw import metrics
from srdw_fast.reproduction.srdw.experiments import BATCH_NORM_PRUNING
from srdw_fast.reproduction.srdw.reporting.results import Results, grouped
from srdw_fast.reproduction.store import Row

COLOURS = {"skd": "#0072b2", "dann": "#e69f00", "mdda": "#009e73", "rfa": "#cc79a7"}
Value = Callable[[Row], Any]


def _curve(axes: Any, rows: Sequence[Row], x: Value, y: Value, colour: str, dashed: bool = False, **style: Any) -> None:
    points = {place: [100 * y(row) for row in own] for place, own in grouped(rows, x).items()}
    if points:
        line = {"linestyle": "--", "marker": "x"} if dashed else {"marker": "o"}
        axes.plot(list(points), [fmean(v) for v in points.values()], color=colour, markersize=4, **line | style)
        spans = ([extreme(values) for values in points.values()] for extreme in (min, max))
        axes.fill_between(list(points), *spans, color=colour, alpha=0.12, linewidth=0)


def _pair(axes: Any, rows: Sequence[Row], x: Value, first: str, colour: str) -> None:
    """A rate of the key samples, and dashed, the functionality retention."""
    _curve(axes, rows, x, itemgetter(first), colour)
    _curve(axes, rows, x, itemgetter("functionality"), colour, dashed=True)


def sheet(results: Results) -> bytes:
    """A PNG file."""
    figure = require("matplotlib.figure", "plotting the results").Figure((11, 13), dpi=90, layout="constrained")
    panels = dict(zip(range(5, 13), figure.subplots(4, 2).flat, strict=True))
    count, setting = itemgetter("keys"), itemgetter("setting")
    for case in results.main_cases:
        colour, fidelity = COLOURS[case], results.fidelity(case)
        _curve(panels[5], fidelity, count, itemgetter("core"), colour, label=case.upper())
        for number, attack in ((6, "fine-tuning"), (7, "pruning"), (8, "overwriting")):
            rows = [row for name in ("none", attack) for row in results.where("attack", case=case, variant=name)]
            _pair(panels[number], [row for row in rows if "pattern" in row], setting, "pattern", colour)
        _pair(panels[9], fidelity, count, "embedding_rate", colour)
        _compensation(panels[10], results, case)
        _pair(panels[11], results.where("thresholds", case=case), itemgetter("variant"), "embedding_rate", colour)
    _batch_norm(panels[12], results.where("batch norm"))

    retention, embedding = "R_p, and dashed R_f (%)", "R_e, and dashed R_f (%)"
    for number, (title, across, up) in {
        5: ("Weights in the core", "key samples", "share of the model (%)"),
        6: ("Fine-tuning", "rounds", retention),
        7: ("Pruning", "share pruned", retention),
        8: ("Overwriting", "thieves' marks added", retention),
        9: ("Capacity", "key samples", embedding),
        10: ("Compensation (hollow: only in the receipt)", "bits added to the record", "R_f (%)"),
        11: ("Thresholds", "lower and upper threshold", embedding),
        12: ("Batch norm in the core, then pruning", "share of its scales and shifts", retention),
    }.items():
        panels[number].set(title=f"Fig. {number}: {title}", xlabel=across, ylabel=up)
        panels[number].grid(alpha=0.25)
        panels[number].ticklabel_format(axis="y", useOffset=False)
    for number in (6, 8):
        panels[number].locator_params("x", integer=True)
    if panels[5].lines:
        panels[5].set_yscale("log")
        figure.legend(*panels[5].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    file = io.BytesIO()
    figure.savefig(file, format="png")
    return file.getvalue()


def _compensation(axes: Any, results: Results, case: str) -> None:
    unmarked = {row["seed"]: row["before"] for row in results.where("transfer", case=case)}
    rows = [row for row in results.where("compensation", case=case) if row["seed"] in unmarked]

    def bits(row: Row) -> float:
        return 8 * row["setting"]

    def kept(row: Row) -> float:
        return metrics.functionality_retention(row["after"], unmarked[row["seed"]])

    _curve(axes, rows, bits, kept, COLOURS[case], markerfacecolor="white")
    _curve(axes, [row for row in rows if row["hidden"]], bits, kept, COLOURS[case], linestyle="")
    if rows:
        axes.set_xscale("log")


def _batch_norm(axes: Any, rows: Sequence[Row]) -> None:
    for rate, colour in zip(BATCH_NORM_PRUNING, ("#999999", "#000000"), strict=True):
        pruned = [
            {
                "setting": row["setting"],
                "pattern": metrics.pattern_retention(row["pruned"][str(rate)]["matches"], row["matches"]),
                "functionality": metrics.functionality_retention(row["pruned"][str(rate)]["accuracy"], row["after"]),
            }
            for row in rows
        ]
        _curve(axes, pruned, itemgetter("setting"), itemgetter("pattern"), colour, label=f"DANN, {rate:.0%} pruned")
        _curve(axes, pruned, itemgetter("setting"), itemgetter("functionality"), colour, dashed=True)
    if rows:
        axes.legend(frameon=False)
