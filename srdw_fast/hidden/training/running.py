"""Training a model from start to end, on one device or on several under `torchrun`.

codec = train(TrainingImages.from_folder("photos"), FAST, checkpoint="run.checkpoint")
"""

import copy
import math
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image

from srdw_fast import progress
from srdw_fast.devices import choose_device
from srdw_fast.errors import InputError, SrdwError
from srdw_fast.files import PathLike, check_new, new_file
from srdw_fast.hidden.codec.model import Codec
from srdw_fast.hidden.evaluation import Evaluation, decoder_accuracy, evaluate
from srdw_fast.hidden.training.dataset import TrainingImages
from srdw_fast.hidden.training.processes import is_first_process, process_group
from srdw_fast.hidden.training.recipes import FAST, Recipe
from srdw_fast.hidden.training.trainer import Regulariser, Trainer
from srdw_fast.ops.precision import fast_dtype

_CHECKPOINT_FORMAT = "srdw-fast hidden checkpoint 1"
_STALLED_BELOW = 55.0


class StalledTrainingWarning(UserWarning):
    """Unharmed images still read at about chance."""


@dataclass(frozen=True)
class Validation:
    """A report from the middle of a training run."""

    step: int  # how many steps have been taken
    message_loss: float
    """The mean since the last validation."""
    evaluation: Evaluation  # the scores on the held-out images

    def __str__(self) -> str:
        return f"step {self.step:,}  loss {self.message_loss:.4f}  {self.evaluation}"


def _resume(trainer: Trainer, path: Path, run: dict[str, str]) -> None:
    """The optimisers need their nested settings back as they were, and `checkpoints` gives only named tensors."""
    try:
        with warnings.catch_warnings(action="ignore"):
            saved = torch.load(path, map_location="cpu", weights_only=True)  # Nothing in the file is run.
    except Exception:  # The unpickler raises whatever the bytes lead it to.
        raise InputError(
            f"cannot read {path}: it is cut short, of another format, or holds more than tensors"
        ) from None
    if not isinstance(saved, dict) or saved.get("format") != _CHECKPOINT_FORMAT:
        raise InputError(f"{path} is not a training checkpoint of this version; choose another name")
    for name, value in run.items():
        if saved.get(name) != value:
            raise InputError(f"{path} comes from a run with other {name}; repeat those, or delete it to start anew")
    trainer.load_state_dict(saved["trainer"])


def train(
    images: TrainingImages,
    recipe: Recipe = FAST,
    *,
    checkpoint: PathLike | None = None,
    start: Codec | None = None,
    regulariser: Regulariser | None = None,
    device: str | torch.device | None = None,
    mixed_precision: bool | None = None,
    validate_every: int = 500,
    on_validation: Callable[[Validation], None] | None = None,
) -> Codec:
    """Train a new model, or a copy of `start`.

    The `checkpoint` file is written at each validation, and resumed from if it exists. Mixed precision is bfloat16, by
    default where the hardware has it. Under `torchrun` each process takes a batch of its own, and only the first
    validates and writes.
    """
    if start is not None and start.architecture != recipe.architecture:
        raise InputError(f"the model to start from has {start.architecture}, but the recipe {recipe.architecture}")
    if validate_every < 1:
        raise InputError(f"validations must be at least one step apart, not {validate_every}")
    if checkpoint is not None:
        check_new(checkpoint, overwrite=True)
    device = choose_device(device, kernels=False)
    mixed = fast_dtype(device) == torch.bfloat16 if mixed_precision is None else mixed_precision
    first = is_first_process()

    with process_group(device), torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
        torch.default_generator.manual_seed(recipe.seed % 2**63)
        codec = (Codec(recipe.architecture) if start is None else copy.deepcopy(start)).to(device)
        trainer = Trainer(codec, recipe, images.training, mixed, regulariser)
        run = {"settings": repr(recipe), "images": images.digest()}
        if checkpoint is not None and Path(checkpoint).exists():
            _resume(trainer, Path(checkpoint), run)

        while trainer.steps_done < recipe.steps:
            loss = _mean_loss(trainer, min(validate_every, recipe.steps - trainer.steps_done), shown=first)
            if not math.isfinite(loss):
                raise SrdwError(f"training diverged before step {trainer.steps_done}; lower the learning rate")
            trainer.refresh_norms()
            if not first:
                continue
            if checkpoint is not None:
                with new_file(checkpoint, overwrite=True) as temporary:
                    torch.save({"format": _CHECKPOINT_FORMAT, **run, "trainer": trainer.state_dict()}, temporary)
            covers = images.mosaics() if recipe.architecture.keyed else images.validation
            validation = Validation(trainer.steps_done, loss, evaluate(codec, covers))
            _warn_if_stalled(codec, covers, validation.step, recipe)
            if on_validation:
                on_validation(validation)
            else:
                progress.LOG.info("training: %s", validation)
    codec.zero_grad()
    return codec.eval()


def _mean_loss(trainer: Trainer, count: int, shown: bool) -> float:
    """Takes `count` steps. Their bar is gone before a validation is reported."""
    total = torch.zeros((), device=trainer.codec.device)
    steps = progress.steps("training", trainer.recipe.steps, done=trainer.steps_done) if shown else nullcontext()
    with steps as step:
        for _ in range(count):
            if step:
                step("")
            total += trainer.step()
    return float(total) / count


def _warn_if_stalled(codec: Codec, covers: list[Image.Image], step: int, recipe: Recipe) -> None:
    patience = 100 if recipe.architecture.tiled else 2000
    if step >= patience and decoder_accuracy(codec, covers) < _STALLED_BELOW:
        advice = (
            "check the images and the learning rate" if recipe.architecture.tiled else "the fast preset starts sooner"
        )
        warnings.warn(
            f"training has stalled: over {patience} steps in, under {_STALLED_BELOW:.0f}% of bits read right; {advice}",
            StalledTrainingWarning,
            stacklevel=3,
        )
