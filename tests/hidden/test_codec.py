import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

import srdw_fast as sf
from srdw_fast.hidden.evaluation import through_file
from srdw_fast.hidden.images import find_images, load_square, open_image, save_image
from srdw_fast.hidden.training.synthetic import generate_image

BITS = "011010011001011010010110011010"


def psnr(first, second):
    return 10 * np.log10(255**2 / np.mean((np.asarray(first, float) - np.asarray(second)) ** 2))


def test_the_shipped_model_meets_its_targets_on_photos(codec, data_dir):
    covers = [load_square(path, 128) for path in find_images(data_dir / "photos/val")]
    result = sf.hidden.evaluate(codec, covers)
    targets = {"clean": 99.9, "dropout": 99, "cropout": 99, "crop": 97, "blur": 98, "jpeg": 85}
    assert result.luma_psnr >= 33.55
    assert {name: value for name, value in result.accuracy.items() if value < targets[name]} == {}


@given(
    st.text("01", min_size=30, max_size=30), st.integers(48, 300), st.integers(48, 300), st.sampled_from(["RGB", "L"])
)
def test_any_message_comes_back_at_any_size(codec, picture, bits, width, height, mode):
    marked = codec.embed(picture.resize((width, height)).convert(mode), bits)
    assert (marked.size, marked.mode, codec.extract(marked)) == ((width, height), mode, bits)


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("colour", ["white", "black", "red"])
def test_flat_and_clipped_images_carry_a_mark(codec, mode, colour):
    assert codec.extract(codec.embed(Image.new(mode, (64, 64), colour), BITS)) == BITS


def test_a_second_try_marks_pure_noise_at_the_same_strength(codec):
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(96, 96, 3), dtype=np.uint8))
    assert codec.extract(codec.embed_all([noise], [BITS], check=False)[0]) != BITS
    with torch.inference_mode():
        marked = codec.embed(noise, BITS)
    assert codec.extract(marked) == BITS and psnr(marked, noise) > 34.8


def test_strength_follows_the_setting_and_else_the_size(codec, picture):
    picture = picture.point(lambda level: 40 + level * 2 // 3)
    assert psnr(codec.embed(picture, BITS), picture) == pytest.approx(35, abs=0.3)
    assert psnr(codec.embed(picture, BITS, psnr=42), picture) == pytest.approx(42, abs=0.3)
    large = picture.resize((512, 512))
    assert psnr(codec.embed(large, BITS), large) == pytest.approx(37, abs=0.3)


@pytest.mark.parametrize("scale", [0.6, 0.83, 1.3, 2])
def test_a_resized_mark_is_found(codec, scale):
    marked = codec.embed(generate_image(10**6 + 1, 300), BITS).resize((round(300 * scale),) * 2)
    reading = codec.read(marked)
    assert reading.bits == BITS and reading.scale == pytest.approx(scale, rel=0.01)
    assert codec.read(marked, find_scale=False).bits != BITS


def test_a_number_survives_jpeg_and_unmarked_images_have_none(codec, picture):
    assert codec.read(through_file(codec.embed_number(picture, 4242), "JPEG", quality=75)).number() == 4242
    assert {reading.number() for reading in codec.read_all([picture, Image.new("RGB", (64, 64))])} == {None}


@pytest.mark.parametrize(("mode", "result"), [("RGBA", "RGBA"), ("LA", "LA"), ("P", "RGB"), ("CMYK", "RGB")])
def test_modes_and_alpha(codec, picture, mode, result):
    image = picture.convert(mode, dither=Image.Dither.NONE)
    if "A" in mode:
        image.putalpha(Image.linear_gradient("L").resize(image.size))
    before = image.tobytes()
    marked = codec.embed(image, BITS)
    assert (marked.mode, codec.extract(marked), image.tobytes()) == (result, BITS, before)
    if "A" in mode:
        assert marked.getchannel("A").tobytes() == image.getchannel("A").tobytes()


def test_a_sideways_photo_is_marked_upright_and_keeps_its_other_tags(codec, picture, tmp_path):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Artist: "Ada"})
    picture.crop((0, 0, 128, 96)).save(tmp_path / "in.jpg", exif=exif, icc_profile=b"profile")
    photo = open_image(tmp_path / "in.jpg")
    save_image(codec.embed(photo, BITS), tmp_path / "out.jpg")
    marked = open_image(tmp_path / "out.jpg")
    assert psnr(marked, ImageOps.exif_transpose(photo)) > 33
    assert (dict(marked.getexif()), marked.info["icc_profile"]) == ({ExifTags.Base.Artist: "Ada"}, b"profile")
    marked.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    assert codec.extract(marked) == codec.extract(open_image(tmp_path / "turned.png")) == BITS


