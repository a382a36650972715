"""An encoder and a decoder that belong together, and their use on images.

codec = sf.hidden.load()
marked = codec.embed(Image.open("photo.jpg"), "011010011001011010010110011010")
codec.extract(marked)
codec.read(codec.embed_number(Image.open("photo.jpg"), 17, key=key), key=key).number()
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import chain
from pathlib import Path

import safetensors.torch
import torch
from PIL import Image
from torch import Tensor, nn

from srdw_fast.errors import InputError
from srdw_fast.hidden.codec.architecture import KEYED_ARCHITECTURE, Architecture, require_psnr
from srdw_fast.hidden.codec.fitting import fit_message
from srdw_fast.hidden.codec.networks import Decoder, Encoder
from srdw_fast.hidden.codec.payload import KEYED_NUMBER_BITS, pack, require_bits, unpack
from srdw_fast.hidden.codec.readings import Reading
from srdw_fast.hidden.codec.refinement import margins, refine_tile
from srdw_fast.hidden.codec.regions import likely_regions
from srdw_fast.hidden.codec.scales import likely_scales, undo_scale
from srdw_fast.hidden.codec.tiles import TILE, TileDecoder, TileEncoder, add_tiles_to_pixels, fold_pixels
from srdw_fast.hidden.images import Picture
from srdw_fast.hidden.keyed.marking import mark
from srdw_fast.hidden.keyed.networks import KeyedDecoder, KeyedEncoder
from srdw_fast.hidden.keyed.reading import conclude, survey
from srdw_fast.keys import Key, checked
from srdw_fast.vision.modes import evaluating

SHIPPED_KEYED = Path(__file__).parent / "models" / "keyed-32.safetensors"

_BATCH_PIXELS = {"cpu": 2**17, "cuda": 2**21}
_BATCH_TILES = 32
_SURE, _SURE_MARGIN = 0.98, 2.0
_AMPLE_MARGIN = 4.0  # Enough for both of those.
_CREDIBLE_FIT, _CONVINCING_FIT = 45.0, 300.0
_DOUBTFUL_MARGIN = 1.0
_FULL_STRENGTH_AREA = 256 * 256
_MAX_EASING = 5.0
_KEYED_AREA, _MAX_KEYED_BOOST = 512 * 512, 7.0
_STRONGER = (3, 6, 9, 12)  # dB


def _unsure(scores: Tensor, tiles: Tensor) -> Tensor:
    """A halved mark folds into four equal quarters, which the decoder may misread with confidence."""
    quarter = tiles.unflatten(3, (2, -1)).unflatten(2, (2, -1)).mean((2, 4))
    halved = quarter.square().mean((1, 2, 3)) > 0.75 * tiles.square().mean((1, 2, 3))
    return halved | (scores.abs().amin(1) < _SURE_MARGIN) | (scores.abs().sigmoid().mean(1) < _SURE)


def _views(pixels: Tensor) -> Iterator[tuple[Tensor, float]]:
    """The image and then its likely regions, each as it is and with its likely scales undone."""
    for region in chain([pixels], likely_regions(pixels)):
        yield region, 1.0
        for scale in likely_scales(region):
            yield Picture.of(undo_scale(region, scale)).pixels, scale


def require_original(codec: "Codec", image: Image.Image, bits: str, key: Key) -> None:
    """Refuses an image that holds another number under the key: marked again, it could read as either.

    Only a mark that has not moved is looked for.
    """
    held = codec.read(image, key=key, find_scale=False)
    for validation in (0, unpack(bits).validation):
        if held.bits != bits and (number := held.number(validation)) is not None:
            raise InputError(f"this image already holds the number {number} under this key: mark the original")


@cache
def _shipped_keyed(device: torch.device) -> "Codec":
    with torch.random.fork_rng([]), torch.inference_mode(False):
        codec = Codec(KEYED_ARCHITECTURE)
        codec.load_state_dict(safetensors.torch.load_file(SHIPPED_KEYED))
        return codec.to(device).eval()


class Codec(nn.Module):
    """Untrained at first: get one from `load` or `train`. Move it with `.to(device)`.

    With `key=`, a method writes or reads the keyed mark. A codec that is not a keyed one leaves that to the shipped
    keyed model.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.encoder: KeyedEncoder | TileEncoder | Encoder
        self.decoder: KeyedDecoder | Decoder
        if architecture.keyed:
            self.encoder, self.decoder = KeyedEncoder(), KeyedDecoder()
        elif architecture.tiled:
            self.encoder, self.decoder = TileEncoder(self.bits), TileDecoder(self.bits)
        else:
            self.encoder, self.decoder = Encoder(self.bits), Decoder(self.bits)
        self.to(memory_format=torch.channels_last)

    @property
    def bits(self) -> int:
        """The length of a message."""
        return self.architecture.bits

    @property
    def device(self) -> torch.device:
        """Where the networks run."""
        return next(self.decoder.parameters()).device

    def for_key(self, key: Key | None) -> "Codec":
        """The codec that does the work under this key, or without one."""
        if key is None:
            if self.architecture.keyed:
                raise InputError("this is a keyed model: give the owner's key, as key= or --key")
            return self
        checked(key)
        return self if self.architecture.keyed else _shipped_keyed(self.device)

    def pack(self, number: int, validation: int = 0, *, key: Key | None = None) -> str:
        """The message that holds a number and its check. `validation` pairs an image with this protected model."""
        codec = self.for_key(key)
        if validation and codec is not self:
            raise InputError("a keyed image can be paired only with a keyed model: protect sf.hidden.load(keyed=True)")
        if key is not None and not (isinstance(number, int) and 0 <= number < 2**KEYED_NUMBER_BITS):
            raise InputError(f"the number must be a whole number from 0 to {2**KEYED_NUMBER_BITS - 1}, not {number!r}")
        return pack(number, codec.bits, validation)

    def embed(self, image: Image.Image, bits: str, *, key: Key | None = None, psnr: float | None = None) -> Image.Image:
        """A marked, upright copy in mode L, LA, RGB or RGBA. A higher `psnr` is fainter and frailer.

        A tiled model reads the copy back. If it misreads and no `psnr` was given, the mark is made stronger; an image
        that still misreads is refused. So is one that already holds another number under the key.
        """
        codec = self.for_key(key)
        (marked,), (margin,) = codec._embed([image], [bits], key, psnr, check=True)
        steps = _STRONGER if key is None else (0, *_STRONGER)  # A keyed mark may have been fainter than its default.
        stronger = [] if psnr else [codec.default_psnr(image.height, image.width) - by for by in steps]
        while not (margin >= _AMPLE_MARGIN or (margin > 0 and codec.extract(marked, key=key) == bits)):
            if not stronger:
                raise InputError(
                    f"this {image.width} x {image.height} image is too small or too noisy to hold the mark"
                )
            (marked,), (margin,) = codec._embed([image], [bits], key, stronger.pop(0), check=True)
        return marked

    def embed_number(
        self, image: Image.Image, number: int, *, key: Key | None = None, validation: int = 0, psnr: float | None = None
    ) -> Image.Image:
        """Embed a number with a check, so that `read(image).number()` can tell that an image has none.

        Under a key the number has up to 32 bits, and only `read(image, key=key)` finds it.
        """
        return self.embed(image, self.pack(number, validation, key=key), key=key, psnr=psnr)

    def extract(self, image: Image.Image, *, key: Key | None = None) -> str:
        """The image's bits. An unmarked image gives bits too."""
        return self.read(image, key=key).bits

    def read(self, image: Image.Image, *, key: Key | None = None, find_scale: bool = True) -> Reading:
        """The image's bits and its number. Without `find_scale`, a mark that has moved is not searched for."""
        return self.read_all([image], key=key, find_scale=find_scale)[0]

    def embed_all(
        self,
        images: Sequence[Image.Image],
        messages: Sequence[str],
        *,
        key: Key | None = None,
        psnr: float | None = None,
        check: bool = True,
    ) -> list[Image.Image]:
        """`embed` in batches, with one message for each image.

        With `check` and no key, a tiled model reads each result back, and refits the tile where it reads poorly.
        With `check` and a key, an image that already holds another number is refused.
        """
        return self.for_key(key)._embed(images, messages, key, psnr, check)[0]

    def _embed(
        self, images: Sequence[Image.Image], messages: Sequence[str], key: Key | None, psnr: float | None, check: bool
    ) -> tuple[list[Image.Image], list[float]]:
        """Also gives the margin by which each result reads right: infinity where it need not be read."""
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
        if key is not None and check:
            for image, bits in zip(images, messages, strict=True):
                require_original(self, image, bits, key)
        pictures, found = [Picture.of(image) for image in images], [math.inf] * len(images)
        with self._inference():
            if key is not None:
                copies = [
                    self._mark_keyed(each, bits, key, psnr) for each, bits in zip(pictures, messages, strict=True)
                ]
                return copies, [_DOUBTFUL_MARGIN] * len(images)
            rows = torch.tensor([[float(bit) for bit in bits] for bits in messages], device=self.device)
            grey = torch.tensor([picture.grey for picture in pictures], device=self.device)
            marked = [picture.pixels for picture in pictures]
            tiles = torch.empty(len(pictures), 3, TILE, TILE, device=self.device)
            for indices, pixels in self._batches(marked):
                if isinstance(self.encoder, TileEncoder):
                    strength = psnr or self.default_psnr(*pixels.shape[2:])
                    tiles[indices] = batch = self.encoder.tiles(rows[indices], grey[indices], strength)
                    pixels = add_tiles_to_pixels(pixels, batch)
                elif isinstance(self.encoder, Encoder):
                    pixels = self.encoder.mark(pixels, rows[indices], grey[indices])
                for index, planes in zip(indices, pixels, strict=True):
                    marked[index] = planes
            if check and isinstance(self.decoder, TileDecoder):
                found = margins(self._scores(marked)[0], rows).tolist()
                for index, margin in enumerate(found):
                    if margin < _DOUBTFUL_MARGIN:
                        cover, message = pictures[index].pixels[None].to(self.device), rows[index, None]
                        tile = refine_tile(self.decoder, cover, tiles[index, None], message, pictures[index].grey)
                        retried = add_tiles_to_pixels(cover, tile)
                        if (better := float(margins(self.decoder.read(retried), message))) > margin:
                            marked[index], found[index] = retried[0], better
        return [picture.with_pixels(pixels) for picture, pixels in zip(pictures, marked, strict=True)], found

    def _mark_keyed(self, picture: Picture, bits: str, key: Key, psnr: float | None) -> Image.Image:
        assert isinstance(self.encoder, KeyedEncoder)
        strength = psnr or self.default_psnr(*picture.pixels.shape[1:])
        return picture.with_pixels(mark(self.encoder, picture.pixels, key, bits, strength, exact=psnr is not None))

    def _read_keyed(self, image: Image.Image, key: Key, search: bool) -> Reading:
        assert isinstance(self.encoder, KeyedEncoder) and isinstance(self.decoder, KeyedDecoder)
        with self._inference():
            glanced, views, zoom = survey(self.encoder, self.decoder, image)
            return conclude(key, glanced, views if search else (), zoom)

    def read_all(
        self, images: Sequence[Image.Image], *, key: Key | None = None, find_scale: bool = True
    ) -> list[Reading]:
        """`read` in batches. With `find_scale`, an unsure tiled model searches for a resized or framed mark."""
        codec = self.for_key(key)
        if key is not None:
            return [codec._read_keyed(image, key, find_scale) for image in images]
        pixels = [Picture.of(image).pixels for image in images]
        if not pixels:
            return []
        with self._inference():
            scores, tiles = self._scores(pixels)
            readings = self._readings(scores, scores > 0)
            if find_scale and tiles is not None:
                for index in _unsure(scores, tiles).nonzero()[:, 0].tolist():
                    readings[index] = self._search(pixels[index], readings[index])
        return readings

    def default_psnr(self, height: int, width: int) -> float:
        """A large image repeats the tile more often, so its mark can be fainter: 1 dB for each doubling of the area.

        A keyed mark needs about 512 x 512 pixels, and is 2 dB stronger for each halving below that.
        """
        if self.architecture.keyed:
            return self.architecture.psnr - min(_MAX_KEYED_BOOST, max(0, 2 * math.log2(_KEYED_AREA / (height * width))))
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

    def _scores(self, images: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
        """Also gives a tiled model's folded tiles."""
        if isinstance(self.decoder, TileDecoder):  # Tiles share a batch whatever the sizes of their images.
            tiles = torch.empty(len(images), 3, TILE, TILE, device=self.device)
            for indices, pixels in self._batches(images):
                tiles[indices] = fold_pixels(pixels)
            return torch.cat([self.decoder.read_tiles(batch) for batch in tiles.split(_BATCH_TILES)]), tiles
        assert isinstance(self.decoder, Decoder)
        scores = torch.empty(len(images), self.bits, device=self.device)
        for indices, pixels in self._batches(images):
            scores[indices] = self.decoder.read(pixels)
        return scores, None

    def _readings(self, scores: Tensor, messages: Tensor, scale: float = 1.0) -> list[Reading]:
        chances = scores.abs().sigmoid() if self.architecture.tiled else scores.abs().add(0.5).clamp(max=1)
        return [
            Reading("".join("01"[bit] for bit in row), confidence, scale)
            for row, confidence in zip(messages.tolist(), chances.mean(1).nan_to_num(0.5).tolist(), strict=True)
        ]

    def _search(self, pixels: Tensor, plain: Reading) -> Reading:
        """Of all the views tried, the reading that explains its view best; the plain one if none is credible."""
        assert isinstance(self.encoder, TileEncoder) and isinstance(self.decoder, TileDecoder)
        found = []
        for view, scale in _views(pixels):
            tile = fold_pixels(view[None].to(self.device))
            (scores,) = self.decoder.read_tiles(tile)
            message, fit = fit_message(self.encoder, tile[0], scores)
            found.append((fit, self._readings(scores[None], message[None], scale)[0]))
            if fit >= _CONVINCING_FIT:
                break
        return max([(_CREDIBLE_FIT, plain), *found], key=lambda pair: pair[0])[1]

    @contextmanager
    def _inference(self) -> Iterator[None]:
        exact = torch.autocast(self.device.type, enabled=False)
        with evaluating(self), torch.inference_mode(False), torch.no_grad(), exact:
            yield
