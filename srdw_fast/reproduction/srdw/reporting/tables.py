"""The paper's Tables 3-5 and our own, as Markdown."""

from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from statistics import fmean

from srdw_fast.protection.report import convinces, printed_bound
from srdw_fast.reproduction import markdown
from srdw_fast.reproduction.srdw import metrics
from srdw_fast.reproduction.srdw.cases import CASES
from srdw_fast.reproduction.srdw.hostile import ATTACKS, LATER_CHANGES
from srdw_fast.reproduction.srdw.reporting import paper
from srdw_fast.reproduction.srdw.reporting.results import USEFUL, Results, grouped
from srdw_fast.reproduction.store import Row


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    rows = list(rows)
    return markdown.table(headings, rows).rstrip() if rows else "Not measured yet."


def _each(rows: Sequence[Row], field: str) -> str:
    return ", ".join(str(row[field]) for row in rows)


def _count(rows: Sequence[Row], field: str) -> str:
    return f"{sum(row[field] for row in rows)} of {len(rows)}"


def _p(log10_p: float) -> str:
    return f"{10 ** printed_bound(log10_p):.0e}"


def _yes(value: bool) -> str:
    return "yes" if value else "no"


def _by_case(results: Results, experiment: str) -> Iterator[tuple[tuple[str, str], list[Row]]]:
    for name, rows in grouped(results.where(experiment), itemgetter("case")).items():
        yield (CASES[name].method.upper(), CASES[name].domains), rows


def transfer(results: Results) -> str:
    def cells(rows: list[Row]) -> list[str]:
        gains = (f"{100 * (row['before'] - row['source_only']):+.1f}" for row in rows)
        return [*(f"{fmean(row[name] for row in rows):.1%}" for name in ("source_only", "before")), ", ".join(gains)]

    headings = ["Method", "Domains", "Source only", "Transferred", "Gain in points, by seed"]
    return _table(headings, ([*case, *cells(rows)] for case, rows in _by_case(results, "transfer")))


def table_3(results: Results) -> str:
    def lines() -> Iterator[list[object]]:
        for case in results.main_cases:
            for count, rows in grouped(results.fidelity(case), itemgetter("keys")).items():
                worst, theirs = max(rows, key=itemgetter("accuracy_loss")), paper.FIDELITY[case].get(count)
                yield [
                    *(case.upper(), count, len(rows), f"{min(row['embedding_rate'] for row in rows):.1%}"),
                    f"{100 * worst['accuracy_loss']:.2f} ± {100 * worst['noise']:.2f}",
                    f"{theirs[0]:.1%}, {100 * theirs[1]:.2f}" if theirs else "",
                    *(f"{min(row['unchanged'] for row in rows):.1%}", f"{max(row['core'] for row in rows):.2%}"),
                ]

    return _table(
        ["Method", "Samples", "Seeds", "R_e", "R_l in points", "Paper's", "Predictions kept", "Core"], lines()
    )


def table_4(results: Results) -> str:
    def cells(rows: list[Row]) -> list[str]:
        pattern = min(metrics.pattern_retention(row["carried"], row["embedded"]) for row in rows)
        functionality = min(metrics.functionality_retention(row["after"], row["marked_source"]) for row in rows)
        restored = _count(rows, "core_restored"), _count(rows, "restored")
        return [f"{pattern:.0%}", f"{functionality:.0%}", *restored, _each(rows, "control")]

    headings = ["Method", "Domains", "R_p", "R_f", "Core restored", "Model restored", "Samples in the unmarked target"]
    return _table(headings, ([*case, *cells(rows)] for case, rows in _by_case(results, "transfer")))


def table_5(results: Results) -> str:
    def line(row: Row, state: str) -> list[object]:
        found, loss = row[state], f"{100 * row['accuracy_loss']:.2f} ± {100 * row['noise']:.2f}"
        return [
            *(row["case"].upper(), row["seed"], f"{row['bits']:,}", _yes(state == "attacked")),
            *(_yes(found["core_restored"]), _yes(found["payload"]), f"{found['bit_errors']:.2%}"),
            loss if state == "intact" else "",
        ]

    headings = [
        "Method",
        "Seed",
        "Bits",
        "Attacked",
        "Core restored",
        "Payload read",
        "Raw bit errors",
        "R_l in points",
    ]
    return _table(
        headings, (line(row, state) for row in results.where("integrity") for state in ("intact", "attacked"))
    )


