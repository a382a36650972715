"""Results as Markdown tables and as a plot."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from bench.kernels.jobs import COPY, LIMITS, READ
from bench.kernels.results import Results, Row
from bench.kernels.targets import CASES, TARGETS
from bench.kernels.timing import OURS
from srdw_fast.files import new_file
from srdw_fast.reproduction.markdown import table


def markdown(results: Results) -> str:
    return f"{verdicts(results)}\n{times(results)}"


def verdicts(results: Results) -> str:
    """What was run, and which goals it met."""
    sections = [f"{results.hardware}; {results.software}; commit {results.commit}; `{results.command}`."]
    if targets := _targets(results):
        sections += ["### Targets", targets]
    return "\n\n".join(sections) + "\n"


def times(results: Results) -> str:
    sections = []
    for dtype in results.distinct("dtype"):
        sections += [f"### {dtype}: milliseconds (peak extra memory in MB)", _times(results, dtype)]
    return "\n\n".join(sections) + "\n"


def plot(results: Results, path: Path) -> None:
    """Each job that has peers, on ResNet-50 if it was run, with the device's limits."""
    from matplotlib.figure import Figure

    case = "resnet50" if "resnet50" in results.distinct("case") else results.rows[0].case
    rows = [row for row in results.rows if row.case == case]
    contested = {row.job for row in rows if row.contender != OURS} - {LIMITS} or {row.job for row in rows}
    lines = list(dict.fromkeys((row.job, row.contender) for row in rows if row.job in contested))
    jobs, dtypes = list(dict.fromkeys(job for job, _ in lines)), results.distinct("dtype")
    heights = [-at - 0.7 * jobs.index(job) for at, (job, _) in enumerate(lines)]
    figure = Figure(figsize=(3.5 + 4 * len(dtypes), 1.6 + 0.22 * (1 - heights[-1])), layout="constrained")
    panels = figure.subplots(1, len(dtypes), sharex=True, sharey=True, squeeze=False)[0]
    for axes, dtype in zip(panels, dtypes, strict=True):
        for height, (job, contender) in zip(heights, lines, strict=True):
            if row := results.find(case, dtype, job, contender):
                time, colour = row.timing.milliseconds, "#c2410c" if contender == OURS else "#64748b"
                axes.plot(time, height, "o", color=colour)
                axes.annotate(_number(time), (time, height), (6, 0), textcoords="offset points", va="center", size=8)
        for limit, style in ((READ, ":"), (COPY, "--")):
            if row := results.find(case, dtype, LIMITS, limit):
                axes.axvline(row.timing.milliseconds, color="#94a3b8", linestyle=style, linewidth=1, label=limit)
                axes.legend(loc="lower left", frameon=False, fontsize=8)
        axes.set(xscale="log", xlabel="milliseconds", title=dtype, xmargin=0.12, ymargin=0.02)
        axes.grid(axis="y", color="#e2e8f0", linewidth=0.6)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(heights, [f"{job}: {name}" if name == OURS else name for job, name in lines], size=9)
    for label, (_, name) in zip(panels[0].get_yticklabels(), lines, strict=True):
        label.set_fontweight("bold" if name == OURS else "normal")
    figure.suptitle(f"{case} on {results.hardware}")
    with new_file(path, overwrite=True) as draft:
        figure.savefig(draft, dpi=110)


def _targets(results: Results) -> str | None:
    cases = [case for case in CASES[results.device] if case in results.distinct("case")]
    columns = [(case, dtype) for case in cases for dtype in results.distinct("dtype")]
    lines = []
    for target in TARGETS[results.device]:
        values = [target.value(results, *column) for column in columns]
        if any(values):
            cells = ["" if not v else _number(v) if target.is_met(v) else f"**{_number(v)} missed**" for v in values]
            lines.append([f"`{target.job}`", str(target), *cells])
    return _table(["Job", "Target", *(" ".join(column) for column in columns)], lines) if lines else None


def _times(results: Results, dtype: str) -> str:
    sizes = {row.case: row.weight_bytes for row in results.rows if row.dtype == dtype}
    cases, jobs = list(sizes), results.distinct("job")
    pairs = dict.fromkeys((row.job, row.contender) for row in results.rows)
    lines = [
        [f"`{job}`" if name in (OURS, COPY) else "", name, *(_cell(results.find(c, dtype, job, name)) for c in cases)]
        for job, name in sorted(pairs, key=lambda pair: jobs.index(pair[0]))
    ]
    return _table(["Job", "By", *(f"{case}, {_number(sizes[case] / 1e6)} MB" for case in cases)], lines)


def _cell(row: Row | None) -> str:
    return f"{_number(row.timing.milliseconds)} ({row.timing.peak_bytes / 1e6:,.0f})" if row else ""


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def _table(head: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return table(head, lines, left=2).removesuffix("\n")
