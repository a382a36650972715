"""Watch what goes into chosen linear and convolution layers, and what comes out."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from srdw_fast.vision.classifier import is_matrix_product


class Product(NamedTuple):
    weight: Tensor
    inputs: Tensor
    outputs: Tensor
    """A copy, since the model may go on in place."""
    geometry: tuple
    """A convolution's stride, padding and dilation, as far as they were given."""

    def rows(self) -> Tensor:
        """[images, positions, inputs]: what one unit is multiplied by."""
        if self.weight.ndim == 2:
            return self.inputs.detach().reshape(len(self.inputs), -1, self.inputs.shape[-1])
        geometry = dict(zip(("stride", "padding", "dilation"), self.geometry, strict=False))
        return F.unfold(self.inputs.detach(), self.weight.shape[2:], **geometry).mT


class Products(TorchFunctionMode):
    """Lists, in `calls`, each use of the given weights.

    If `nudged`, zeros are added to each one's outputs. They are listed in `nudges`, and take the outputs' gradient.
    """

    def __init__(self, weights: Iterable[Tensor], nudged: bool = False) -> None:
        super().__init__()
        self._nudged, self.nudges = nudged, list[Tensor]()
        self._wanted, self.calls = {id(weight) for weight in weights}, list[Product]()

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        outputs = func(*args, **(kwargs or {}))
        if is_matrix_product(func, args, kwargs or {}) and id(args[1]) in self._wanted:
            self.calls.append(Product(args[1], args[0], outputs.detach().clone(), args[3:6]))
            if self._nudged:
                self.nudges.append(torch.zeros_like(outputs, requires_grad=True))
                return outputs + self.nudges[-1]
        return outputs
