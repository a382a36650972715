import math

import pytest
import torch
import torch.nn.functional as F

from srdw_fast.hidden import losses, noise
from srdw_fast.hidden.codec.colour import LEVEL, from_bytes, psnr, quantise, to_bytes, to_ycbcr
from srdw_fast.hidden.codec.filters import box_blur, gaussian_blur
from srdw_fast.hidden.evaluation import through_file
from srdw_fast.hidden.images import to_pixels
from srdw_fast.hidden.training.jpeg import quantisation_tables

LAYERS = [
    noise.Identity(),
    noise.Dropout(),
    noise.Cropout(),
    noise.Crop((0.2, 0.3)),
    noise.Blur(),
    noise.GaussianNoise(),
    noise.Resize(),
    noise.Resize(restore=True),
    noise.JpegMask(),
    noise.JpegDrop(),
    noise.Jpeg(),
    noise.Jpeg(shift=True),
]


@pytest.mark.parametrize("layer", LAYERS, ids=repr)
def test_every_layer_passes_a_gradient_at_an_odd_size(layer):
    marked = (torch.rand(2, 3, 37, 50) * 2 - 1).requires_grad_()
    layer(marked, torch.zeros_like(marked)).square().sum().backward()
    assert marked.grad.isfinite().all() and marked.grad.abs().sum() > 0


@pytest.mark.parametrize("layer", [noise.Dropout(), noise.Cropout()], ids=repr)
def test_three_tenths_of_the_mark_are_kept(layer):
    mixed = layer(torch.ones(2, 3, 128, 128), torch.zeros(2, 3, 128, 128))
    assert mixed.mean().item() == pytest.approx(0.3, abs=0.01)
    assert torch.equal(mixed[:, 0], mixed[:, 2])


def test_crop_and_noise_have_their_stated_sizes():
    images = torch.zeros(1, 3, 128, 128)
    assert noise.Crop()(images, images).shape == (1, 3, 24, 24)
    assert noise.GaussianNoise((5, 5))(images, images).std().item() == pytest.approx(5 * LEVEL, rel=0.02)


@pytest.mark.parametrize("quality", [20, 50, 80])
def test_quantised_jpeg_is_far_nearer_to_libjpeg_than_to_its_input(picture, quality):
    picture = picture.crop((3, 5, 115, 101))
    original, real = from_bytes(to_pixels([picture, through_file(picture, "JPEG", quality=quality)])).split(1)
    ours = quantise(noise.Jpeg((quality, quality))(original, original))
    assert psnr(ours - real) > psnr(original - real) + 8


@pytest.mark.parametrize(
    ("frequency", "colour", "kept"),
    [(4, [1, 1, 1], 1), (5, [1, 1, 1], 0), (2, [0.114, 0, -0.299], 1), (3, [0.114, 0, -0.299], 0)],
)
def test_jpeg_mask_keeps_five_luma_and_three_chroma_frequencies(frequency, colour, kept):
    wave = torch.cos((2 * torch.arange(16) + 1) * frequency * math.pi / 16).expand(1, 1, 16, 16)
    image = wave * torch.tensor(colour).view(1, 3, 1, 1)
    torch.testing.assert_close(noise.JpegMask()(image, image), image * kept, atol=1e-4, rtol=0)


def test_jpeg_drop_keeps_block_means_and_drops_in_step_with_the_tables():
    images = torch.randn(4, 3, 32, 32)
    dropped = noise.JpegDrop()(images, images)
    torch.testing.assert_close(F.avg_pool2d(dropped, 8), F.avg_pool2d(images, 8))
    steps = quantisation_tables(50)
    kept = to_ycbcr(dropped).var((0, 2, 3)) / to_ycbcr(images).var((0, 2, 3))
    torch.testing.assert_close(kept, 1 - steps.mean((1, 2))[[0, 1, 1]] / steps.max(), atol=0.04, rtol=0)


def test_blurs_match_their_definitions():
    images = torch.randn(1, 2, 7, 9, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(box_blur(images), F.avg_pool2d(images, 5, 1, 2, count_include_pad=False))
    assert torch.autograd.gradcheck(box_blur, images)
    impulse = F.pad(torch.ones(1, 1, 1, 1), [20] * 4)
    spread = gaussian_blur(impulse, 2, 10).sum(2).flatten()
    assert (spread @ (torch.arange(41.0) - 20).square()).item() == pytest.approx(4, rel=1e-3)


def test_every_byte_survives_the_networks_range():
    pixels = torch.arange(256, dtype=torch.uint8).view(1, 1, 16, 16)
    assert torch.equal(to_bytes(quantise(from_bytes(pixels) + 0.4 * LEVEL)), pixels)


def test_losses_have_the_papers_values():
    assert losses.image_loss(torch.zeros(1, 3, 2, 2), torch.full((1, 3, 2, 2), 0.5)) == 0.25
    assert losses.message_loss(torch.tensor([[0.5, 0.5]]), torch.tensor([[1.0, 0.0]])) == 0.5
    cover, marked = torch.tensor([0.2]), torch.tensor([0.9])
    assert losses.generator_loss(marked.logit()).item() == pytest.approx(-math.log(0.1))
    assert losses.adversary_loss(cover.logit(), marked.logit()).item() == pytest.approx(-math.log(0.8 * 0.9))
