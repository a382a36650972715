"""The timings as Markdown: every path on every subject, and the widest gaps."""

from collections.abc import Sequence
from dataclasses import dataclass

from srdw_fast.reproduction.markdown import table

_RANKED = 12


@dataclass(frozen=True)
class Row:
    path: str
    subject: str
    milliseconds: float
    limit: str
    limit_milliseconds: float

    @property
    def gap(self) -> float:
        return self.milliseconds / self.limit_milliseconds


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 1 else f"{value:.2g}"


def grid(rows: Sequence[Row]) -> str:
    """Milliseconds, and in brackets how many times the limit that is. Gaps above 2 are bold."""
    subjects, cells = list(dict.fromkeys(row.subject for row in rows)), {}
    for row in rows:
        gap = f"**{row.gap:.1f}**" if round(row.gap, 1) > 2 else f"{row.gap:.1f}"
        cells[row.path, row.subject] = f"{number(row.milliseconds)} ({gap})"
    limits = {row.path: row.limit for row in rows}
    lines = ([f"`{path}`", limit, *(cells.get((path, s), "") for s in subjects)] for path, limit in limits.items())
    return table(["Path", "Limit", *subjects], lines, left=2)


def steps(times: dict[str, dict[str, float]]) -> str:
    names = list(dict.fromkeys(name for own in times.values() for name in own))
    return table(["Step", *times], ([name, *(number(own[name]) for own in times.values())] for name in names), left=1)


def ranking(rows: Sequence[Row]) -> str:
    """Each path's widest gap, among those that cost 10 ms or more."""
    costly = sorted((row for row in rows if row.milliseconds - row.limit_milliseconds >= 10), key=lambda row: row.gap)
    widest = sorted({row.path: row for row in costly}.values(), key=lambda row: -row.gap)[:_RANKED]
    lines = ([f"`{r.path}`", r.subject, *map(number, (r.milliseconds, r.limit_milliseconds, r.gap))] for r in widest)
    return table(["Widest gaps", "On", "ms", "Limit, ms", "Gap"], lines, left=2)
