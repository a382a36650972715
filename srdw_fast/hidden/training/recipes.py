"""Training settings. Start from a preset: `dataclasses.replace(FAST, steps=20_000)`."""

from dataclasses import dataclass
from typing import Literal

from srdw_fast.errors import InputError
from srdw_fast.hidden.codec.architecture import Architecture
from srdw_fast.hidden.codec.tiles import TILE
from srdw_fast.hidden.noise import (
    Blur,
    Crop,
    Cropout,
    Dropout,
    GaussianNoise,
    Identity,
    Jpeg,
    JpegDrop,
    JpegMask,
    Noise,
    Resize,
)

IMAGE_SIDE = 128
"""Training and validation images are scaled to this square."""


@dataclass(frozen=True)
class Recipe:
    """The defaults are the paper's: 400 epochs of 10,000 images, with one noise layer drawn for each batch."""

    architecture: Architecture = Architecture(tiled=False)  # noqa: RUF009 (it is frozen)
    steps: int = 333_334
    batch: int = 12
    """Images a step on each device."""
    patch: int = IMAGE_SIDE
    """The side of the random crops that are trained on."""
    noise: tuple[tuple[Noise, ...], ...] = (
        (Identity(), Dropout(), Cropout(), Crop(), Blur(), GaussianNoise(), JpegMask(), JpegDrop()),
    )
    """Each batch is split evenly among these groups, and each piece passes one layer drawn from its group."""
    eight_bit: bool = False
    """Round to 8 bits before and after the noise, as files do."""
    message_loss: Literal["squared", "cross-entropy"] = "squared"
    image_weight: float = 0.7
    adversary_weight: float = 0.001
    """At 0 there is no adversary."""
    learning_rate: float = 1e-3
    """Adam's."""
    kernel_rate: float | None = None
    """If set, the decoder's kernels learn with Muon at this rate."""
    decay_share: float = 0.0
    """The rates fall to zero over this last share of the steps."""
    grey_share: float = 0.0
    """The share of images that are made grey, and must stay so."""
    lopsided_share: float = 0.0
    """The share of messages with any number of ones. Fair coins never give 000...0, but people do."""
    seed: int = 0

    def __post_init__(self) -> None:
        if not 1 <= self.steps < 2**31:
            raise InputError(f"training needs from 1 to {2**31 - 1:,} steps, not {self.steps}")
        if not self.noise or not all(self.noise):
            raise InputError("training needs a noise layer in every group; use Identity() for none")
        if not len(self.noise) <= self.batch <= 4096:
            raise InputError(f"the batch must hold {len(self.noise)} to 4096 images, not {self.batch}")
        if not TILE <= self.patch <= IMAGE_SIDE:
            raise InputError(f"the patch must be {TILE} to {IMAGE_SIDE} pixels a side, not {self.patch}")
        if self.message_loss not in ("squared", "cross-entropy"):
            raise InputError(f"the message loss must be 'squared' or 'cross-entropy', not {self.message_loss!r}")
        if self.seed < 0:
            raise InputError(f"the seed must not be negative, but is {self.seed}")


PAPER = Recipe()

_CROP = Crop((0.04, 0.1))
_BLUR = Blur((1.6, 2.4), reach=(1.8, 3.5))

FAST = Recipe(
    Architecture(),
    steps=2500,
    batch=24,
    patch=96,
    noise=(
        (_CROP,),
        (_CROP,),
        (Cropout((0.2, 0.5)), Dropout((0.2, 0.5))),
        (Identity(), GaussianNoise((2, 20)), Resize((0.35, 0.9), restore=True), Blur((0.5, 1.6))),
        (_BLUR,),
        (_BLUR,),
        (Jpeg((30, 70)),),
        (Jpeg((40, 90)), Jpeg((40, 90), shift=True)),
    ),
    eight_bit=True,
    message_loss="cross-entropy",
    image_weight=0,
    adversary_weight=0,
    learning_rate=1e-2,
    kernel_rate=0.02,
    decay_share=0.6,
    grey_share=0.15,
    lopsided_share=0.15,
)

PRESETS = {"fast": FAST, "paper": PAPER}
