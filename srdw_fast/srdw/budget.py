"""How much work each stage of the embedding gets. It follows from the model's cost alone, never from the device."""

from dataclasses import dataclass

CHEAP_STEP, CHEAP_MODEL = 2 * 10**7, 2 * 10**8
"""Multiply-adds an image, above the cut and in all."""


@dataclass(frozen=True, kw_only=True)
class Budget:
    steps: int
    task_batch: int
    steering_steps: int
    decoys: int
    views: int
    """Variants of the model that the keys are taught on at a time. One more is kept for validation."""
    rounds: int
    """How often the rehearsal starts again from the core so far."""
    runs: int
    """Training runs in each rehearsal."""
    run_steps: int
    run_batch: int
    probe_images: int

    @classmethod
    def of(cls, step_cost: int, model_cost: int) -> "Budget":
        steps, task_batch = (1200, 128) if step_cost <= CHEAP_STEP else (300, 32)
        if model_cost <= CHEAP_MODEL:
            rest = {
                "steering_steps": 80,
                "decoys": 120,
                "views": 12,
                "rounds": 3,
                "runs": 3,
                "run_steps": 30,
                "run_batch": 32,
            }
            return cls(steps=steps, task_batch=task_batch, probe_images=256, **rest)
        rest = {"steering_steps": 24, "decoys": 0, "views": 6, "rounds": 0, "runs": 2, "run_steps": 8, "run_batch": 12}
        return cls(steps=steps, task_batch=task_batch, probe_images=32, **rest)
