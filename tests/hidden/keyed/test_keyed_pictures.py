from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageOps

import srdw_fast as sf
from srdw_fast.hidden import KEYED, noise
from srdw_fast.hidden.codec.colour import from_bytes
from srdw_fast.hidden.evaluation import through_file
from srdw_fast.hidden.keyed import pattern
from srdw_fast.hidden.training.keyed import keyed_loss
from srdw_fast.hidden.training.synthetic import generate_image

NUMBER = 4_000_000_017
BICUBIC = Image.Resampling.BICUBIC
VECTORS = Path(__file__).parents[2] / "vectors" / "keyed-image"


@pytest.fixture(scope="module")
def codec():
    return sf.hidden.load()


@pytest.fixture(scope="module")
def cover():
    return generate_image(10**6, 256).resize((576, 512), BICUBIC)


@pytest.fixture(scope="module")
def marked(codec, cover, key):
    return codec.embed_number(cover, NUMBER, key=key)


def psnr(first, second):
    return 10 * np.log10(255**2 / np.square(np.asarray(first, float) - np.asarray(second)).mean())


def on_a_page(image):
    page = Image.new("RGB", (900, 600), "white")
    ImageDraw.Draw(page).text((10, 10), ("Some words beside a picture. " * 7 + "\n") * 40, "black")
    page.paste(image.resize((403, 358)), (470, 201))
    return page


def stretched_and_turned(image):
    return image.resize((700, 450)).rotate(-20, BICUBIC)


@pytest.mark.parametrize(
    ("edit", "scale", "angle", "mirrored", "stretch"),
    [
        (lambda image: image.convert("L"), 1, 0, False, 1),
        (lambda image: ImageOps.mirror(image).rotate(117, BICUBIC), 1, 117, True, 1),
        (lambda image: image.resize((230, 205)), 0.4, 0, False, 1),
        (lambda image: image.crop((201, 93, 489, 349)).resize((576, 512)), 2, 0, False, 1),
        (stretched_and_turned, 1.033, -20, False, 1.383),
        (on_a_page, 0.7, 0, False, 1),
    ],
    ids=["grey", "mirrored and turned", "small", "cropped and enlarged", "stretched and turned", "screenshot"],
)
def test_the_number_and_the_geometry_are_found(codec, marked, key, edit, scale, angle, mirrored, stretch):
    reading = codec.read(through_file(edit(marked), "JPEG", quality=70), key=key)
    assert (reading.number(), reading.mirrored) == (NUMBER, mirrored)
    assert (reading.scale, reading.stretch) == pytest.approx((scale, stretch), rel=0.01)
    assert reading.angle == pytest.approx(angle, abs=0.3)


def test_only_the_key_reads_it_and_the_search_never_consults_the_check(codec, cover, marked, key, monkeypatch):
    box = (0, 0, 256, 256)
    with monkeypatch.context() as patch:
        patch.delattr("srdw_fast.hidden.codec.payload._check")
        right = codec.read(ImageOps.mirror(marked.crop(box)), key=key)
        others = [codec.read(marked.crop(box), key=sf.Key(bytes([1] * 32))), codec.read(cover.crop(box), key=key)]
    assert right.number() == NUMBER
    assert [reading.number() for reading in (*others, codec.read(marked))] == [None] * 3


def test_the_mark_is_at_42_db_or_fainter_and_faintest_where_the_picture_is_calm(codec, key):
    pixels = np.full((512, 512), 128, np.uint8)
    pixels[256:] = np.random.default_rng(0).normal(128, 25, (256, 512))
    cover = Image.fromarray(pixels)
    marked = codec.embed_number(cover, 0, key=key)
    assert marked.mode == "L" and 42 <= psnr(cover, marked) < 43
    assert psnr(pixels[:256], np.asarray(marked)[:256]) > 48
    assert psnr(cover, codec.embed_number(cover, 0, key=key, psnr=45)) == pytest.approx(45.1, abs=0.2)


@pytest.mark.parametrize("colour", ["white", "black"])
def test_a_blank_picture_has_no_number_until_it_is_given_one(codec, key, colour):
    blank = Image.new("RGBA", (90, 70), colour)
    assert codec.read(blank, key=key).number() is None
    assert codec.read(codec.embed_number(blank, 5, key=key), key=key).number() == 5


