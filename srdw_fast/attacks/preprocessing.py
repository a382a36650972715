"""Damage to each query before the model sees it, meant to wipe out whatever marks a key sample."""

import io
import zlib
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image, ImageFilter
from torch import Tensor, nn

from srdw_fast.attacks.stack import MAX_SEED, Attack, with_tensors
from srdw_fast.errors import InputError
from srdw_fast.transfer.ranges import check_number
from srdw_fast.vision.pixels import InputFormat, from_picture, to_picture


@dataclass(frozen=True, kw_only=True)
class Preprocess(Attack):
    """The same weights, behind a filter that resizes, blurs, adds noise and compresses, in that order."""

    jpeg: int | None = None
    """The quality, from 1 to 100."""
    resize: float | None = None
    """Scales by this factor, and back."""
    blur: float | None = None
    """The Gaussian's standard deviation, in pixels."""
    noise: float | None = None
    """The standard deviation, in levels of 255. The same image always gets the same noise."""
    seed: int = 0
    """Seeds the noise."""
    input_format: InputFormat | None = None
    """The model's mean and std. By default a timm model's own, or else pixels from 0 to 1."""

    def __post_init__(self) -> None:
        limits = {"jpeg": (1, 100), "resize": (0.01, 4), "blur": (0, 100), "noise": (0, 255)}
        if not (given := [name for name in limits if getattr(self, name) is not None]):
            raise InputError("preprocessing needs at least one of jpeg, resize, blur and noise")
        for name in given:
            check_number(name, getattr(self, name), *limits[name], whole=name == "jpeg")
        check_number("seed", self.seed, 0, MAX_SEED, whole=True)

    def _apply(self, model: nn.Module) -> nn.Module:
        # A hook, since a wrapper would rename the weights. The latest filter is the outermost.
        model = with_tensors(model, {})
        model.register_forward_pre_hook(self._hook, with_kwargs=True, prepend=True)
        return model

    def _hook(self, model: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        if args:
            return (self._filtered(model, args[0]), *args[1:]), kwargs
        first = next(iter(kwargs))
        return args, kwargs | {first: self._filtered(model, kwargs[first])}

    def _filtered(self, model: nn.Module, inputs: Any) -> Tensor:
        if not isinstance(inputs, Tensor) or inputs.ndim != 4 or not inputs.is_floating_point():
            raise InputError("preprocessing needs a batch of floating-point images as the model's first argument")
        declared, (_, channels, height, width) = getattr(model, "pretrained_cfg", {}), inputs.shape
        mean, std = tuple(declared.get("mean", (0.0,))), tuple(declared.get("std", (1.0,)))
        form = self.input_format or InputFormat(channels, height, width, mean, std)
        levels = form.to_levels(inputs.detach().float().cpu()).round()
        if self.input_format is None and not -2 <= levels.min() <= levels.max() <= 257:
            raise InputError("these inputs are not pixels from 0 to 1: give Preprocess the model's input_format")
        pixels = torch.stack([self._damaged(image) for image in levels.clamp(0, 255).byte()])
        return form.to_input(pixels).contiguous().to(inputs)

    def _damaged(self, pixels: Tensor) -> Tensor:
        picture, (channels, height, width) = to_picture(pixels), pixels.shape
        shape = channels, height, width
        if self.resize is not None:
            size = max(1, round(width * self.resize)), max(1, round(height * self.resize))
            picture = picture.resize(size, Image.Resampling.BILINEAR).resize(picture.size, Image.Resampling.BILINEAR)
        if self.blur is not None:
            picture = picture.filter(ImageFilter.GaussianBlur(self.blur))
        if self.noise is not None:
            generator = torch.Generator().manual_seed(zlib.crc32(picture.tobytes(), self.seed))
            noisy = from_picture(picture, shape) + self.noise * torch.randn(shape, generator=generator)
            picture = to_picture(noisy.round().clamp(0, 255).byte())
        if self.jpeg is not None:
            picture.save(file := io.BytesIO(), "JPEG", quality=int(self.jpeg))
            picture = Image.open(file)
        return from_picture(picture, shape)
