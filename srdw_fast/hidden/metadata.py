"""What an image file says about its picture, gathered from Pillow and handed back to it for any format."""

import struct
from contextlib import suppress
from typing import Any

from PIL import ExifTags, Image, PngImagePlugin, TiffImagePlugin, TiffTags
from PIL.TiffImagePlugin import BITSPERSAMPLE, IPTC_NAA_CHUNK, PHOTOSHOP_CHUNK, XMP

Metadata = dict[str, Any]
"""Laid out like Pillow's `Image.info`, where a marked image carries it."""

_KINDS: dict[str, tuple[str, type | tuple[type, ...]]] = {  # A PNG's text may stand under any of these labels too.
    "exif": ("EXIF", bytes),
    "xmp": ("XMP", bytes),
    "extended_xmp": ("extended XMP", list),
    "iptc": ("IPTC", bytes),
    "resources": ("Photoshop resources", bytes),
    "comment": ("comment", bytes),
    "text": ("PNG text", dict),
    "icc_profile": ("colour profile", bytes),
    "gamma": ("gAMA", float),
    "chromaticity": ("cHRM", tuple),
    "srgb": ("sRGB", int),
    "dpi": ("resolution", (tuple, list)),
}
_DESCRIPTIVE = {
    ExifTags.Base[name]
    for name in ("Artist", "Copyright", "DateTime", "DocumentName", "ImageDescription", "Make", "Model", "Software")
}
_TIFF_TAGS = {"xmp": XMP, "iptc": IPTC_NAA_CHUNK, "resources": PHOTOSHOP_CHUNK}
_PNG_XMP = "XML:com.adobe.xmp"
_PHOTOSHOP, _EXTENDED_XMP, _IPTC = b"Photoshop 3.0\0", b"http://ns.adobe.com/xmp/extension/\0", b"8BIM\4\4"
_SEGMENT = 65533  # The most that a JPEG holds in one piece.
_JPEG_LIMITS = {"exif": _SEGMENT, "comment": _SEGMENT, "xmp": _SEGMENT - 29}
EXIF_ERRORS = (SyntaxError, ValueError, struct.error)


def _segments(image: Image.Image, marker: str, start: bytes = b"") -> list[bytes]:
    return [data for name, data in getattr(image, "applist", ()) if name == marker and data.startswith(start)]


def _from_tiff(image: TiffImagePlugin.TiffImageFile) -> Metadata:
    """A TIFF's other tags describe the file's own layout."""
    tags, exif = image.getexif(), Image.Exif()
    exif.update({tag: tags[tag] for tag in _DESCRIPTIVE if tag in tags})
    for group in (ExifTags.IFD.Exif, ExifTags.IFD.GPSInfo):
        if group in tags:
            exif[group] = {tag: value for tag, value in tags.get_ifd(group).items() if tag != ExifTags.IFD.Interop}
    found: Metadata = {"exif": exif.tobytes() if exif else None}
    for label in ("iptc", "resources"):
        if (tag := _TIFF_TAGS[label]) in image.tag_v2:
            image.tag_v2.tagtype[tag] = TiffTags.UNDEFINED  # Photoshop declares IPTC's bytes as 32-bit numbers.
            found[label] = image.tag_v2[tag]
    return found


def read_ahead(image: Image.Image) -> None:
    """Pillow fetches a TIFF's tags when first asked, which must be before the file is closed.

    It also reads 16-bit colour as 8-bit, and forgets a PNG's depth once it has loaded the pixels.
    """
    if isinstance(image, PngImagePlugin.PngImageFile) and any(";16" in str(tile[3]) for tile in image.tile or ()):
        image.info["bit_depth"] = 16
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        image.info["bit_depth"] = max(image.tag_v2.get(BITSPERSAMPLE, (1,)))
        with suppress(*EXIF_ERRORS):
            _from_tiff(image)


def _gather(image: Image.Image, info: dict[Any, Any]) -> Metadata:
    found = dict(info)
    if isinstance(image, PngImagePlugin.PngImageFile):
        text = {key: info[key] if isinstance(info.get(key), str) else value for key, value in image.text.items()}
        found["xmp"] = info.get("xmp") or text.get(_PNG_XMP, "").encode()
        found["comment"] = text.pop("Comment", "").encode()
        found["text"] = {key: value for key, value in text.items() if key not in (_PNG_XMP, "exif")}
    if comments := _segments(image, "COM"):
        found["comment"] = b"\n".join(comments)
    if parts := _segments(image, "APP13", _PHOTOSHOP):
        found["resources"] = b"".join(part.removeprefix(_PHOTOSHOP) for part in parts)
    if isinstance(info.get("photoshop"), dict):
        found["iptc"] = info["photoshop"].get(0x0404)
    if parts := _segments(image, "APP1", _EXTENDED_XMP):
        found["extended_xmp"] = parts
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        with suppress(*EXIF_ERRORS):
            found |= _from_tiff(image)
    typed = {label: found[label] for label, (_, kind) in _KINDS.items() if isinstance(found.get(label), kind)}
    return {label: value for label, value in typed.items() if value or label == "srgb"}