def test_a_batch_of_mixed_images_keeps_its_order(codec, picture):
    images = [picture, picture.resize((90, 70)), picture.convert("L"), picture]
    messages = [BITS, BITS[::-1], "0" * 30, "1" * 30]
    assert [reading.bits for reading in codec.read_all(codec.embed_all(images, messages))] == messages
    assert codec.embed_all([], []) == codec.read_all([]) == []


def test_the_training_mode_is_set_aside_and_restored(codec, picture):
    before = {name: tensor.clone() for name, tensor in codec.train().state_dict().items()}
    assert codec.extract(codec.embed(picture, BITS)) == BITS
    assert all(module.training for module in codec.modules())
    torch.testing.assert_close(dict(codec.state_dict()), before, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("image", "bits", "strength", "cause"),
    [
        (Image.new("RGB", (32, 32)), "01", None, "exactly 30 bits"),
        (Image.new("RGB", (32, 32)), "2" * 30, None, "0 and 1"),
        (Image.new("RGB", (32, 32)), BITS, float("nan"), "PSNR"),
        (Image.new("RGB", (15, 99)), BITS, None, "16 x 16"),
        (Image.new("I;16", (32, 32)), BITS, None, "8-bit"),
        ("photo.jpg", BITS, None, "PIL image"),
    ],
)
def test_bad_input_names_its_cause(codec, image, bits, strength, cause):
    with pytest.raises(sf.InputError, match=cause):
        codec.embed(image, bits, psnr=strength)


@given(st.sampled_from(["PNG", "JPEG", "WEBP", "BMP"]), st.integers(0, 400), st.binary(max_size=4), st.booleans())
def test_a_damaged_image_file_opens_or_is_refused(picture, tmp_path, kind, position, junk, cut):
    path = tmp_path / "image"
    picture.resize((24, 24)).save(path, kind)
    data = path.read_bytes()
    path.write_bytes(data[:position] + junk + (b"" if cut else data[position + len(junk) :]))
    try:
        assert open_image(path).width > 0
    except sf.InputError as error:
        assert str(path) in str(error)


@pytest.mark.gpu
def test_a_gpu_and_a_cpu_read_each_others_marks(codec, picture):
    gpu = sf.hidden.load().to("cuda")
    assert codec.extract(gpu.embed(picture, BITS)) == gpu.extract(codec.embed(picture, BITS)) == BITS


@pytest.mark.parametrize("side", [16, 20, 24])
def test_a_tiny_image_reads_back_or_is_refused(codec, side):
    noise = Image.fromarray(np.random.default_rng(0).integers(96, 160, (side, side, 3), np.uint8))
    assert codec.extract(codec.embed(noise, BITS)) == BITS
    with pytest.raises(sf.InputError, match="too small or too noisy"):
        codec.embed(noise, BITS, psnr=55)


def test_files_with_camera_tiff_or_broken_exif(codec, tmp_path):
    image, exif = Image.new("RGB", (96, 96), "grey"), Image.Exif()
    exif[ExifTags.Base.Copyright] = "(c) Me"
    image.save(tmp_path / "scan.tif", exif=exif)
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = "2020:01:02 03:04:05"
    image.save(tmp_path / "camera.jpg", exif=exif)
    for suffix in ("png", "jpg", "webp"):
        image.save(tmp_path / f"broken.{suffix}", exif=b"Exif\0\0garbagegarbage")
    files = {str(path): f"{path}.tif" for path in sorted(tmp_path.iterdir())}
    assert [outcome.reading.bits for outcome in sf.hidden.embed_files(codec, files, BITS)] == [BITS] * 5
    for name in ("scan.tif.tif", "camera.jpg.tif"):
        assert open_image(tmp_path / name).getexif()[ExifTags.Base.Copyright] == "(c) Me"