def test_a_large_pictures_mark_grows_with_it(codec, cover, key):
    large = codec.embed_number(cover.convert("L").resize((2001, 1503)), 7, key=key)
    assert pattern.zoom_for(*large.size) == 2
    assert codec.read(large, key=key, find_scale=False).number() == 7
    assert codec.read(through_file(large.resize((400, 300)), "JPEG", quality=70), key=key).number() == 7


def test_a_marked_picture_is_not_given_a_second_number(codec, cover, marked, key, tmp_path):
    """After handling, it would often read as the first."""
    with pytest.raises(sf.InputError, match=f"already holds the number {NUMBER}"):
        codec.embed_number(through_file(marked, "JPEG", quality=70), 0, key=key)
    assert codec.read(codec.embed_number(marked, NUMBER, key=key), key=key).number() == NUMBER
    marked.save(tmp_path / "marked.jpg"), cover.save(tmp_path / "cover.jpg")
    files = {tmp_path / name: tmp_path / "out" / name for name in ("marked.jpg", "cover.jpg")}
    refused, done = sf.hidden.embed_files(codec, files, codec.pack(0, key=key), key=key)
    assert "marked.jpg: this image already holds" in refused.error and done.reading.number() == 0
    assert list((tmp_path / "out").iterdir()) == [done.path]


def test_mistakes_are_named(codec, cover, key):
    noisy = Image.fromarray(np.random.default_rng(0).integers(256, size=(16, 20), dtype=np.uint8))
    for cause, call in {
        "0 to 4294967295": lambda: codec.embed_number(cover, 2**32, key=key),
        "key must be a Key": lambda: codec.read(cover, key="owner.key"),
        "give the owner's key": lambda: sf.hidden.load(keyed=True).embed_number(cover, 1),
        "only with a keyed model": lambda: codec.embed_number(cover, 1, key=key, validation=5),
        "too small or too noisy": lambda: codec.embed_number(noisy, 1, key=key),
        "cannot train on Chain": lambda: replace(KEYED, noise=((noise.Chain(noise.Crop(), noise.Jpeg()),),)),
        "carries 64 bits": lambda: replace(KEYED.architecture, bits=32),
    }.items():
        with pytest.raises(sf.InputError, match=cause):
            call()


@pytest.mark.filterwarnings("ignore::srdw_fast.ReceiptRequiredWarning")
def test_the_keyed_model_is_protected_like_the_other(cover, marked, key):
    codec = sf.hidden.load(keyed=True)
    protection = sf.hidden.protect(codec, key, "Acme")
    paired = codec.embed_number(cover, NUMBER, key=key, validation=protection.validation)
    result = sf.hidden.verify(codec, key, ImageOps.mirror(paired))
    assert (result.intact, result.message, result.number) == (True, "Acme", NUMBER)
    assert not sf.hidden.verify(codec, key, marked).belong_together

    weight = codec.decoder.survey.weight.detach()
    weight.view(torch.int32)[0, 0, 0, 0] ^= 1
    assert [(block.number, block.start) for block in sf.hidden.verify(codec, key).tampered] == [(11, 0)]
    weight.view(torch.int32)[0, 0, 0, 0] ^= 1
    sf.restore(codec, key, protection.receipt)
    torch.testing.assert_close(codec.state_dict(), sf.hidden.load(keyed=True).state_dict(), atol=0, rtol=0)


def test_the_frozen_picture_is_still_read(codec, key):
    with Image.open(VECTORS / "turned.jpg") as image:
        assert codec.read(image, key=key).number() == NUMBER


@pytest.mark.slow
def test_training_lifts_the_mark_further_out_of_the_noise(tmp_path):
    images, layers = sf.hidden.TrainingImages.generated(12), [noise.Chain(noise.Resize(), noise.Jpeg())] * 3
    trained = sf.hidden.train(images, replace(KEYED, steps=40, batch=6), device="cpu")
    sf.hidden.save(trained, tmp_path / "model")

    def loss(codec):
        torch.manual_seed(0)
        return keyed_loss(codec.encoder, codec.decoder, from_bytes(images.training), layers, 42).item()

    assert loss(sf.hidden.load(tmp_path / "model", keyed=True)) < loss(sf.hidden.Codec(KEYED.architecture)) - 0.03