def metadata_of(image: Image.Image, upright: Image.Image) -> Metadata:
    """What a marked copy can carry. `upright` is the image as Pillow turned it, which no longer has an orientation."""
    found = _gather(image, upright.info)
    if image.mode == "CMYK":
        found.pop("icc_profile", None)
    try:
        Image.Exif().load(found.get("exif", b""))
    except EXIF_ERRORS:
        del found["exif"]
    return found


def _names(image: Image.Image) -> list[str]:
    found = _gather(image, image.info)
    if found.get("resources", b"").count(b"8BIM") == found.get("resources", b"").count(_IPTC) and "iptc" in found:
        found.pop("resources", None)  # They only wrap the IPTC data.
    names = [f"PNG text {key!r}" for key in found.pop("text", ())]
    signed = ["content credentials"] if _segments(image, "APP11", b"JP") else []
    deep = [f"{depth}-bit depth"] if isinstance(depth := image.info.get("bit_depth"), int) and depth > 8 else []
    return [_KINDS[label][0] for label in found] + names + signed + deep


def dropped(source: Image.Image, written: Image.Image) -> tuple[str, ...]:
    """The names of the metadata that one opened file has and the other lacks."""
    kept = _names(written)
    return tuple(name for name in _names(source) if name not in kept)


def _segment(marker: int, data: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, len(data) + 2) + data


def _for_jpeg(metadata: Metadata) -> Metadata:
    resources, room = metadata.get("resources", b""), _SEGMENT - len(_PHOTOSHOP)
    if (iptc := metadata.get("iptc")) and _IPTC not in resources:
        resources = _IPTC + struct.pack(">HI", 0, len(iptc)) + iptc + bytes(len(iptc) % 2) + resources
    extra = [_segment(0xED, _PHOTOSHOP + resources[at : at + room]) for at in range(0, len(resources), room)]
    extra += [_segment(0xE1, part) for part in metadata.get("extended_xmp", ())]
    too_long = {label: b"" for label, most in _JPEG_LIMITS.items() if len(metadata.get(label, b"")) > most}
    return {"extra": b"".join(extra), **too_long}


def _for_png(metadata: Metadata) -> Metadata:
    chunks = PngImagePlugin.PngInfo()
    for key, value in metadata.get("text", {}).items():
        chunks.add_text(key, value, zip=len(value) > 1024)
    if "comment" in metadata:
        try:
            chunks.add_text("Comment", metadata["comment"].decode())
        except UnicodeDecodeError:
            chunks.add_text("Comment", metadata["comment"])
    if "xmp" in metadata:
        chunks.add_itxt(_PNG_XMP, metadata["xmp"])
    for label, values in (("gamma", [metadata.get("gamma", 0)]), ("chromaticity", metadata.get("chromaticity", ()))):
        if label in metadata:
            chunks.add(_KINDS[label][0].encode(), b"".join(round(value * 100_000).to_bytes(4) for value in values))
    if "srgb" in metadata:
        chunks.add(b"sRGB", bytes([metadata["srgb"]]))
    return {"pnginfo": chunks}


def _for_tiff(metadata: Metadata) -> Metadata:
    exif = Image.Exif()
    exif.load(metadata.get("exif", b""))
    exif.update({tag: metadata[label] for label, tag in _TIFF_TAGS.items() if label in metadata})
    return {"exif": exif, "compression": "raw"} if exif else {}  # The compressing writer cannot store a camera's tags.


def save_options(image: Image.Image, name: str) -> Metadata:
    """Options of `Image.save` that store the image's metadata, as far as the format of this name holds it."""
    metadata = metadata_of(image, image)
    plain = {label: metadata[label] for label in ("comment", "dpi", "exif", "icc_profile", "xmp") if label in metadata}
    special = {"JPEG": _for_jpeg, "PNG": _for_png, "TIFF": _for_tiff}
    return plain | (special[name](metadata) if name in special else {})
