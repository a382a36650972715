"""Permutes and rescales every hidden unit that can be, and checks that the outputs stay the same."""

from typing import Any

import torch


def _scales(count: int) -> torch.Tensor:
    """From 1/2 to 2."""
    return 2 ** (2 * torch.rand(count) - 1)


def _move(tensor: torch.Tensor, axis: int, order: torch.Tensor, scale: torch.Tensor | float = 1.0) -> None:
    tensor.copy_((tensor.movedim(axis, -1)[..., order] * scale).movedim(-1, axis))


def _check(before: torch.Tensor, after: torch.Tensor) -> None:
    if (after - before).norm() > 1e-2 * before.norm():
        raise RuntimeError("the shuffle changed the outputs")


@torch.no_grad()
def shuffled_resnet(model: Any) -> Any:
    def units(writers: list[tuple[Any, Any]], readers: list[Any]) -> None:
        count = writers[0][0].out_channels
        order, after_norm = torch.randperm(count), _scales(count)
        for convolution, norm in writers:
            before_norm = _scales(count)
            _move(convolution.weight, 0, order, before_norm)
            _move(norm.running_mean, 0, order, before_norm)
            spread = (norm.running_var[order] + norm.eps).sqrt() * before_norm
            _move(norm.running_var, 0, order, before_norm**2)
            _move(norm.weight, 0, order, after_norm * (norm.running_var + norm.eps).sqrt() / spread)
            _move(norm.bias, 0, order, after_norm)
        for reader in readers:
            _move(reader.weight, 1, order, 1 / after_norm)

    images = torch.randn(2, 3, 64, 64)
    before, writers, readers = model(images), [(model.conv1, model.bn1)], []
    for block in (*model.layer1, *model.layer2, *model.layer3, *model.layer4):
        readers.append(block.conv1)
        if block.downsample:
            units(writers, [*readers, block.downsample[0]])
            writers, readers = [(block.downsample[0], block.downsample[1])], []
        writers.append((block.conv3, block.bn3))
        units([(block.conv1, block.bn1)], [block.conv2])
        units([(block.conv2, block.bn2)], [block.conv3])
    units(writers, [*readers, model.fc])
    _check(before, model(images))
    return model


@torch.no_grad()
def shuffled_gpt2(model: Any) -> Any:
    """The residual stream, the heads, the units inside each head and the MLPs' units. Weights are inputs x outputs."""
    tokens, body, width, heads = torch.arange(32)[None], model.transformer, model.config.n_embd, model.config.n_head
    before, stream, size = model(tokens).logits, torch.randperm(width), width // heads
    for tensor in (body.wte.weight, body.wpe.weight, body.ln_f.weight, body.ln_f.bias):
        _move(tensor, -1, stream)
    for block in body.h:
        attention, mlp = block.attn, block.mlp
        for norm, reader, writer in (
            (block.ln_1, attention.c_attn, attention.c_proj),
            (block.ln_2, mlp.c_fc, mlp.c_proj),
        ):
            scale = _scales(width)
            for tensor in (norm.weight, norm.bias):
                _move(tensor, 0, stream, scale)
            _move(reader.weight, 0, stream, 1 / scale)
            for tensor in (writer.weight, writer.bias):
                _move(tensor, -1, stream)
        order = torch.randperm(heads)
        scores, values = (torch.cat([head * size + torch.randperm(size) for head in order]) for _ in range(2))
        by_score, by_value, hidden = _scales(width), _scales(width), torch.randperm(4 * width)
        for tensor in (attention.c_attn.weight, attention.c_attn.bias):
            _move(
                tensor,
                -1,
                torch.cat([scores, width + scores, 2 * width + values]),
                torch.cat([by_score, 1 / by_score, by_value]),
            )
        _move(attention.c_proj.weight, 0, values, 1 / by_value)
        for tensor, axis in ((mlp.c_fc.weight, 1), (mlp.c_fc.bias, 0), (mlp.c_proj.weight, 0)):
            _move(tensor, axis, hidden)
    _check(before, model(tokens).logits)
    return model
