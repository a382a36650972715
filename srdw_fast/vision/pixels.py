"""Between 8-bit pixels, which key samples are stored as, and the tensors that a model takes."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import IterableDataset

from srdw_fast import progress
from srdw_fast.errors import InputError
from srdw_fast.vision.datasets import UNLABELLED, UnreadableImageError

MIN_SIDE, MAX_SIDE = 8, 1024
MIN_IMAGES = 16
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
COMMON_NORMALISATIONS = (
    IMAGENET,
    ((0.5,), (0.5,)),
    ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),  # CLIP
    ((0.1307,), (0.3081,)),  # MNIST
    ((0.0,), (1 / 255,)),
)


@dataclass(frozen=True)
class InputFormat:
    """What a model takes: batches of (pixels / 255 - mean) / std. `mean` and `std` hold one value, or one a channel."""

    channels: int  # 1 or 3
    height: int  # in pixels
    width: int  # in pixels
    mean: tuple[float, ...] = (0.0,)  # subtracted from pixels that run from 0 to 1
    std: tuple[float, ...] = (1.0,)  # what they are then divided by

    def __post_init__(self) -> None:
        if self.channels not in (1, 3):
            raise InputError(f"images must have 1 or 3 channels, on their first axis; found {self.channels}")
        if not MIN_SIDE <= min(self.height, self.width) <= max(self.height, self.width) <= MAX_SIDE:
            raise InputError(f"images must be {MIN_SIDE} to {MAX_SIDE} pixels a side; found {self.height}x{self.width}")
        if not {len(self.mean), len(self.std)} <= {1, self.channels}:
            raise InputError(f"mean {self.mean} and std {self.std} must each hold one value, or one a channel")
        if not all(map(math.isfinite, (*self.mean, *self.std))) or min(self.std) <= 0:
            raise InputError(f"mean {self.mean} must be finite and std {self.std} positive")

    @property
    def shape(self) -> tuple[int, int, int]:
        """Channels, height and width."""
        return self.channels, self.height, self.width

    def to_input(self, pixels: Tensor) -> Tensor:
        """Pixels from 0 to 255, as the model takes them."""
        mean, std = (torch.tensor(values, device=pixels.device).view(-1, 1, 1) for values in (self.mean, self.std))
        return (pixels.float() / 255 - mean) / std

    def to_levels(self, inputs: Tensor) -> Tensor:
        """The inverse of `to_input`, before rounding."""
        return (inputs * torch.tensor(self.std).view(-1, 1, 1) + torch.tensor(self.mean).view(-1, 1, 1)) * 255


@dataclass(frozen=True, eq=False)
class Images:
    """A dataset in memory."""

    pixels: Tensor
    """uint8, [count, channels, height, width]."""
    labels: Tensor
    format: InputFormat

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        """As a dataset, it yields the model's inputs."""
        return self.format.to_input(self.pixels[index]), int(self.labels[index])

    def subset(self, chosen: Tensor | slice) -> "Images":
        return Images(self.pixels[chosen], self.labels[chosen], self.format)

    def unlabelled(self) -> "Images":
        return replace(self, labels=torch.full_like(self.labels, UNLABELLED))

    @classmethod
    def joined(cls, pieces: Sequence["Images"]) -> "Images":
        return cls(torch.cat([p.pixels for p in pieces]), torch.cat([p.labels for p in pieces]), pieces[0].format)


def to_picture(pixels: Tensor) -> Image.Image:
    return Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).cpu().numpy())


def from_picture(picture: Image.Image, shape: tuple[int, int, int]) -> Tensor:
    """Any PIL mode and size as uint8 of `shape`: transparency lies on white, and the centre is cropped."""
    channels, height, width = shape
    if picture.mode.startswith("I;16"):
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    picture = ImageOps.fit(picture.convert("L" if channels == 1 else "RGB"), (width, height))
    return torch.from_numpy(np.atleast_3d(np.array(picture))).permute(2, 0, 1)


def draw(dataset: Any, limit: int, name: str) -> Iterator[tuple[Image.Image | Tensor, int]]:
    """Up to `limit` items, at random where the dataset has an index. Unreadable files are skipped with a warning."""
    if isinstance(dataset, Sized) and hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset):
        items = _at_random(dataset, name)
    elif isinstance(dataset, Iterable):
        items = iter(dataset)
    else:
        raise InputError(f"{name} must be a dataset of (image, label); found {type(dataset).__name__}")
    for item in islice(items, limit):
        image, label = (*item, UNLABELLED)[:2] if isinstance(item, tuple | list) else (item, UNLABELLED)
        if isinstance(image, np.ndarray):
            image = torch.tensor(image)
        if isinstance(image, Tensor):
            image = _channels_first(image.detach().cpu(), name)
        elif not isinstance(image, Image.Image):
            raise InputError(
                f"{name} must yield (image, label) with a tensor or PIL image; found {type(image).__name__}"
            )
        # Labels only pair images across domains, so names, soft labels and the like count as none.
        scalar = isinstance(label, int | np.integer) or (isinstance(label, Tensor) and label.numel() == 1)
        yield image, int(label) if scalar else UNLABELLED


