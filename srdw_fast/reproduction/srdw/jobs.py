"""The unit of a reproduction: one measurement, which is stored as soon as it is made."""

from collections.abc import Callable
from dataclasses import dataclass

from srdw_fast.reproduction.store import Row


@dataclass(frozen=True)
class Job:
    experiment: str
    variant: str
    setting: float
    measure: Callable[[], Row]

    @property
    def name(self) -> str:
        text = f"{self.experiment} {self.variant} {self.setting:g}"
        return "-".join("".join(c if c.isalnum() or c == "." else " " for c in text.lower()).split())
