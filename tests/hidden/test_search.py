import numpy as np
import pytest
from PIL import Image, ImageDraw

from srdw_fast.hidden.evaluation import through_file
from srdw_fast.hidden.training.synthetic import generate_image


def blobs(side, seed=0):
    noise = np.random.default_rng(seed).integers(0, 255, (side // 16, side // 16, 3), np.uint8)
    return Image.fromarray(noise).resize((side, side), Image.Resampling.BICUBIC)


def screenshot(image, scale, place):
    page = Image.new("RGB", (800, 480), "white")
    ImageDraw.Draw(page).text((250, 10), ("Some words beside a picture. " * 4 + "\n") * 18)
    page.paste(image.resize((round(image.width * scale),) * 2), place)
    return page


def test_every_number_is_read_at_half_size(codec):
    cover, numbers = generate_image(10**6 + 1, 256), [16, 17, 19, 20, 27, 34, *range(1000, 65536, 6007)]
    halves = [codec.embed_number(cover, number).resize((128, 128), Image.Resampling.LANCZOS) for number in numbers]
    assert [reading.number() for reading in codec.read_all(halves)] == numbers


@pytest.mark.parametrize("scale", [0.8, 1, 1.25])
@pytest.mark.parametrize("place", [(21, 37), (610, 301)])
def test_a_small_picture_is_found_on_a_page(codec, picture, scale, place):
    reading = codec.read(screenshot(codec.embed_number(picture, 19), scale, place))
    assert (reading.number(), reading.scale) == (19, pytest.approx(scale, rel=0.01))


@pytest.mark.parametrize("backdrop", ["white", "black", "#f0f0f0"])
def test_an_object_is_not_drowned_by_its_backdrop(codec, backdrop):
    mask = Image.new("L", (384, 384))
    ImageDraw.Draw(mask).ellipse((40, 150, 200, 310), 255)
    marked = codec.embed_number(Image.composite(blobs(384), Image.new("RGB", mask.size, backdrop), mask), 17)
    assert codec.read(through_file(marked, "JPEG", quality=80)).number() == 17


def test_the_search_never_consults_the_check(codec, monkeypatch):
    """So it guesses at the check once, and the chance of a false number stays 1 in 2**14."""
    pages = [screenshot(blobs(128, seed), 1.25, (30, 40)) for seed in range(6)]
    with monkeypatch.context() as patch:
        patch.delattr("srdw_fast.hidden.codec.payload._check")
        readings = codec.read_all(pages)
    assert {reading.number() for reading in readings} == {None}