def _hardest(results: Results, case: str, attack: str) -> list[Row]:
    """For each seed, the setting that left the fewest samples, and of those the last. Ruinous pruning is left out."""
    rows = [row for row in results.where("attack", case=case, variant=attack) if "pattern" in row]
    useful = [row for row in rows if attack != "pruning" or row["functionality"] >= USEFUL]
    ruined = {row["seed"] for row in rows} - {row["seed"] for row in useful}  # shown at their lightest rate
    useful += [next(row for row in rows if row["seed"] == seed) for seed in ruined]
    by_seed = sorted(grouped(useful, itemgetter("seed")).items())
    return [
        min(own, key=lambda row: (row["matches"], -row["setting"]))
        | {"log10_p": max(row["log10_p"] for row in own)}
        | {name: all(row[name] for row in own) for name in ("message", "message_aided")}
        for _, own in by_seed
    ]


def attacks(results: Results, case: str) -> str:
    def lines() -> Iterator[list[object]]:
        for attack in ATTACKS:
            if rows := _hardest(results, case, attack):
                places = {(row["seed"], row["setting"]) for row in rows}
                controls = results.where("control", case=case, variant=attack)
                controls = [row for row in controls if (row["seed"], row["setting"]) in places] or controls[-1:]
                shown = [f"{row['setting']:g}" for row in rows if row["setting"]]
                yield [
                    attack + (f" ({', '.join(shown)})" if shown else ""),
                    ", ".join(f"{100 * row['accuracy']:.1f}" for row in rows),
                    *(_each(rows, "matches"), _p(max(row["log10_p"] for row in rows))),
                    *(_count(rows, "message"), _count(rows, "message_aided")),
                    "; ".join(_control(row) for row in controls),
                ]

    headings = ["Attack", "Accuracy, %", "Samples of 40", "Worst p", "Message", "With the original", "Unmarked control"]
    return _table(headings, lines())


def _control(row: Row) -> str:
    setting, weights = f"({row['setting']:g}) " * bool(row["setting"]), "OWNED" if row["weights_owned"] else "no mark"
    return f"{setting}{row['accuracy']:.1%}, {row['matches']} of 40, {weights}"


def summary(results: Results) -> str:
    def cell(rows: list[Row]) -> str:
        if not rows:
            return ""
        fewest, kept = min(row["matches"] for row in rows), min(row["functionality"] for row in rows)
        note = "" if all(row["message"] for row in rows) else " †" if all(r["message_aided"] for r in rows) else " ‡"
        worst = max(row["log10_p"] for row in rows)
        return f"{fewest}, {'**' * convinces(worst)}{_p(worst)}{'**' * convinces(worst)} at {kept:.0%}{note}"

    cases = results.main_cases
    lines = ([attack, *(cell(_hardest(results, case, attack)) for case in cases)] for attack in ATTACKS)
    return _table(["Attack", *map(str.upper, cases)], (line for line in lines if any(line[1:])))


def failures(results: Results) -> str:
    fields = ["case", "seed", "experiment", "variant", "setting", "failed"]
    return _table([name.title() for name in fields], map(itemgetter(*fields), results.failures))


def later(results: Results) -> str:
    def cell(case: str, change: str) -> str:
        marked, controls = (
            {(row["seed"], row["setting"]): row["accuracy"] for row in results.where(kind, case=case, variant=change)}
            for kind in ("attack", "control")
        )
        gaps = [marked[place] - controls[place] for place in marked.keys() & controls.keys()]
        return f"{100 * min(gaps):+.1f}" if gaps else ""

    cases = results.main_cases
    lines = ([change, *(cell(case, change) for case in cases)] for change in LATER_CHANGES)
    return _table(["Change", *map(str.upper, cases)], (line for line in lines if any(line[1:])))
