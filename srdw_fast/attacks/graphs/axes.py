"""Which axes of which tensors must be reordered together.

An axis is a list of *factors*, outermost first: after attention's heads are merged it is [heads, units of a head].
Factors that must move together are joined, as in a union-find. A factor whose order matters is pinned.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field


@dataclass(eq=False)
class Factor:
    size: int
    pinned: bool = False
    became: list["Factor"] = field(default_factory=list)
    """The one factor that it was joined to, or the two that it was split into."""


Axis = list[Factor]


def new_axis(size: int, pinned: bool = False) -> Axis:
    return [Factor(size, pinned)] if size > 1 else []


def factors(axis: Iterable[Factor]) -> Axis:
    """What the axis consists of now."""
    found, waiting = [], list(axis)[::-1]
    while waiting:
        factor = waiting.pop()
        if factor.became:
            waiting += factor.became[::-1]
        else:
            found.append(factor)
    return found


def pin(*axes: Axis) -> None:
    for axis in axes:
        for factor in factors(axis):
            factor.pinned = True


def join(one: Axis, other: Axis) -> None:
    """Makes two axes of one length move together. Where they are divided in ways that do not nest, they are pinned."""
    while (one := factors(one)) and (other := factors(other)):
        small, large = sorted((one[0], other[0]), key=lambda factor: factor.size)
        if large.size % small.size:
            pin(one, other)
            return
        if large.size > small.size:
            large.became = [Factor(size, large.pinned) for size in (small.size, large.size // small.size)]
            continue
        if small is not large:
            small.pinned |= large.pinned
            large.became = [small]
        one, other = one[1:], other[1:]


def regroup(axes: Sequence[Axis], shape: Sequence[int]) -> list[Axis]:
    """The axes after a reshape."""
    new = [new_axis(size) for size in shape]
    if math.prod(shape):
        join([factor for axis in axes for factor in axis], [factor for axis in new for factor in axis])
    return new