def _at_random(dataset: Any, name: str) -> Iterator[Any]:
    skipped = 0
    for index in torch.randperm(len(dataset)).numpy():
        try:
            yield dataset[int(index)]
        except (UnreadableImageError, Image.UnidentifiedImageError) as error:
            skipped += 1
            if skipped == 1:
                warnings.warn(f"skipping unreadable files in {name}; the first: {error}", stacklevel=2)


def _channels_first(image: Tensor, name: str) -> Tensor:
    if image.ndim == 2:
        image = image[None]
    if image.ndim != 3:
        raise InputError(f"{name} must yield single images, not batches; found shape {tuple(image.shape)}")
    if image.dtype == torch.uint8:
        return image.permute(2, 0, 1) if len(image) > 4 >= image.shape[2] else image
    if not image.is_floating_point() or not image.isfinite().all():
        raise InputError(f"{name} must yield uint8 or finite floating-point images; found a {image.dtype} that is not")
    return image.float()


def read_images(dataset: Any, input_format: InputFormat, limit: int, name: str) -> Images:
    """Up to `limit` images as pixels. Floating-point tensors are taken to be model inputs, normalised already."""
    if isinstance(dataset, Images) and dataset.format == input_format and len(dataset) >= MIN_IMAGES:
        return dataset if len(dataset) <= limit else dataset.subset(torch.randperm(len(dataset))[:limit])
    pixels, labels = [], []
    total = min(limit, len(dataset)) if isinstance(dataset, Sized) else limit
    with progress.steps(f"reading {name}", total, "image") as step:
        for image, label in draw(dataset, limit, name):
            step("")
            if isinstance(image, Tensor) and image.is_floating_point():
                if image.shape != input_format.shape:
                    raise InputError(
                        f"{name} holds an image of shape {tuple(image.shape)}; expected {input_format.shape}"
                    )
                image = input_format.to_levels(image).round().clamp(0, 255).byte()
            if not isinstance(image, Tensor) or image.shape != input_format.shape:
                image = from_picture(to_picture(image) if isinstance(image, Tensor) else image, input_format.shape)
            pixels.append(image)
            labels.append(label)
    if len(pixels) < MIN_IMAGES:
        raise InputError(f"{name} has {len(pixels)} readable images; at least {MIN_IMAGES} are needed")
    return Images(torch.stack(pixels), torch.tensor(labels), input_format)


def renumbered(images: Images, theirs: Any, ours: Any) -> Images:
    """Labels as the dataset `ours` numbers them, where both datasets name their classes. Folder order is no guide."""
    names, wanted = (list(getattr(dataset, "classes", ())) for dataset in (theirs, ours))
    if not names or not wanted:
        return images
    numbers = {number: wanted.index(name) for number, name in enumerate(names) if name in wanted}
    return replace(images, labels=torch.tensor([numbers.get(label, UNLABELLED) for label in images.labels.tolist()]))


def infer_format(model: torch.nn.Module, dataset: Any) -> InputFormat:
    """Read the format from the dataset's tensors or, where it yields 8-bit images, from the model's own settings."""
    if isinstance(dataset, Images):
        return dataset.format
    images = [image for image, _ in draw(dataset, 256, "source")]
    if not images:
        raise InputError(f"source has no readable images; at least {MIN_IMAGES} are needed")
    tensors = [image for image in images if isinstance(image, Tensor)]
    if tensors and tensors[0].is_floating_point():
        return _format_of_inputs(tensors)
    settings = getattr(model, "pretrained_cfg", None) or {}  # timm
    if {"input_size", "mean", "std"} <= settings.keys():
        channels, height, width = settings["input_size"]
        return InputFormat(channels, height, width, tuple(settings["mean"]), tuple(settings["std"]))
    pictures = [to_picture(image) if isinstance(image, Tensor) else image for image in images]
    sizes = {picture.size for picture in pictures}
    if len(sizes) > 1:
        raise InputError("source has images of several sizes: give the shape, mean and std of the model's input")
    warnings.warn("the model is taken to expect pixels from 0 to 1; if not, give its mean and std", stacklevel=2)
    grey = all(Image.getmodebase(picture.mode) == "L" for picture in pictures)
    return InputFormat(1 if grey else 3, *sizes.pop()[::-1])


def _format_of_inputs(images: Sequence[Tensor]) -> InputFormat:
    shapes = {tuple(image.shape) for image in images}
    if len(shapes) > 1:
        raise InputError(f"source must yield tensors of one shape; found {' and '.join(map(str, sorted(shapes)[:2]))}")
    channels, height, width = shapes.pop()
    plain = InputFormat(channels, height, width)
    inputs = torch.stack(list(images))
    low, high = inputs.amin((0, 2, 3)), inputs.amax((0, 2, 3))
    if low.min() >= 0 and high.max() <= 1:
        return plain
    for mean, std in COMMON_NORMALISATIONS:
        if len(mean) in (1, channels):
            candidate = InputFormat(channels, height, width, mean, std)
            levels = candidate.to_levels(inputs[:8])
            if (levels - levels.round().clamp(0, 255)).abs().max() < 0.01:
                return candidate
    # Photographs reach both black and white, so the range of each channel gives its normalisation away.
    span = (high - low).clamp_min(1e-6)
    return InputFormat(channels, height, width, tuple((-low / span).tolist()), tuple((1 / span).tolist()))
