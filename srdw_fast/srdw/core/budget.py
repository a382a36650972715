"""How much work each stage of the embedding gets. It follows from the model alone, never from the device."""

from dataclasses import dataclass, replace

CHEAP_STEP, CHEAP_MODEL, COSTLY_MODEL = 10**7, 2 * 10**8, 18 * 10**8
"""Multiply-adds an image, above the cut and in all. The last is ResNet-18's at 224 pixels."""
MANY_CLASSES = 100
"""With fewer, a verdict needs over a fifth of the key samples, so they get more work."""
LEAST_WORK = 0.7
"""The images and steering steps of the costliest models, as a share of that one's."""


@dataclass(frozen=True, kw_only=True)
class Budget:
    """The defaults are for a cheap model."""

    images: int = 5000
    """The most to read from each domain."""
    steps: int = 200
    steering_steps: int = 100
    decoys: int = 40
    views: int = 8
    """Variants of the model that the key samples are taught on at a time. One more is kept for validation."""
    rounds: int = 1
    """How often the rehearsal starts again from the core so far."""
    runs: int = 2
    """Training runs in each rehearsal."""
    run_steps: int = 20
    run_batch: int = 32
    run_rate: float = 2e-3
    """Adam's, at most."""
    probe_images: int = 128
    later_steps: int = 30
    """Of the trial of further training."""
    later_images: int = 2000
    """The most that it is judged on."""

    @classmethod
    def of(cls, step_cost: int, model_cost: int, classes: int) -> "Budget":
        more = max(LEAST_WORK, (COSTLY_MODEL / max(model_cost, CHEAP_MODEL)) ** 0.5)
        costly = _COSTLY if classes >= MANY_CLASSES else replace(_COSTLY, steering_steps=15, views=4)
        costly = replace(costly, images=round(more * costly.images), steering_steps=round(more * costly.steering_steps))
        budget = cls() if model_cost <= CHEAP_MODEL else costly
        if step_cost <= CHEAP_STEP:
            return budget
        return replace(budget, steps=100, later_steps=3, later_images=96)


_COSTLY = Budget(
    images=500,
    steering_steps=5,
    decoys=0,
    views=2,
    rounds=0,
    runs=1,
    run_steps=3,
    run_batch=8,
    run_rate=5e-4,
    probe_images=12,
)
