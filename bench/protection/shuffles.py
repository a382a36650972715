"""`Permute`, and beyond it what takes knowledge of the architecture: rescaled units, and an order for each head."""

from typing import Any

import torch

from srdw_fast.attacks import Permute
from srdw_fast.attacks.graphs.probe import Probe


def _scales(count: int) -> torch.Tensor:
    """From 1/2 to 2."""
    return 2 ** (2 * torch.rand(count) - 1)


def _move(tensor: torch.Tensor, axis: int, scale: torch.Tensor, order: torch.Tensor | slice = slice(None)) -> None:
    tensor.copy_((tensor.movedim(axis, -1)[..., order] * scale).movedim(-1, axis))


@torch.no_grad()
def shuffled_resnet(model: Any) -> Any:
    def units(writers: list[tuple[Any, Any]], readers: list[Any]) -> None:
        count = writers[0][0].out_channels
        after_norm = _scales(count)
        for convolution, norm in writers:
            before_norm = _scales(count)
            _move(convolution.weight, 0, before_norm)
            norm.running_mean *= before_norm
            spread = (norm.running_var + norm.eps).sqrt() * before_norm
            norm.running_var *= before_norm**2
            norm.weight *= after_norm * (norm.running_var + norm.eps).sqrt() / spread
            norm.bias *= after_norm
        for reader in readers:
            _move(reader.weight, 1, 1 / after_norm)

    probe, model = Probe(model), Permute()(model)
    writers, readers = [(model.conv1, model.bn1)], []
    for block in (*model.layer1, *model.layer2, *model.layer3, *model.layer4):
        readers.append(block.conv1)
        if block.downsample:
            units(writers, [*readers, block.downsample[0]])
            writers, readers = [(block.downsample[0], block.downsample[1])], []
        writers.append((block.conv3, block.bn3))
        units([(block.conv1, block.bn1)], [block.conv2])
        units([(block.conv2, block.bn2)], [block.conv3])
    units(writers, [*readers, model.fc])
    probe.require_same(model, "rescaling")
    return model


@torch.no_grad()
def shuffled_gpt2(model: Any) -> Any:
    """`Permute` gives all heads of a layer one inner order; here each gets two. Weights are inputs x outputs."""
    probe, model = Probe(model), Permute()(model)
    width, heads = model.config.n_embd, model.config.n_head
    size = width // heads
    for block in model.transformer.h:
        attention = block.attn
        for norm, reader in ((block.ln_1, attention.c_attn), (block.ln_2, block.mlp.c_fc)):
            scale = _scales(width)
            norm.weight *= scale
            norm.bias *= scale
            _move(reader.weight, 0, 1 / scale)
        scores, values = (torch.cat([head * size + torch.randperm(size) for head in range(heads)]) for _ in range(2))
        by_score, by_value = _scales(width), _scales(width)
        order = torch.cat([scores, width + scores, 2 * width + values])
        for tensor in (attention.c_attn.weight, attention.c_attn.bias):
            _move(tensor, -1, torch.cat([by_score, 1 / by_score, by_value]), order)
        _move(attention.c_proj.weight, 0, 1 / by_value, values)
    probe.require_same(model, "rescaling")
    return model
