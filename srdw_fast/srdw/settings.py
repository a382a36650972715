"""The settings of `sf.srdw.protect` that most users leave alone."""

import math
from dataclasses import dataclass, replace

from srdw_fast.errors import InputError
from srdw_fast.marks.fingerprint.planning import MOST_CHANGE
from srdw_fast.transfer.ranges import check_number


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A field left at None is chosen from the model's size and cost."""

    thresholds: tuple[float, float] = (0.4, 0.8)
    """Eq. 10's thresholds, on the rank of the likelihood gap: available below the first, useless above the second."""
    texture: float = 20.0
    """RMS strength of each key sample's own texture, in levels of 255."""
    steering: float = 128.0
    """How far, in levels RMS, a key sample may be moved to stand out in the model's features. 0 leaves it as drawn."""
    composite: bool = False
    """Whether key samples start as halves of two real images, and not as the VAE's."""
    input_noise: float = 3.0
    """The pixel noise, in levels RMS, under which a key sample must keep its label."""
    vae_steps: int = 120
    """The VAE's training steps. The likelihood gap takes a quarter as many."""
    task_samples: int | None = None
    """The most images to read from each domain."""
    core_layers: int | None = None
    """How many of the last linear and convolution layers the core is drawn from, the head among them."""
    core_weights: int | None = None
    """The most weights to change."""
    head: bool = True
    """Whether the last layer may change. Leaving it alone costs fidelity."""
    batch_norm_share: float = 0.0
    """The share of the batch-norm scales and shifts among the core's layers that join the core."""
    steps: int | None = None
    """The embedding's steps."""
    margin: float = 4.0
    """The lead, in logits, over all other classes together that each label aims for while the model is perturbed."""
    fidelity: float = 600.0
    """The least weight of keeping the original's outputs on the task. `min_agreement` usually asks for more."""
    max_change: float | None = None
    """As for `sf.protect`. The argument of that name wins over it."""
    locality: float = 15.0
    """The weight of keeping them on decoys too: images made like key samples, as a thief's own would be."""
    min_agreement: float = 0.98
    """The share of held-out predictions that all marks together must keep. Less allows hardier key samples."""
    tilt: float = 0.01
    """The share of predictions that the tilt, which students inherit, may change alone. 0 leaves it out."""
    roughness: float = 1.0
    """How rough a key sample may be, as a multiple of what 95% of the source's and target's images stay under."""

    def __post_init__(self) -> None:
        low, high = self.thresholds
        if not 0 <= low <= high - 0.01 or not high <= 1:
            raise InputError(f"thresholds must lie from 0 to 1 and rise by 0.01 or more; found {self.thresholds}")
        for name, least, most in (
            ("texture", 0, 64),
            ("steering", 0, 128),
            ("input_noise", 0, 128),
            ("vae_steps", 10, math.inf),
            ("task_samples", 16, math.inf),
            ("core_layers", 1 if self.head else 2, math.inf),
            ("core_weights", 1, math.inf),
            ("batch_norm_share", 0, 1),
            ("steps", 10, math.inf),
            ("margin", 0, 100),
            ("max_change", 0, MOST_CHANGE),
            ("locality", 0, 10**6),
            ("fidelity", 0, 10**6),
            ("min_agreement", 0, 0.999),
            ("tilt", 0, 0.2),
            ("roughness", 0.1, 1000),
        ):
            if (value := getattr(self, name)) is not None:
                check_number(name, value, least, most)


def with_allowance(settings: Settings | None, max_change: float | None) -> Settings:
    """The settings, or the defaults, with the argument `max_change` in place of theirs if it is given."""
    settings = settings or Settings()
    return settings if max_change is None else replace(settings, max_change=max_change)
