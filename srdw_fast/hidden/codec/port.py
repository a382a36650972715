"""The weights of the common PyTorch port, ando-khachatryan/HiDDeN, under our names."""

from collections.abc import Mapping

import torch
from torch import Tensor

from srdw_fast.errors import InputError

STATE_NAME = "enc-dec-model"

_BLOCKS = {
    **{f"encoder.conv_layers.{index}": f"encoder.blocks.{index}" for index in range(4)},
    "encoder.after_concat_layer": "encoder.joined.0",
    **{f"decoder.layers.{index}": f"decoder.blocks.{index}" for index in range(8)},
}


def convert(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The state of a `Codec` with the paper's networks that computes what the port does."""
    state = {str(name).removeprefix("module."): tensor for name, tensor in state.items()}

    def take(name: str) -> Tensor:
        if not isinstance(tensor := state.pop(name, None), Tensor):
            raise InputError(f"the tensor {name} of the port's layout is missing")
        return tensor.float()

    converted = {}
    for theirs, ours in _BLOCKS.items():
        converted[f"{ours}.conv.weight"] = take(f"{theirs}.layers.0.weight")
        for kind in ("weight", "bias", "running_var"):
            converted[f"{ours}.norm.{kind}"] = take(f"{theirs}.layers.1.{kind}")
        # A bias before a batch norm only moves its mean.
        mean, bias = take(f"{theirs}.layers.1.running_mean"), take(f"{theirs}.layers.0.bias")
        if mean.shape != bias.shape:
            raise InputError(f"the convolution and the norm of {theirs} differ in size")
        converted[f"{ours}.norm.running_mean"] = mean - bias
        converted[f"{ours}.norm.num_batches_tracked"] = torch.tensor(0)
        state.pop(f"{theirs}.layers.1.num_batches_tracked", None)
    converted["encoder.final.weight"] = take("encoder.final_layer.weight")
    converted["encoder.final.bias"] = take("encoder.final_layer.bias")
    converted["decoder.linear.weight"] = take("decoder.linear.weight")
    converted["decoder.linear.bias"] = take("decoder.linear.bias") - 0.5  # The port rounds at a half, we at zero.
    if extra := [name for name in state if name.startswith(("encoder.", "decoder."))]:
        raise InputError(f"the tensor {extra[0]} is not in the port's usual layout of 4 encoder and 7 decoder blocks")
    return converted
