"""An encoder and a decoder that belong together, and their use on images.

codec = sf.hidden.load()
marked = codec.embed(Image.open("photo.jpg"), "011010011001011010010110011010")
codec.extract(marked)
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor, nn

from srdw_fast.errors import InputError
from srdw_fast.hidden.codec.architecture import Architecture, require_psnr
from srdw_fast.hidden.codec.networks import Decoder, Encoder
from srdw_fast.hidden.codec.payload import pack, require_bits, unpack
from srdw_fast.hidden.codec.refinement import margins, refine_tile
from srdw_fast.hidden.codec.scales import likely_scales, undo_scale
from srdw_fast.hidden.codec.tiles import TILE, TileDecoder, TileEncoder, add_tiles_to_pixels, fold_pixels
from srdw_fast.hidden.images import Picture
from srdw_fast.vision.modes import evaluating

_BATCH_PIXELS = {"cpu": 2**17, "cuda": 2**21}
_BATCH_TILES = 32
_SURE = 0.98
_CREDIBLE = 0.9  # At a wrong scale the decoder sees noise, and is seldom this confident about it.
_DOUBTFUL_MARGIN = 1.0
_FULL_STRENGTH_AREA = 256 * 256
_MAX_EASING = 5.0
_STRONGER = (3, 6, 9, 12)  # dB


@dataclass(frozen=True)
class Reading:
    bits: str
    confidence: float
    """From 0.5 to 1: the share of bits that the decoder expects to have right. It is no test for a mark."""
    scale: float = 1.0
    """How the image was resized since it was marked."""

    def number(self, validation: int = 0) -> int | None:
        """The number that `Codec.embed_number` hid, or None if the check fails: there is no such watermark."""
        payload = unpack(self.bits)
        return payload.number if payload.validation == validation else None


class Codec(nn.Module):
    """Untrained at first: get one from `load` or `train`. Move it with `.to(device)`."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.encoder = TileEncoder(self.bits) if architecture.tiled else Encoder(self.bits)
        self.decoder = TileDecoder(self.bits) if architecture.tiled else Decoder(self.bits)
        self.to(memory_format=torch.channels_last)

    @property
    def bits(self) -> int:
        """The length of a message."""
        return self.architecture.bits

    @property
    def device(self) -> torch.device:
        return self.decoder.linear.weight.device

    def embed(self, image: Image.Image, bits: str, *, psnr: float | None = None) -> Image.Image:
        """A marked, upright copy in mode L, LA, RGB or RGBA. A higher `psnr` is fainter and frailer.

        A tiled model reads the copy back. If it misreads and no `psnr` was given, the mark is made stronger; an image
        that still misreads is refused.
        """
        (marked,), (margin,) = self._embed([image], [bits], psnr, check=True)
        stronger = [] if psnr else [self.default_psnr(image.height, image.width) - by for by in _STRONGER]
        while not margin > 0:
            if not stronger:
                raise InputError(
                    f"this {image.width} x {image.height} image is too small or too noisy to hold the mark"
                )
            (marked,), (margin,) = self._embed([image], [bits], stronger.pop(0), check=True)
        return marked

    def embed_number(self, image: Image.Image, number: int, *, psnr: float | None = None) -> Image.Image:
        """Embed a number with a check, so that `read(image).number()` can tell that an image has none."""
        return self.embed(image, pack(number, self.bits), psnr=psnr)

    def extract(self, image: Image.Image) -> str:
        """The image's bits. An unmarked image gives bits too."""
        return self.read(image).bits

    def read(self, image: Image.Image, *, find_scale: bool = True) -> Reading:
        return self.read_all([image], find_scale=find_scale)[0]

    def embed_all(
        self, images: Sequence[Image.Image], messages: Sequence[str], *, psnr: float | None = None, check: bool = True
    ) -> list[Image.Image]:
        """`embed` in batches, with one message for each image.

        With `check`, a tiled model reads each result back, and refits the tile to an image that reads poorly.
        """
        return self._embed(images, messages, psnr, check)[0]

    def _embed(
        self, images: Sequence[Image.Image], messages: Sequence[str], psnr: float | None, check: bool
    ) -> tuple[list[Image.Image], list[float]]:
        """Also gives the margin by which each result reads right: infinity where it was not read."""
        if isinstance(messages, str) or len(messages) != len(images):
            raise InputError(f"give a list with one message for each of the {len(images)} images")
        for bits in messages:
            require_bits(bits, self.bits)
        if psnr is not None:
            require_psnr(psnr)
            if not self.architecture.tiled:
                raise InputError("the paper's encoder has the strength that it learnt; only a tiled one takes a PSNR")
        if not images:
            return [], []
        pictures, found = [Picture.of(image) for image in images], [math.inf] * len(images)
        with self._inference():
            rows = torch.tensor([[float(bit) for bit in bits] for bits in messages], device=self.device)
            grey = torch.tensor([picture.grey for picture in pictures], device=self.device)
            marked = [picture.pixels for picture in pictures]
            tiles = torch.empty(len(pictures), 3, TILE, TILE, device=self.device)
            for indices, pixels in self._batches(marked):
                if isinstance(self.encoder, TileEncoder):
                    strength = psnr or self.default_psnr(*pixels.shape[2:])
                    tiles[indices] = batch = self.encoder.tiles(rows[indices], grey[indices], strength)
                    pixels = add_tiles_to_pixels(pixels, batch)
                else:
                    pixels = self.encoder.mark(pixels, rows[indices], grey[indices])
                for index, planes in zip(indices, pixels, strict=True):
                    marked[index] = planes
            if check and isinstance(self.decoder, TileDecoder):
                found = margins(self._scores(marked), rows).tolist()
                for index, margin in enumerate(found):
                    if margin < _DOUBTFUL_MARGIN:
                        cover, message = pictures[index].pixels[None].to(self.device), rows[index, None]
                        tile = refine_tile(self.decoder, cover, tiles[index, None], message, pictures[index].grey)
                        retried = add_tiles_to_pixels(cover, tile)
                        if (better := float(margins(self.decoder.read(retried), message))) > margin:
                            marked[index], found[index] = retried[0], better
        return [picture.with_pixels(pixels) for picture, pixels in zip(pictures, marked, strict=True)], found

    def read_all(self, images: Sequence[Image.Image], *, find_scale: bool = True) -> list[Reading]:
        """`read` in batches. With `find_scale`, a tiled model that is unsure also looks for a resized mark."""
        pictures = [Picture.of(image) for image in images]
        with self._inference():
            readings = self._read(pictures)
            if find_scale and self.architecture.tiled:
                readings = [self._read_resized(*pair) for pair in zip(pictures, readings, strict=True)]
        return readings

    def default_psnr(self, height: int, width: int) -> float:
        """A large image repeats the tile more often, so its mark can be fainter: 1 dB for each doubling of the area."""
        return self.architecture.psnr + min(_MAX_EASING, max(0, math.log2(height * width / _FULL_STRENGTH_AREA)))

    def _batches(self, images: Sequence[Tensor]) -> Iterator[tuple[list[int], Tensor]]:
        by_size = defaultdict(list)
        for index, image in enumerate(images):
            by_size[image.shape[1:]].append(index)
        for (height, width), indices in by_size.items():
            count = max(1, _BATCH_PIXELS.get(self.device.type, _BATCH_PIXELS["cpu"]) // (height * width))
            for start in range(0, len(indices), count):
                batch = [images[i] for i in indices[start : start + count]]
                pixels = torch.stack(batch) if len(batch) > 1 else batch[0][None]
                yield indices[start : start + count], pixels.to(self.device)

    def _scores(self, images: Sequence[Tensor]) -> Tensor:
        if isinstance(self.decoder, TileDecoder):  # Tiles share a batch whatever the sizes of their images.
            tiles = torch.empty(len(images), 3, TILE, TILE, device=self.device)
            for indices, pixels in self._batches(images):
                tiles[indices] = fold_pixels(pixels)
            return torch.cat([self.decoder.read_tiles(batch) for batch in tiles.split(_BATCH_TILES)])
        scores = torch.empty(len(images), self.bits, device=self.device)
        for indices, pixels in self._batches(images):
            scores[indices] = self.decoder.read(pixels)
        return scores

    def _read(self, pictures: Sequence[Picture]) -> list[Reading]:
        if not pictures:
            return []
        scores = self._scores([picture.pixels for picture in pictures])
        chances = scores.abs().sigmoid() if self.architecture.tiled else scores.abs().add(0.5).clamp(max=1)
        confidences = chances.mean(1)
        return [
            Reading("".join("01"[bit] for bit in row), confidence)
            for row, confidence in zip((scores > 0).tolist(), confidences.nan_to_num(0.5).tolist(), strict=True)
        ]

    def _read_resized(self, picture: Picture, plain: Reading) -> Reading:
        if plain.confidence >= _SURE:
            return plain
        scales = likely_scales(picture.pixels)
        others = self._read([Picture.of(undo_scale(picture.pixels, scale)) for scale in scales])
        resized = [Reading(other.bits, other.confidence, scale) for other, scale in zip(others, scales, strict=True)]
        credible = (reading for reading in resized if reading.confidence >= _CREDIBLE)
        return max([plain, *credible], key=lambda reading: reading.confidence)

    @contextmanager
    def _inference(self) -> Iterator[None]:
        exact = torch.autocast(self.device.type, enabled=False)
        with evaluating(self), torch.inference_mode(False), torch.no_grad(), exact:
            yield
