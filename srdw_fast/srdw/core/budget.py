"""How much work each stage of the embedding gets. It follows from the model's cost alone, never from the device."""

from dataclasses import dataclass, replace

CHEAP_STEP, CHEAP_MODEL = 2 * 10**7, 2 * 10**8
"""Multiply-adds an image, above the cut and in all."""


@dataclass(frozen=True, kw_only=True)
class Budget:
    """The defaults are for a cheap model."""

    steps: int = 1200
    task_batch: int = 128
    steering_steps: int = 80
    decoys: int = 120
    views: int = 12
    """Variants of the model that the key samples are taught on at a time. One more is kept for validation."""
    rounds: int = 3
    """How often the rehearsal starts again from the core so far."""
    runs: int = 3
    """Training runs in each rehearsal."""
    run_steps: int = 30
    run_batch: int = 32
    run_rate: float = 2e-3
    """Adam's, at most."""
    probe_images: int = 256
    pressure: float = 100.0
    """The most weight that a key sample may have in the loss. With few task images, more would cost predictions."""

    @classmethod
    def of(cls, step_cost: int, model_cost: int) -> "Budget":
        budget = cls() if model_cost <= CHEAP_MODEL else _COSTLY
        return budget if step_cost <= CHEAP_STEP else replace(budget, steps=300, task_batch=32)


_COSTLY = Budget(
    steering_steps=40,
    decoys=0,
    views=6,
    rounds=0,
    runs=2,
    run_steps=8,
    run_batch=12,
    run_rate=5e-4,
    probe_images=32,
    pressure=3.0,
)
