"""Run the layers above the cut as w = w0 + delta, for a sparse delta, with gradients for that delta alone."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.grad import conv2d_weight
from torch.overrides import TorchFunctionMode

from srdw_fast.srdw.core.cut import Cut, Features, Variant
from srdw_fast.vision.classifier import is_matrix_product

GATHER_COST = 64
"""A gathered multiply-add costs about as much as this many inside a matrix product."""


class Site:
    """The chosen entries of one weight tensor, and a working copy of it that is updated only there."""

    def __init__(self, cut: Cut, name: str, indices: Tensor, variant: Variant) -> None:
        original = cut.classifier.weight(name)
        self.name, self.indices = name, indices
        self.where = torch.unravel_index(indices, original.shape)
        self.old = original[self.where]
        self.working, self.floor = variant.weights[name].clone(), variant.floor
        # What the delta is added to: exact where the variant is the original, and unpruned, for the sum is pruned anew.
        varied, plain = self.working[self.where], cut.weights[name][self.where]
        self.base = torch.where((varied == 0) | (varied == plain), self.old, varied.float())
        self.rows, self.row_ranks = self.where[0].unique(return_inverse=True)
        self.unchanged = varied.float()

    def moved_rows(self, delta: Tensor) -> Tensor:
        """What `delta` adds to the variant's weights, for the output units that hold an entry."""
        moved = F.hardshrink(self.base + delta.detach(), self.floor) - self.unchanged + delta - delta.detach()
        rows = delta.new_zeros(len(self.rows), *self.working.shape[1:])
        return rows.index_put((self.row_ranks, *self.where[1:]), moved)

    def gradient(self, inputs: Tensor, output_gradient: Tensor, geometry: Sequence[Any]) -> Tensor:
        """The weight gradient at the chosen entries. Output units that hold none are never multiplied."""
        inputs = inputs.to(output_gradient.dtype)
        if self.working.ndim == 4 and not (
            self.working.shape[2:] == (1, 1) and inputs.shape[2:] == output_gradient.shape[2:]
        ):
            shape = (len(self.rows), *self.working.shape[1:])
            kept = output_gradient.movedim(1, -1)[..., self.rows].movedim(-1, 1)
            block = conv2d_weight(inputs, shape, kept, *geometry)
            return block[self.row_ranks, *self.where[1:]].float()
        if self.working.ndim == 4:
            inputs, output_gradient = inputs.movedim(1, -1), output_gradient.movedim(1, -1)
        inputs, output_gradient = inputs.flatten(0, -2), output_gradient.flatten(0, -2)
        if len(self.indices) * GATHER_COST < len(self.rows) * inputs.shape[1]:
            left, right = output_gradient.T.contiguous(), inputs.T.contiguous()
            return (left.index_select(0, self.where[0]) * right.index_select(0, self.where[1])).sum(1).float()
        if 2 * len(self.rows) > len(self.working):  # Gathering most of the units costs more than it saves.
            return (output_gradient.T @ inputs)[self.where[:2]].float()
        return (output_gradient.index_select(1, self.rows).T @ inputs)[self.row_ranks, self.where[1]].float()


Disturb = Callable[[Site, Tensor], Tensor]


class _Tap(torch.autograd.Function):
    """Passes a layer's output through, and on the way back gives the sparse delta its gradient."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, inputs: Tensor, delta: Tensor, site: Site, geometry: Sequence[Any]) -> Tensor:
        ctx.mark_dirty(output)  # Not a view, so that the model may go on in place.
        ctx.save_for_backward(inputs)
        ctx.site, ctx.geometry = site, geometry
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, None, ctx.site.gradient(*ctx.saved_tensors, gradient, ctx.geometry), None, None


class _Intercept(TorchFunctionMode):
    def __init__(
        self,
        taps: Mapping[int, tuple[Site, Tensor]],
        stored: Mapping[str | None, Tensor],
        disturb: Disturb | None,
    ) -> None:
        super().__init__()
        self.taps, self.stored, self.disturb = taps, stored, disturb

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if not is_matrix_product(func, args, kwargs or {}) or id(args[1]) not in self.taps:
            return func(*args, **(kwargs or {}))
        site, delta = self.taps[id(args[1])]
        inputs = self.disturb(site, args[0]) if self.disturb else args[0]
        if (output := self.stored.get(site.name)) is not None:
            moved = func(inputs, site.moved_rows(delta), None, *args[3:])
            output = output.index_add_(1 if site.working.ndim == 4 else -1, site.rows, moved.to(output.dtype))
        else:
            output = func(inputs, *args[1:], **(kwargs or {}))
            if delta.requires_grad:
                output = _Tap.apply(output, inputs.detach(), delta, site, args[3:6])
        return output


class SparseModel:
    """The upper half of a cut, with `indices` (flat, by tensor name) free to move. A delta lists them in that order."""

    def __init__(self, cut: Cut, indices: Mapping[str, Tensor], variant: Variant | None = None) -> None:
        variant = variant or Variant(cut.weights)
        self.cut, self.sites = cut, [Site(cut, name, at, variant) for name, at in indices.items() if len(at)]
        self.weights = variant.weights | {site.name: site.working for site in self.sites}
        self.sizes = [len(site.indices) for site in self.sites]

    def with_delta(self, delta: Tensor) -> Callable[..., Tensor]:
        """The function (features, disturb=None) -> logits. It holds until the next call of this method.

        `disturb(site, inputs)` may replace the inputs of each layer that has a site.
        """
        weights, taps = dict(self.weights), {}
        for site, piece in zip(self.sites, delta.split(self.sizes), strict=True):
            if site.working.ndim == 1:
                weights[site.name] = site.working.index_put(site.where, site.base + piece)
            else:
                site.working[site.where] = F.hardshrink(site.base + piece.detach(), site.floor).to(site.working.dtype)
                taps[id(site.working)] = site, piece

        def logits(features: Features, disturb: Disturb | None = None) -> Tensor:
            with _Intercept(taps, {self.cut.stored: features[-1]}, disturb):
                return self.cut.logits(features, weights)

        return logits
