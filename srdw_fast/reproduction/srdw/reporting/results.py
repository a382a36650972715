"""A run's stored measurements, with the paper's metrics worked out."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from srdw_fast.reproduction.srdw import metrics
from srdw_fast.reproduction.srdw.cases import CASES
from srdw_fast.reproduction.store import Row

USEFUL = 0.95
"""The least functionality retention at which a pruned model still counts."""
SOURCE_ATTACKS = ("source model", "thief's DANN", "thief's MDDA", "thief's RFA")


class Results:
    def __init__(self, rows: Iterable[Row]) -> None:
        order = list(CASES)
        rows = sorted(rows, key=lambda row: (order.index(row["case"]), row["setting"], row["seed"]))
        self.rows, self.failures = [row for row in rows if "failed" not in row], [r for r in rows if "failed" in r]
        for row in self.rows:
            if "before" in row:
                row["embedding_rate"] = metrics.embedding_rate(row["matches"], row["keys"])
                row["accuracy_loss"] = metrics.accuracy_loss(row["before"], row["after"])
                row["functionality"] = metrics.functionality_retention(row["after"], row["before"])
        for row in self.where("attack"):
            start = "source model" if row["variant"] in SOURCE_ATTACKS else "none"
            for unattacked in self.where("attack", case=row["case"], seed=row["seed"], variant=start):
                row["pattern"] = metrics.pattern_retention(row["matches"], unattacked["matches"])
                row["functionality"] = metrics.functionality_retention(row["accuracy"], unattacked["accuracy"])

    def where(self, *experiments: str, **fields: Any) -> list[Row]:
        chosen = (row for row in self.rows if row["experiment"] in experiments)
        return [row for row in chosen if all(row[name] == value for name, value in fields.items())]

    def fidelity(self, case: str) -> list[Row]:
        """Of the target model, with every number of key samples."""
        return sorted(self.where("capacity", "transfer", case=case), key=lambda row: row["keys"])

    @property
    def main_cases(self) -> list[str]:
        return [name for name, case in CASES.items() if case.main and any(row["case"] == name for row in self.rows)]


def grouped(rows: Iterable[Row], by: Callable[[Row], Any]) -> dict[Any, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[by(row)].append(row)
    return groups
