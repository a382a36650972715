"""HiDDeN's encoder, decoder and adversary. Images are RGB in [-1, 1], and messages are rows of 0.0 and 1.0.

`forward` takes whole images and serves training. `mark` and `read` take 8-bit pixels of any size, a window at a time.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from srdw_fast.hidden.codec.colour import from_bytes, luma, to_bytes
from srdw_fast.hidden.codec.windows import windows

CHANNELS = 64


class _WrapAround(torch.autograd.Function):
    """Circular padding by one pixel that, unlike `F.pad`, keeps the channels last in both directions."""

    @staticmethod
    def forward(ctx: Any, features: Tensor) -> Tensor:
        count, channels, height, width = features.shape
        padded = features.new_empty(count, height + 2, width + 2, channels).permute(0, 3, 1, 2)
        padded[:, :, 1:-1, 1:-1] = features
        for axis in (2, 3):
            padded.select(axis, 0).copy_(padded.select(axis, -2))
            padded.select(axis, -1).copy_(padded.select(axis, 1))
        return padded

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        gradient = gradient.clone()
        for axis in (3, 2):
            gradient.select(axis, -2).add_(gradient.select(axis, 0))
            gradient.select(axis, 1).add_(gradient.select(axis, -1))
        return gradient[:, :, 1:-1, 1:-1].contiguous(memory_format=torch.channels_last)


class Block(nn.Module):
    """A 3 x 3 convolution, batch norm and ReLU. With `wrap`, opposite edges of the input are neighbours."""

    def __init__(self, inputs: int, outputs: int, wrap: bool) -> None:
        super().__init__()
        self.wrap = wrap
        self.conv = nn.Conv2d(inputs, outputs, 3, padding=0 if wrap else 1, bias=False)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, features: Tensor) -> Tensor:
        return F.relu_(self.norm(self.conv(_WrapAround.apply(features) if self.wrap else features)))


class Blocks(nn.ModuleList):
    """Blocks in a row. Mixed precision covers these alone: pixels and faint marks need float32."""

    def __init__(self, *widths: int, wrap: bool = False) -> None:
        super().__init__(Block(widths[i], widths[i + 1], wrap) for i in range(len(widths) - 1))
        self.mixed_precision = False

    def forward(self, features: Tensor) -> Tensor:
        dtype = features.dtype
        with torch.autocast(features.device.type, torch.bfloat16, enabled=self.training and self.mixed_precision):
            features = features.contiguous(memory_format=torch.channels_last)
            for block in self:
                features = block(features)
        return features.to(dtype)


class Encoder(nn.Module):
    def __init__(self, bits: int) -> None:
        super().__init__()
        self.blocks = Blocks(3, *[CHANNELS] * 4)
        self.joined = Blocks(bits + CHANNELS + 3, CHANNELS)
        self.final = nn.Conv2d(CHANNELS, 3, 1)

    def forward(self, cover: Tensor, messages: Tensor, grey: Tensor) -> Tensor:
        """`grey` holds a bool for each image: those keep equal channels."""
        spread = messages[:, :, None, None].expand(-1, -1, *cover.shape[2:])
        marked = self.final(self.joined(torch.cat([spread, self.blocks(cover), cover], 1)))
        return torch.where(grey[:, None, None, None], luma(marked), marked)

    def mark(self, pixels: Tensor, messages: Tensor, grey: Tensor) -> Tensor:
        marked = torch.empty_like(pixels, memory_format=torch.contiguous_format)
        for window in windows(pixels.shape, halo=len(self.blocks) + len(self.joined)):
            marked[window.target] = to_bytes(self(from_bytes(pixels[window.source]), messages, grey)[window.inner])
        return marked


class Layered(nn.Module):
    def weight_names(self) -> list[str]:
        """The kernels and matrices, from input to output."""
        return [name for name, weight in self.named_parameters() if weight.ndim > 1]


class Decoder(Layered):
    """Gives a score for each bit, positive for a 1."""

    def __init__(self, bits: int, wrap: bool = False) -> None:
        super().__init__()
        self.blocks = Blocks(3, *[CHANNELS] * 7, bits, wrap=wrap)
        self.linear = nn.Linear(bits, bits)

    def forward(self, images: Tensor) -> Tensor:
        return self.linear(self.blocks(images).mean((2, 3)))

    def read(self, pixels: Tensor) -> Tensor:
        height, width = pixels.shape[2:]
        totals = [
            self.blocks(from_bytes(pixels[window.source]))[window.inner].sum((2, 3))
            for window in windows(pixels.shape, halo=len(self.blocks))
        ]
        return self.linear(torch.stack(totals).sum(0) / (height * width))


class Adversary(nn.Module):
    """Gives a score for each image, positive for a marked one."""

    def __init__(self) -> None:
        super().__init__()
        self.blocks = Blocks(3, *[CHANNELS] * 3)
        self.linear = nn.Linear(CHANNELS, 1)

    def forward(self, images: Tensor) -> Tensor:
        return self.linear(self.blocks(images).mean((2, 3))).squeeze(1)
