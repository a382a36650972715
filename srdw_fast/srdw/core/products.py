"""Watch what goes into chosen linear and convolution layers, and what comes out."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

from srdw_fast.vision.classifier import is_matrix_product


class Product(NamedTuple):
    weight: Tensor
    inputs: Tensor
    outputs: Tensor
    """A copy, since the model may go on in place."""
    geometry: tuple
    """A convolution's stride, padding and dilation, as far as they were given."""


class Products(TorchFunctionMode):
    """Lists, in `calls`, each use of the given weights."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self._wanted, self.calls = {id(weight) for weight in weights}, list[Product]()

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        outputs = func(*args, **(kwargs or {}))
        if is_matrix_product(func, args, kwargs or {}) and id(args[1]) in self._wanted:
            self.calls.append(Product(args[1], args[0], outputs.detach().clone(), args[3:6]))
        return outputs
