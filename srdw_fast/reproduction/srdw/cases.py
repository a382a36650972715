"""The paper's Table 2: a transfer method, its networks and its domains."""

from dataclasses import dataclass
from typing import Literal

Method = Literal["skd", "dann", "mdda", "rfa"]


@dataclass(frozen=True)
class Case:
    """The source model learns `sources`. The owner's transfer adds the `expanded` domain, as in Table 4."""

    method: Method
    sources: tuple[str, ...]
    expanded: tuple[str, ...]
    targets: tuple[str, ...]
    main: bool = False
    """Whether it is attacked and swept. The others are only transferred."""

    @property
    def name(self) -> str:
        return self.method if self.main else "-".join([self.method, *self.sources, "to", *self.targets]).lower()

    @property
    def domains(self) -> str:
        added = "".join(f" + {name}" for name in self.expanded)
        return f"{'-'.join(self.sources)}{added} → {'-'.join(self.targets)}"


CASES = {
    case.name: case
    for case in (
        Case("skd", ("15", "30", "45"), ("60",), ("0", "90"), main=True),
        Case("dann", ("30", "45", "60"), ("75",), ("0", "90"), main=True),
        Case("mdda", ("CIFAR",), (), ("STL",), main=True),
        Case("rfa", ("A", "P"), ("S",), ("C",), main=True),
        Case("dann", ("15", "45", "60"), ("75",), ("0", "90")),
        Case("mdda", ("STL",), (), ("CIFAR",)),
        Case("rfa", ("C", "P"), ("A",), ("S",)),
        Case("rfa", ("A", "C"), ("S",), ("P",)),
        Case("rfa", ("C", "P"), ("S",), ("A",)),
    )
}
