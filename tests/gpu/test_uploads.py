from dataclasses import replace

import pretend_gpu
import pytest
import torch

from srdw_fast.hidden.codec import colour
from srdw_fast.hidden.codec.model import Codec
from srdw_fast.hidden.training import jpeg
from srdw_fast.hidden.training.recipes import FAST, PAPER
from srdw_fast.hidden.training.trainer import Trainer


def forget_constants():
    colour._matrices.cache_clear()
    jpeg.tables_on.cache_clear()


@pytest.mark.gpu
@pytest.mark.skipif(not pretend_gpu.installed(), reason="only the pretend GPU counts transfers")
@pytest.mark.parametrize("preset", [FAST, PAPER], ids=["fast", "paper"])
def test_training_never_waits_for_the_gpu_after_its_first_step(preset):
    forget_constants()
    layers = [layer for group in preset.noise for layer in group]
    recipe = replace(preset, batch=len(layers), patch=16, noise=(tuple(layers[:1]),))
    images = torch.randint(256, (4, 3, 128, 128), dtype=torch.uint8)
    trainer = Trainer(Codec(recipe.architecture).to("cuda"), recipe, images, False, None)
    trainer.step()
    before = pretend_gpu.counts.copy()
    trainer.recipe = replace(recipe, noise=tuple((layer,) for layer in layers))  # Each of the others is new.
    trainer.step(), trainer.step()
    since = pretend_gpu.counts - before
    assert since["torch op"] and (since["upload"], since["download"], since["wait"]) == (0, 0, 0), pretend_gpu.sites


def test_constants_first_used_in_inference_serve_training():
    forget_constants()
    images = torch.rand(1, 3, 16, 16, requires_grad=True)
    with torch.inference_mode():
        jpeg.jpeg_quantise(images, 50)
    jpeg.jpeg_quantise(images, 50).sum().backward()
    assert images.grad.any()


def test_an_export_leaves_no_constant_behind():
    class Luma(torch.nn.Module):
        def forward(self, images):
            return colour.luma(images)

    forget_constants()
    images = torch.ones(1, 3, 2, 2)
    torch.export.export(Luma(), (images,), strict=False)
    assert colour.luma(images).flatten().tolist() == pytest.approx([1] * 4)
