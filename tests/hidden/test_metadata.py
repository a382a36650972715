import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, IptcImagePlugin, PngImagePlugin, TiffImagePlugin

import srdw_fast as sf
from srdw_fast.hidden.images import open_image

BITS = "011010011001011010010110011010"
XMP = "<x:xmpmeta xmlns:x='adobe:ns:meta/'>© Ada</x:xmpmeta>".encode()
IPTC = b"\x1c\x02\x74\x00\x07(c) Ada"
CHROMATICITY = (0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)


def segment(marker, data):
    return bytes([0xFF, marker]) + (len(data) + 2).to_bytes(2) + data


def mark(codec, source, name):
    (outcome,) = sf.hidden.embed_files(codec, {source: source.with_name(name)}, BITS)
    assert outcome.reading.bits == BITS
    return open_image(outcome.path), set(outcome.dropped)


@pytest.fixture
def photo(picture, tmp_path):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Copyright: "(c) Ada", ExifTags.Base.Orientation: 6})
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = "2020:01:02 03:04:05"
    extra = segment(0xED, b"Photoshop 3.0\08BIM\4\4\0\0" + len(IPTC).to_bytes(4) + IPTC)
    picture.save(tmp_path / "in.jpg", exif=exif, xmp=XMP, comment="é", icc_profile=b"icc", dpi=(300, 300), extra=extra)
    return tmp_path / "in.jpg"


@pytest.mark.parametrize(
    ("suffix", "lost"),
    [
        ("jpg", set()),
        ("png", {"IPTC"}),
        ("tif", {"comment"}),
        ("webp", {"IPTC", "comment", "resolution"}),
        ("avif", {"IPTC", "comment", "resolution"}),
        ("heic", {"IPTC", "comment", "resolution"}),
        ("gif", {"IPTC", "EXIF", "XMP", "colour profile", "resolution"}),
    ],
)
def test_metadata_is_kept_or_named(codec, photo, suffix, lost):
    if suffix == "heic":
        pytest.importorskip("pillow_heif")
    marked, dropped = mark(codec, photo, f"out.{suffix}")
    assert dropped == lost
    if "EXIF" not in lost:
        exif = marked.getexif()
        assert (exif[ExifTags.Base.Copyright], exif.get(ExifTags.Base.Orientation, 1)) == ("(c) Ada", 1)
        assert (marked.info["xmp"], marked.info["icc_profile"]) == (XMP, b"icc")


def test_metadata_comes_back_from_other_formats(codec, photo):
    for suffix in ("tif", "png"):
        mark(codec, photo, f"out.{suffix}")
    back, dropped = mark(codec, photo.with_name("out.tif"), "tif.jpg")
    assert (IptcImagePlugin.getiptcinfo(back), back.info["xmp"], dropped) == ({(2, 116): b"(c) Ada"}, XMP, set())
    assert back.getexif().get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] == "2020:01:02 03:04:05"
    assert codec.embed(Image.open(photo.with_name("out.tif")), BITS).info["iptc"] == IPTC
    back, dropped = mark(codec, photo.with_name("out.png"), "png.jpg")
    assert (back.info["comment"], back.info["xmp"], dropped) == ("é".encode(), XMP, set())


def test_a_png_keeps_its_text_and_colour_chunks(codec, picture, tmp_path):
    chunks, text = PngImagePlugin.PngInfo(), {"Copyright": "© Åda 写真", "dpi": "many", "comment": "x" * 2000}
    for key, value in text.items():
        chunks.add_text(key, value)
    chunks.add(b"gAMA", (45455).to_bytes(4))
    chunks.add(b"cHRM", b"".join(round(value * 1e5).to_bytes(4) for value in CHROMATICITY))
    chunks.add(b"sRGB", b"\0")
    picture.save(tmp_path / "in.png", pnginfo=chunks)
    marked, dropped = mark(codec, tmp_path / "in.png", "out.png")
    assert (marked.text, dropped) == (text, set())
    assert [marked.info[label] for label in ("gamma", "chromaticity", "srgb")] == [0.45455, CHROMATICITY, 0]
    assert mark(codec, tmp_path / "in.png", "out.jpg")[1] == {
        "gAMA",
        "cHRM",
        "sRGB",
        *(f"PNG text {k!r}" for k in text),
    }


def test_what_is_too_long_broken_or_void_is_named(codec, picture, tmp_path):
    picture.save(tmp_path / "long.webp", xmp=XMP * 2000)
    assert mark(codec, tmp_path / "long.webp", "long.jpg")[1] == {"XMP"}
    extra = segment(0xEB, b"JP signed") + segment(0xFE, b"first") + segment(0xFE, b"second")
    picture.convert("CMYK").save(tmp_path / "in.jpg", icc_profile=b"cmyk", exif=b"Exif\0\0garbagegarbage", extra=extra)
    marked, dropped = mark(codec, tmp_path / "in.jpg", "out.jpg")
    assert (dropped, marked.info["comment"]) == ({"EXIF", "colour profile", "content credentials"}, b"first\nsecond")


def test_a_gif_keeps_its_transparency(codec, picture, tmp_path):
    image = picture.convert("RGBA")
    image.paste((0, 0, 0, 0), (0, 0, 30, 40))
    image.save(tmp_path / "in.gif")
    marked, _ = mark(codec, tmp_path / "in.gif", "out.gif")
    assert marked.convert("RGBA").getchannel("A").tobytes() == image.getchannel("A").tobytes()


def test_the_depth_of_16_bit_colour_is_named(codec, picture, tmp_path):
    """Pillow cannot write such files."""
    planes = np.asarray(picture).repeat(2, 2).reshape(picture.height, -1)
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags.update({256: picture.width, 257: picture.height, 258: (16,) * 3, 262: 2, 273: 0, 277: 3})
    with (tmp_path / "in.tif").open("wb") as file:
        tags.save(file)
        file.write(planes.tobytes())
    with (tmp_path / "in.png").open("wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        PngImagePlugin.putchunk(file, b"IHDR", struct.pack(">II5B", *picture.size, 16, 2, 0, 0, 0))
        PngImagePlugin.putchunk(file, b"IDAT", zlib.compress(np.pad(planes, ((0, 0), (1, 0))).tobytes()))
        PngImagePlugin.putchunk(file, b"IEND")
    for suffix in ("png", "tif"):
        assert mark(codec, tmp_path / f"in.{suffix}", f"out.{suffix}")[1] == {"16-bit depth"}
