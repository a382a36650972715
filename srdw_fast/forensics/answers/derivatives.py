"""The original's outputs, and how they change with the fingerprint's steps. The owner's module is never written to."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from srdw_fast.errors import InputError
from srdw_fast.forensics.answers.arrangement import Arrangement, Place
from srdw_fast.forensics.answers.rounding import Rounding
from srdw_fast.keys import Key
from srdw_fast.marks.bearers.choosing import MIN_ELEMENTS
from srdw_fast.marks.fingerprint import pattern
from srdw_fast.ops.fingerprint import BINS, shift_fingerprint
from srdw_fast.ops.gradients import TERM_LIMIT, bin_gradient
from srdw_fast.ops.precision import exact_float32
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.table import Span, Table
from srdw_fast.ops.tensors.weights import Weights

_NUDGE = 32  # steps, RMS: a change of 0.3% in the largest matrices, which is far above float32's rounding
_BARELY = 0.3  # of the largest matrices' change
_LABELS = {"dtype", "device", "shape", "ndim", "is_cuda", "requires_grad", "layout"}


class Original:
    """Runs a module on stand-ins for its tensors. They share its memory, unless they had to be widened to float32."""

    def __init__(self, module: nn.Module) -> None:
        if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
            raise InputError(
                f"the original must be a torch module that can be differentiated, not {type(module).__name__}"
            )
        self.module = module.module if isinstance(module, nn.DataParallel) else module
        held = dict(chain(self.module.named_parameters(), self.module.named_buffers()))
        own = {id(tensor): _widened(tensor.detach()) for tensor in held.values()}
        self._stand_ins = {name: own[id(tensor)] for name, tensor in held.items()}
        stored = self.module.state_dict(keep_vars=True).items()
        self.tensors = {name: own[id(tensor)] for name, tensor in stored if id(tensor) in own}
        self._device = next((tensor.device for tensor in held.values()), None)

    def __call__(self, inputs: Any) -> Any:
        inputs = _mapped(inputs, lambda tensor: _widened(tensor.detach().to(self._device, copy=True)))
        signature = inspect.signature(self.module.forward)
        arguments, named = (inputs,), {}
        if isinstance(inputs, Mapping) and _takes(signature, **inputs):
            arguments, named = (), dict(inputs)  # type: ignore[assignment]
        elif isinstance(inputs, tuple | list) and not _takes(signature, inputs):
            arguments = tuple(inputs)
        # Besides each layer's mode, this keeps what hooks derive from the weights, as those of pruning do.
        attributes = [(vars(layer), dict(vars(layer))) for layer in self.module.modules()]
        try:
            with exact_float32():
                return torch.func.functional_call(self.module.eval(), self._stand_ins, arguments, named)
        finally:
            for current, before in attributes:
                current.update(before)


class Bins:
    """The original's matrices under one arrangement and key."""

    def __init__(self, original: Original, arrangement: Arrangement, key: Key) -> None:
        self._original, self._spans = original, defaultdict[int, dict[Place, Span]](dict)
        self._tensors = {id(tensor): tensor for tensor in (original.tensors[place.tensor] for place in arrangement)}
        for place, slot in arrangement.items():
            tensor = original.tensors[place.tensor]
            self._spans[id(tensor)][place] = pattern.span(_entry(place.within(tensor)), key, slot)
        spans = {place: span for own in self._spans.values() for place, span in own.items()}
        self._largest = {place: _largest(span.entry.memory) for place, span in spans.items()}
        self._tables = {place: Table([span], rows=True) for place, span in spans.items()}
        # Equal copies share a slot, and were read once.
        entries = {(place.shape, slot.rank): (spans[place].entry, slot) for place, slot in arrangement.items()}
        slots = {number: slot for number, (_, slot) in enumerate(entries.values())}
        self.unmarked = pattern.read([entry for entry, _ in entries.values()], key, slots).sums.astype(np.float64)
        heavy = _BARELY * max(slot.weight for slot in arrangement.values())
        moved = {id(original.tensors[place.tensor]) for place, slot in arrangement.items() if slot.weight >= heavy}
        matrices = (tensor for tensor in original.tensors.values() if tensor.ndim > 1 and tensor.is_floating_point())
        self.unmoved = {id(tensor) for tensor in matrices if tensor.numel() >= MIN_ELEMENTS} - moved
        for tensor in self._tensors.values():
            tensor.requires_grad_()

    def nudged(self, inputs: Any, direction: np.ndarray, roundings: Mapping[int, Rounding]) -> Any:
        """The outputs after a small step of each bin. Each matrix is moved in a copy that lasts for one operation."""
        steps = np.rint(direction * (_NUDGE / (np.sqrt(np.square(direction).mean()) or 1)))
        with torch.no_grad(), _Substituting(partial(self._moved, steps, roundings)):
            return self._original(inputs)

    def rounded(self, inputs: Any, by_row: bool) -> Any:
        """The outputs with the `unmoved` matrices in int8. Those are alike in every copy, and so round alike."""

        def in_int8(tensor: Tensor) -> Tensor:
            if id(tensor) not in self.unmoved:
                return tensor
            rows = tensor.reshape(len(tensor) if by_row else 1, -1)
            scales = rows.abs().amax(1, keepdim=True).clamp_min(1e-30) / 127
            return ((rows / scales).round() * scales).view_as(tensor)

        with torch.no_grad(), _Substituting(in_int8):
            return self._original(inputs)

    def quantised(self, inputs: Any, roundings: Mapping[int, Rounding]) -> Any:
        """The outputs with the errors that a quantiser is expected to make in any copy."""
        with torch.no_grad(), _Substituting(lambda one: one + own.error if (own := roundings.get(id(one))) else one):
            return self._original(inputs)

    def gradient(self, outputs: Tensor, weights: Tensor, roundings: Mapping[int, Rounding]) -> np.ndarray:
        """How the outputs' weighted sum changes with each bin's step. Each layer's gradient is dropped once binned."""
        sums: dict[torch.device, Tensor] = {}
        hook = partial(self._bin, sums, roundings)
        handles = [tensor.register_post_accumulate_grad_hook(hook) for tensor in self._tensors.values()]
        try:
            with exact_float32():
                torch.autograd.backward(
                    outputs, weights.to(outputs), inputs=list(self._tensors.values()), retain_graph=True
                )
        finally:
            for handle in handles:
                handle.remove()
        return sum((own.cpu().numpy() for own in sums.values()), np.zeros(BINS))

    def _moved(self, steps: np.ndarray, roundings: Mapping[int, Rounding], tensor: Tensor) -> Tensor:
        if id(tensor) not in self._tensors:
            return tensor
        moved, spans = tensor.detach().clone(), self._spans[id(tensor)].items()
        shift_fingerprint(
            [Span(_entry(p.within(moved)), seed=span.seed, setting=span.setting) for p, span in spans], steps
        )
        own = roundings.get(id(tensor))
        return tensor.lerp(moved, own.slope.to(moved)) if own else moved

    def _bin(self, sums: dict[torch.device, Tensor], roundings: Mapping[int, Rounding], tensor: Tensor) -> None:
        whole, tensor.grad = tensor.grad, None
        assert whole is not None
        whole = whole.to_dense() * own.slope if (own := roundings.get(id(tensor))) else whole.to_dense()
        for place, span in self._spans[id(tensor)].items():
            gradient = place.within(whole)
            scale = (TERM_LIMIT / 2 / (self._largest[place] * _largest(gradient))).float()
            found = bin_gradient(span, gradient, scale, self._tables[place]) * (span.setting / scale.double())
            sums[tensor.device] = found.nan_to_num(0, 0, 0) + sums.get(tensor.device, 0)


def _largest(values: Tensor) -> Tensor:
    least, most = values.aminmax()
    return most.maximum(-least).double()


class _Substituting(TorchFunctionMode):
    def __init__(self, substitute: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._substitute = substitute

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if getattr(getattr(func, "__self__", None), "__name__", None) not in _LABELS:
            args, kwargs = _mapped((args, kwargs), self._substitute)
        return func(*args, **kwargs or {})


def _mapped(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Mapping):
        return {name: _mapped(item, change) for name, item in value.items()}
    return type(value)(_mapped(item, change) for item in value) if type(value) in (tuple, list) else value


def _widened(tensor: Tensor) -> Tensor:
    """16-bit arithmetic would add as much noise as the mark adds signal."""
    tensor = tensor.clone() if tensor.is_inference() else tensor
    return (tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor).contiguous()


def _entry(matrix: Tensor) -> Entry:
    return Weights(matrix.detach()).read()[0]


def _takes(signature: inspect.Signature, /, *arguments: Any, **named: Any) -> bool:
    try:
        signature.bind(*arguments, **named)
    except TypeError:
        return False
    return True
