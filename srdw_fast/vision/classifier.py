"""A private float32 copy of the user's classifier, so that nothing here can change the real one."""

import copy
import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from srdw_fast.errors import InputError, first_line
from srdw_fast.ops import torch_private
from srdw_fast.ops.precision import autocast
from srdw_fast.vision.pixels import Images, InputFormat

aten = torch.ops.aten
LINEAR = (nn.functional.linear, aten.linear.default)
CONVOLUTION = (torch.conv2d, aten.conv2d.default)
PROBE_IMAGES = 2


def logits_of(output: Any) -> Any:
    """The class scores in a model's output: `.logits` (transformers), the first of a tuple, or the output itself."""
    if isinstance(output, Mapping):
        return output.get("logits", output)
    output = getattr(output, "logits", output)
    return output[0] if isinstance(output, tuple | list) and output and getattr(output[0], "ndim", 0) == 2 else output


def unwrap(model: nn.Module) -> nn.Module:
    """The module inside torch.compile and data-parallel wrappers."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    return model if (inner := torch_private.uncompiled(model)) is model else unwrap(inner)


def copy_of(model: nn.Module, replacements: Mapping[int, Tensor] | None = None) -> nn.Module:
    """`replacements` has, under the `id` of a tensor, the one that takes its place in the copy."""
    # Pruning and weight_norm leave computed tensors on their modules, which deepcopy refuses.
    computed = [t for m in model.modules() for t in vars(m).values() if isinstance(t, Tensor) and not t.is_leaf]
    try:
        return copy.deepcopy(
            model, {id(tensor): tensor.detach().clone() for tensor in computed} | dict(replacements or {})
        )
    except Exception as error:
        raise InputError(f"the model cannot be copied: {first_line(error)}") from error


@dataclass(frozen=True)
class Layer:
    """A weight that the core may change, under its name in the model's state dict."""

    name: str
    is_norm: bool
    """A batch norm's scale or shift. Otherwise it belongs to a linear layer or an ungrouped convolution."""
    cost: int = 0
    """Multiply-adds an image."""


class _LayerSpy(TorchFunctionMode):
    """Lists layers as they run: the order in which modules were declared says nothing about depth."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.names = {id(parameter): name for name, parameter in model.named_parameters()}
        self.layers: dict[str, Layer] = {}

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        if func is nn.functional.batch_norm:
            for name in filter(None, (self.names.get(id(value)) for value in (*args, *kwargs.values()))):
                self.layers[name] = Layer(name, is_norm=True)
        elif is_matrix_product(func, args, kwargs) and id(args[1]) in self.names:
            name = self.names[id(args[1])]
            self.layers[name] = Layer(name, False, output.numel() // PROBE_IMAGES * args[1][0].numel())
        return output


def is_matrix_product(func: Callable, args: tuple, kwargs: dict) -> bool:
    """A linear layer or an ungrouped convolution, with `args` starting as input, weight."""
    if len(args) < 2 or func not in (*LINEAR, *CONVOLUTION):
        return False
    if func in LINEAR:
        return args[1].ndim == 2
    return not kwargs and args[0].shape[1] == args[1].shape[1] and not any(isinstance(arg, str) for arg in args)


class Classifier(nn.Module):
    def __init__(self, model: nn.Module, input_format: InputFormat, device: torch.device) -> None:
        super().__init__()
        self.model = copy_of(model)
        self.eval().requires_grad_(False).to(device, torch.float32)
        self.format, self.device, self._channels_last = input_format, device, True
        spy = _LayerSpy(self.model)
        try:
            with spy:
                logits = self(self.inputs(torch.full((PROBE_IMAGES, *input_format.shape), 128, dtype=torch.uint8)))
        except Exception as error:
            raise InputError(f"the model fails on images of shape {input_format.shape}: {first_line(error)}") from error
        if not isinstance(logits, Tensor) or logits.ndim != 2 or len(logits) != PROBE_IMAGES or logits.shape[1] < 2:
            found = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            raise InputError(f"the model must return logits of shape [batch, 2 or more]; it gave {found}")
        if not logits.isfinite().all():
            raise InputError("the model returns NaN or infinity for a grey image")
        self.classes = logits.shape[1]
        self.layers = list(spy.layers.values())
        if all(layer.is_norm for layer in self.layers):
            raise InputError("the model runs no linear or convolution layer on its own floating-point parameters")

    def forward(self, inputs: Tensor) -> Tensor:
        return logits_of(self.model(inputs))

    def inputs(self, pixels: Tensor) -> Tensor:
        return self.format.to_input(pixels.to(self.device)).contiguous()

    def weight(self, name: str) -> Tensor:
        return self.model.get_parameter(name).detach()

    @torch.no_grad()
    def logits(self, pixels: Tensor, fast: bool = False) -> Tensor:
        """In float32 throughout, unless `fast`."""
        with autocast(self.device) if fast else nullcontext():
            return torch.cat([self._run(self.inputs(batch)).float() for batch in pixels.split(self.batch_size)])

    def _run(self, inputs: Tensor) -> Tensor:
        """With the channels last, which is faster, unless the model calls `view` on a feature map."""
        if self._channels_last:
            try:  # `contiguous` would leave a grey image as it is.
                return self(torch.empty_like(inputs, memory_format=torch.channels_last).copy_(inputs))
            except RuntimeError:
                self._channels_last = False
        return self(inputs)

    def predict(self, pixels: Tensor, fast: bool = False) -> Tensor:
        return self.logits(pixels, fast).argmax(1).cpu()

    def accuracy(self, images: Images, fast: bool = False) -> float:
        return float((self.predict(images.pixels, fast) == images.labels).double().mean())

    @property
    def head(self) -> str:
        """The name of the last linear or convolution layer's weight."""
        return next(layer.name for layer in reversed(self.layers) if not layer.is_norm)

    @property
    def cost(self) -> int:
        """Multiply-adds an image."""
        return sum(layer.cost for layer in self.layers)

    @property
    def batch_size(self) -> int:
        """Images a pass. A CPU is fastest while a batch's activations stay in its cache."""
        most, pixels = (64, 2**18) if self.device.type == "cpu" else (256, 2**23)
        return max(2, min(most, pixels // math.prod(self.format.shape[1:])))
