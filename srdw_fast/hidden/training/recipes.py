"""Training settings. Start from a preset: `dataclasses.replace(FAST, steps=20_000)`."""

from dataclasses import dataclass
from typing import Literal

from srdw_fast.errors import InputError
from srdw_fast.hidden.codec.architecture import KEYED_ARCHITECTURE, Architecture
from srdw_fast.hidden.codec.tiles import TILE
from srdw_fast.hidden.noise import (
    Blur,
    Chain,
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


def _moves(layer: Noise) -> bool:
    if isinstance(layer, Chain):
        return _moves(layer.first) or _moves(layer.second)
    return isinstance(layer, Crop) or (isinstance(layer, Jpeg) and layer.shift)


@dataclass(frozen=True)
class Recipe:
    """The defaults are the paper's: 400 epochs of 10,000 images, with one noise layer drawn for each batch."""

    architecture: Architecture = Architecture(tiled=False)  # noqa: RUF009 (it is frozen)
    """Which networks are trained."""
    steps: int = 333_334  # how many batches are learnt from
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
    message_loss: Literal["squared", "cross-entropy"] = "squared"  # a keyed model has a loss of its own
    image_weight: float = 0.7  # how much the change to the image counts in the loss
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
    seed: int = 0  # of the first weights, and of every draw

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
        if self.architecture.keyed:
            if self.patch != IMAGE_SIDE or self.image_weight or self.adversary_weight:
                raise InputError(
                    f"a keyed model trains on patches of {IMAGE_SIDE}, with no image loss and no adversary"
                )
            if moving := [layer for group in self.noise for layer in group if _moves(layer)]:
                raise InputError(
                    f"a keyed model cannot train on {moving[0]}: its reader undoes a crop without learning"
                )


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

KEYED = Recipe(
    KEYED_ARCHITECTURE,
    steps=1500,
    batch=12,
    noise=(
        (Chain(Resize((0.33, 0.45)), Jpeg((55, 85))),),
        (Chain(Resize((0.38, 0.55)), Jpeg((45, 85))),),
        (Chain(Resize((0.5, 0.8)), Jpeg((45, 95))),),
        (Chain(Resize((0.7, 1.0)), Jpeg((40, 95))), Chain(Jpeg((50, 90)), Resize((0.4, 0.8)))),
        (Jpeg((35, 80)),),
        (Identity(), Resize((0.35, 0.9)), Chain(GaussianNoise((1, 6)), Jpeg((60, 90))), Blur((0.5, 1.5))),
    ),
    image_weight=0,
    adversary_weight=0,
    learning_rate=3e-3,
    decay_share=0.6,
)

PRESETS = {"fast": FAST, "keyed": KEYED, "paper": PAPER}
