import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import srdw_fast as sf
from srdw_fast.hidden.codec import tiles, windows
from srdw_fast.hidden.codec.colour import from_bytes, to_bytes
from srdw_fast.hidden.codec.networks import Block
from srdw_fast.hidden.codec.tiles import add_tiles, add_tiles_to_pixels, fold, fold_pixels


@pytest.mark.parametrize("recipe", [sf.hidden.FAST, sf.hidden.PAPER], ids=["fast", "paper"])
def test_both_presets_have_the_papers_decoder(recipe):
    decoder = sf.hidden.Codec(recipe.architecture).decoder
    shapes = [decoder.get_parameter(name).shape for name in decoder.weight_names()]
    assert shapes == [(64, 3, 3, 3), *[(64, 64, 3, 3)] * 6, (30, 64, 3, 3), (30, 30)]
    assert sum(shape.numel() for shape in shapes[:7]) + 900 == 223_812


@given(st.integers(1, 700), st.integers(1, 700), st.integers(0, 16))
def test_windows_cover_each_pixel_once(height, width, halo):
    numbers = torch.arange(height * width).view(1, 1, height, width)
    seen = torch.zeros_like(numbers)
    for window in windows.windows(numbers.shape, halo):
        assert torch.equal(numbers[window.source][window.inner], numbers[window.target])
        assert max(numbers[window.source].shape) <= windows.SIDE + 2 * halo
        seen[window.target] += 1
    assert (seen == 1).all()


def test_windows_change_nothing_in_the_papers_networks(paper_codec, monkeypatch):
    monkeypatch.setattr(windows, "SIDE", 16)
    pixels, message, grey = (
        torch.randint(256, (1, 3, 37, 41), dtype=torch.uint8),
        torch.ones(1, 30),
        torch.tensor([False]),
    )
    whole = to_bytes(paper_codec.encoder(from_bytes(pixels), message, grey).detach())
    assert (paper_codec.encoder.mark(pixels, message, grey).int() - whole).abs().float().mean() < 0.01
    torch.testing.assert_close(paper_codec.decoder.read(pixels), paper_codec.decoder(from_bytes(pixels)))


def test_windows_leave_no_seams_in_a_tiled_mark():
    pixels = (128 + torch.randn(1, 3, 301, 523) * torch.linspace(0, 25, 523)).clamp(0, 255).byte()
    tile = 0.04 * torch.randn(1, 3, 16, 16)
    marked = add_tiles_to_pixels(pixels, tile)
    assert (marked.int() - to_bytes(add_tiles(from_bytes(pixels), tile))).abs().float().mean() < 0.01
    assert F.cosine_similarity(fold_pixels(marked).flatten(), fold(from_bytes(marked)).flatten(), 0) > 0.995


@pytest.mark.parametrize("shape", [(1, 16, 16), (3, 17, 21), (2, 45, 260), (1, 257, 35), (1, 530, 523)])
def test_the_pixel_kernels_agree_with_torch(device, shape):
    count, height, width = shape
    noise = torch.randn(count, 3, height, width) * torch.linspace(0, 90, width)
    pixels = (torch.linspace(0, 255, height)[:, None] + noise).clamp(0, 255).byte().to(device)
    tile = 0.04 * torch.randn(count, 3, 16, 16, device=device)
    error = (add_tiles_to_pixels(pixels, tile).int() - tiles._add_in_windows(pixels, tile)).abs()
    assert error.max() <= 1 and error.float().mean() < 0.002
    torch.testing.assert_close(fold_pixels(pixels), tiles._fold_in_windows(pixels), atol=1e-3, rtol=0)


def test_wrapping_is_circular_padding_forwards_and_backwards():
    block = Block(2, 3, wrap=True).eval()
    features = torch.randn(2, 2, 5, 6, requires_grad=True)
    ours, expected = block(features), block.norm(block.conv(F.pad(features, [1] * 4, mode="circular"))).relu()
    torch.testing.assert_close(ours, expected)
    upstream = torch.randn_like(ours)
    torch.testing.assert_close(*(torch.autograd.grad(output, features, upstream) for output in (ours, expected)))


def test_the_tiled_decoder_ignores_where_the_tile_starts(codec):
    tile = torch.randn(1, 3, 16, 16)
    scores = codec.decoder.read_tiles(torch.cat([tile, tile.roll((5, 11), (2, 3))]))
    torch.testing.assert_close(scores[0], scores[1], atol=1e-3, rtol=0)
