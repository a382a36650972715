"""How large a reproduction is."""

from dataclasses import dataclass, field, replace

from srdw_fast.reproduction.srdw.cases import CASES
from srdw_fast.srdw.settings import Settings
from srdw_fast.transfer.training import Schedule

FINE_TUNING_SHARE, HARD_SHARE = 0.1, 0.5
"""A thief's rates, as shares of the rate at which the source model was trained."""


@dataclass(frozen=True)
class Recipe:
    source: Schedule
    transfer: Schedule
    """The owner's. A thief adapts on the same schedule, with another seed."""
    fine_tuning_steps: int
    """In each round."""
    settings: Settings = field(default_factory=Settings)
    thief: Schedule | None = None
    """In place of `transfer`, where that trains a student from scratch."""

    def fine_tuning(self, share: float, rounds: int, seed: int) -> Schedule:
        batch = min(32, self.transfer.batch)
        return Schedule(steps=rounds * self.fine_tuning_steps, batch=batch, rate=share * self.source.rate, seed=seed)

    def scaled(self, factor: float, settings: Settings) -> "Recipe":
        def scale(schedule: Schedule) -> Schedule:
            return replace(schedule, steps=max(2, round(factor * schedule.steps)))

        steps = max(2, round(factor * self.fine_tuning_steps))
        return Recipe(scale(self.source), scale(self.transfer), steps, settings, self.thief and scale(self.thief))


@dataclass(frozen=True)
class Scale:
    name: str
    recipes: dict[str, Recipe]
    """By method."""
    cases: tuple[str, ...]
    seeds: tuple[int, ...]
    sweep_seeds: tuple[int, ...]
    """The seeds that also get the sweeps, more overwriting, every control, and the cases that are not main."""
    key_counts: tuple[int, ...]
    pacs_side: int
    test_images: int
    """The most to test on."""


_MNIST_TRANSFER = Schedule(steps=300, batch=32, rate=1e-3)
_CPU = {
    "skd": Recipe(Schedule(steps=900, rate=2e-3), Schedule(steps=400, rate=2e-3), 50, thief=_MNIST_TRANSFER),
    "dann": Recipe(Schedule(steps=300, rate=3e-3), _MNIST_TRANSFER, 50),
    "mdda": Recipe(
        Schedule(steps=600, batch=96, rate=2e-3, weight_decay=0.05), Schedule(steps=200, batch=32, rate=2e-4), 50
    ),
    "rfa": Recipe(
        Schedule(steps=120, batch=24, rate=1e-3, head_rate=2e-2),
        Schedule(steps=50, batch=16, rate=5e-4, head_rate=2e-3),
        10,
    ),
}
_PAPER = {
    **{method: _CPU[method].scaled(30, Settings()) for method in ("skd", "dann", "mdda")},
    "rfa": Recipe(
        Schedule(steps=1200, batch=128, rate=1e-3, head_rate=2e-2), Schedule(steps=1200, batch=128, rate=1e-4), 100
    ),
}
SCALES = {
    scale.name: scale
    for scale in (
        Scale(
            "quick",
            {method: recipe.scaled(0.3, Settings(min_agreement=0.8)) for method, recipe in _CPU.items()},
            cases=("skd", "dann"),
            seeds=(0,),
            sweep_seeds=(0,),
            key_counts=(10, 20, 30),
            pacs_side=64,
            test_images=1000,
        ),
        Scale(
            "cpu",
            _CPU,
            ("skd", "dann", "mdda", "rfa", "rfa-c-p-to-s"),
            (0, 1, 2),
            (0,),
            (10, 20, 30, 90),
            pacs_side=96,
            test_images=2700,
        ),
        Scale("paper", _PAPER, tuple(CASES), (0, 1, 2), (0, 1, 2), (10, 20, 30, 50, 60, 70, 80, 90), 224, 10_000),
    )
}
