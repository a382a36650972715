"""HiDDeN's codec, noise and training on a GPU."""

from dataclasses import replace

import pytest
import torch
from PIL import Image

import srdw_fast as sf
from srdw_fast.hidden import FAST, PAPER, noise
from srdw_fast.hidden.training.synthetic import generate_image

pytestmark = pytest.mark.gpu

BITS = "011010011001011010010110011010"
LAYERS = [
    *(noise.Dropout(), noise.Cropout(), noise.Crop(), noise.Blur(), noise.GaussianNoise()),
    *(noise.Resize(restore=True), noise.JpegMask(), noise.JpegDrop(), noise.Jpeg(shift=True)),
]


@pytest.fixture
def codec(gpu):
    return sf.hidden.load().to(gpu)


@pytest.fixture(scope="module")
def picture():
    return generate_image(1, 128)


def test_a_resized_picture_and_a_tiny_one_are_read(codec, picture):
    assert codec.extract(codec.embed(picture, BITS).resize((100, 100))) == BITS
    assert codec.extract(codec.embed(picture.resize((32, 32)), BITS)) == BITS


def test_the_cpu_reads_a_batch_of_mixed_modes_and_sizes(codec, picture):
    pictures = [picture, picture.convert("RGBA"), picture.convert("L").resize((70, 90))]
    marked, on_cpu = codec.embed_all(pictures, [BITS] * 3), sf.hidden.load()
    assert [(one.mode, one.size) for one in marked] == [(one.mode, one.size) for one in pictures]
    assert [on_cpu.extract(one) for one in marked] == [BITS] * 3


def test_files_are_marked(codec, picture, tmp_path):
    picture.save(plain := tmp_path / "plain.png")
    (outcome,) = sf.hidden.embed_files(codec, {str(plain): str(tmp_path / "marked.png")}, BITS)
    with Image.open(tmp_path / "marked.png") as marked:
        assert outcome.reading.bits == sf.hidden.load().extract(marked) == BITS


def test_a_codec_protected_on_a_gpu_is_intact_on_the_cpu(codec, picture, key, tmp_path):
    sf.hidden.protect(codec, key, "Acme")
    marked = codec.embed(picture, BITS)
    sf.hidden.save(codec, path := tmp_path / "codec.safetensors")
    assert sf.hidden.verify(codec, key, marked).model.intact
    assert sf.hidden.verify(sf.hidden.load(path), key, marked).model.intact


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: type(layer).__name__)
def test_a_gradient_passes_each_noise_layer(layer, gpu):
    marked, cover = torch.rand(2, 2, 3, 40, 40, device=gpu)
    noisy = layer(marked.requires_grad_(), cover)
    noisy.square().sum().backward()
    assert noisy.device == gpu and marked.grad.isfinite().all() and marked.grad.any()


@pytest.mark.parametrize(("preset", "batch"), [(FAST, 8), (PAPER, 2)], ids=["fast", "paper"])
def test_training_resumes_after_an_interruption(preset, batch, key, gpu, tmp_path):
    images, recipe = sf.hidden.TrainingImages.generated(12), replace(preset, steps=6, batch=batch, patch=32)
    images, seen = replace(images, validation=[images.validation[0].resize((96, 96))]), []
    mark = sf.hidden.UchidaMark(key, "0101")
    options = {"checkpoint": tmp_path / "run", "validate_every": 3, "device": gpu, "regulariser": mark}

    def interrupt(validation):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sf.hidden.train(images, recipe, on_validation=interrupt, **options)
    codec = sf.hidden.train(images, recipe, on_validation=seen.append, **options)
    assert [validation.step for validation in seen] == [6]
    assert codec.device == gpu and all(weight.isfinite().all() for weight in codec.parameters())


def test_the_keyed_model_marks_searches_and_trains(codec, picture, key, gpu):
    marked = codec.embed_number(picture.resize((256, 256)), 2**31, key=key)
    assert codec.read(marked.resize((200, 200)), key=key).number() == 2**31
    recipe = replace(sf.hidden.KEYED, steps=2, batch=6)
    trained = sf.hidden.train(sf.hidden.TrainingImages.generated(4), recipe, device=gpu)
    assert trained.device == gpu and all(weight.isfinite().all() for weight in trained.parameters())
