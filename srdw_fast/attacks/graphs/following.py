"""Follows units through a probe's operations. An operation with no rule here pins all that it touches."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from srdw_fast.attacks.graphs.axes import Axis, join, new_axis, pin, regroup
from srdw_fast.attacks.graphs.probe import Call, Probe


class _Flow(dict[int, list[Axis]]):
    def of(self, tensor: Tensor) -> list[Axis]:
        """A tensor of unknown origin, such as the input or a constant, keeps its order."""
        if id(tensor) not in self:
            self[id(tensor)] = [new_axis(size, pinned=True) for size in tensor.shape]
        return list(self[id(tensor)])


Rule = Callable[[_Flow, Call], list[Axis]]  # gives the axes of the call's first output


def follow(probe: Probe, state: Mapping[str, list[Tensor]]) -> dict[str, list[Axis]]:
    """The axes of each stored tensor that the probe read. `state` lists under each name all tensors tied to it."""
    flow, read = _Flow(), {id(tensor) for call in probe.calls for tensor in call.inputs}
    found = {
        name: [new_axis(size) for size in tied[0].shape]
        for name, tied in state.items()
        if not read.isdisjoint(map(id, tied))
    }
    flow.update((id(tensor), axes) for name, axes in found.items() for tensor in state[name])
    for call in probe.calls:
        rule = _RULES.get(call.name.removesuffix("_")) or (
            _elementwise if torch.Tag.pointwise in call.op.tags else None
        )
        if rule is None or not call.inputs or not call.outputs or torch.Tag.inplace_view in call.op.tags:
            pin(*(axis for tensor in call.inputs for axis in flow.of(tensor)))
            for tensor in call.outputs:
                flow.pop(id(tensor), None)
            continue
        axes = rule(flow, call)
        for tensor in call.outputs:  # Pieces of a split share their axes, and so do values and their indices.
            if tensor.shape == call.outputs[0].shape:
                flow[id(tensor)] = axes
    pin(*(axis for tensor in probe.outputs for axis in flow.of(tensor)))
    return found


def _broadcast(flow: _Flow, axes: list[Axis], tensors: list[Tensor]) -> list[Axis]:
    for tensor in tensors:
        for ours, theirs in zip(axes[::-1], flow.of(tensor)[::-1], strict=False):
            join(ours, theirs)
    return axes


def _elementwise(flow: _Flow, call: Call) -> list[Axis]:
    return _broadcast(flow, [new_axis(size) for size in call.outputs[0].shape], call.inputs)


def _reshape(flow: _Flow, call: Call) -> list[Axis]:
    if call.outputs[0].numel() != call.inputs[0].numel():  # a view as a dtype of another size
        return _changing(lambda call: range(call.inputs[0].ndim))(flow, call)
    return regroup(flow.of(call.inputs[0]), call.outputs[0].shape)


def _transpose(flow: _Flow, call: Call) -> list[Axis]:
    axes = flow.of(call.inputs[0])
    if "dims" in call.arguments:
        return [axes[dim] for dim in call.arguments["dims"]]
    if axes:
        first, second = call.arguments.get("dim0", 0), call.arguments.get("dim1", -1)
        axes[first], axes[second] = axes[second], axes[first]
    return axes


def _product(flow: _Flow, call: Call) -> list[Axis]:
    *added, left, right = call.inputs
    (*batch, rows, inner), (*same_batch, same_inner, columns) = flow.of(left), flow.of(right)
    for one, other in zip([*batch, inner], [*same_batch, same_inner], strict=True):
        join(one, other)
    return _broadcast(flow, [*batch, rows, columns], added)


def _convolution(flow: _Flow, call: Call) -> list[Axis]:
    (batch, channels, *space), (whole, in_group, *kernel), *bias = map(flow.of, call.inputs)
    count = call.arguments["groups"]
    groups, _ = regroup([whole], (count, len(call.inputs[1]) // count))
    read, written = (whole, groups + in_group) if call.arguments["transposed"] else (groups + in_group, whole)
    join(channels, read)
    for (axis,) in bias:
        join(written, axis)
    pin(*space, *kernel)
    return [batch, written, *(new_axis(size, pinned=True) for size in call.outputs[0].shape[2:])]


def _channel_norm(flow: _Flow, call: Call) -> list[Axis]:
    axes, groups = flow.of(call.inputs[0]), call.arguments.get("group", 1)
    regroup([axes[1]], (groups, call.inputs[0].shape[1] // groups))  # No unit may leave its group.
    for vector in call.inputs[1:]:
        join(axes[1], [factor for axis in flow.of(vector) for factor in axis])
    return axes


def _embedding(flow: _Flow, call: Call) -> list[Axis]:
    (rows, units), indices = map(flow.of, call.inputs)
    pin(rows)
    return [*indices, units]


def _reduction(flow: _Flow, call: Call) -> list[Axis]:
    axes, dims = flow.of(call.inputs[0]), call.arguments.get("dim")
    gone = {dim % max(len(axes), 1) for dim in ([dims] if isinstance(dims, int) else dims or range(len(axes)))}
    if call.outputs[0].ndim == len(axes):
        return [[] if dim in gone else axis for dim, axis in enumerate(axes)]
    return [axis for dim, axis in enumerate(axes) if dim not in gone]


def _changing(dims_of: Callable[[Call], Any]) -> Rule:
    """For an operation that cuts, joins or slides along some dimensions, and treats all places on the others alike."""

    def rule(flow: _Flow, call: Call) -> list[Axis]:
        shape = call.outputs[0].shape
        changed = {dim % len(shape) for dim in dims_of(call)}
        axes = [new_axis(size, pinned=dim in changed) for dim, size in enumerate(shape)]
        for tensor in filter(Tensor.numel, call.inputs):
            for dim, axis in enumerate(flow.of(tensor)):
                if dim in changed:
                    pin(axis)
                else:
                    join(axes[dim], axis)
        return axes

    return rule


def _select(flow: _Flow, call: Call) -> list[Axis]:
    axes = flow.of(call.inputs[0])
    pin(axes.pop(call.arguments.get("dim", 0)))
    return axes


def _split(flow: _Flow, call: Call) -> list[Axis]:
    """Equal pieces, such as fused queries, keys and values, may all move in the same way."""
    dim, axes, first = call.arguments.get("dim", 0), flow.of(call.inputs[0]), call.outputs[0]
    if any(piece.shape != first.shape for piece in call.outputs):
        pin(*axes)
        return flow.of(first)
    pieces, axes[dim] = regroup([axes[dim]], (len(call.outputs), first.shape[dim]))
    pin(pieces)
    return axes


def _along(call: Call) -> list[int]:
    whole = call.name == "slice" and call.outputs[0].shape == call.inputs[0].shape
    return [] if whole else [call.arguments.get("dim", 0)]


def _padded(call: Call) -> list[int]:
    return [-1 - at // 2 for at, width in enumerate(call.arguments.get("pad") or call.arguments["padding"]) if width]


_RULES: dict[str, Rule] = {
    name: rule
    for names, rule in (
        ("_to_copy alias clone copy detach expand fill lift_fresh masked_fill native_layer_norm", _elementwise),
        ("_log_softmax _prelu_kernel _safe_softmax _softmax empty_like full_like ones_like zeros_like", _elementwise),
        ("elu gelu hardsigmoid hardswish hardtanh leaky_relu mish silu softplus threshold", _elementwise),
        ("_unsafe_view squeeze unsqueeze view", _reshape),
        ("permute t transpose", _transpose),
        ("addmm baddbmm bmm mm", _product),
        ("convolution", _convolution),
        ("native_batch_norm native_group_norm", _channel_norm),
        ("embedding", _embedding),
        ("all amax amin any linalg_vector_norm mean std sum var var_mean", _reduction),
        ("select unbind", _select),
        ("split split_with_sizes", _split),
        ("cat slice", _changing(_along)),
        ("flip roll", _changing(lambda call: call.arguments.get("dims") or range(call.inputs[0].ndim))),
        ("constant_pad_nd reflection_pad2d replication_pad2d", _changing(_padded)),
        ("_adaptive_avg_pool2d adaptive_max_pool2d avg_pool2d max_pool2d_with_indices", _changing(lambda _: (-2, -1))),
        ("upsample_bicubic2d upsample_bilinear2d upsample_nearest2d", _changing(lambda _: (-2, -1))),
        ("_upsample_bicubic2d_aa _upsample_bilinear2d_aa", _changing(lambda _: (-2, -1))),
        ("_adaptive_avg_pool3d avg_pool3d max_pool3d_with_indices", _changing(lambda _: (-3, -2, -1))),
    )
    for name in names.split()
}
