"""Reading the keyed mark: a glance at a picture that has not moved, and then a search.

The search keeps the word that fits the pixels best, and never looks at the number's check. So however much it tries,
one word is deciphered, and one that the key's holder did not write passes a 32-bit check with a chance of 2^-32.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from srdw_fast.hidden.codec.colour import TO_YCBCR
from srdw_fast.hidden.codec.readings import KeyedReading
from srdw_fast.hidden.codec.regions import likely_regions
from srdw_fast.hidden.images import colours_of, reduced_pixels, to_image
from srdw_fast.hidden.keyed.decoding import TURNS, Match, best_match, match_in_place
from srdw_fast.hidden.keyed.lattices import likely_lattices
from srdw_fast.hidden.keyed.networks import KeyedDecoder, KeyedEncoder
from srdw_fast.hidden.keyed.pattern import PERIOD, WAVES, Layout, decipher, zoom_for
from srdw_fast.hidden.keyed.spectrum import Spectrum
from srdw_fast.keys import Key
from srdw_fast.ops import pictures

_CALM = 16.0  # A glance trusts all places alike whose detail has less power than this.
_PLAIN_FIT, _CONVINCING_FIT = 16.0, 14.0  # They end the work early, and have no part in the chance of a false number.
_WINDOW = 1024  # The side of the largest square that is searched at once. A view of another shape has the same area.
_MIN_SIDE = 48


@dataclass(frozen=True)
class Candidates:
    """What the search finds in one view of a picture before it uses the key."""

    lattices: np.ndarray  # [N, 2, 2], in the picture's own pixels
    waves: np.ndarray  # complex [N, 400]


def _glance(encoder: KeyedEncoder, image: Image.Image, zoom: int) -> np.ndarray:
    folded = pictures.sum_repeats(reduced_pixels(image, zoom), TO_YCBCR[:1], _CALM, PERIOD)[0, 0, 0].numpy()
    waves = np.fft.rfft2(folded)[WAVES[:, 0], WAVES[:, 1]] * encoder.amplitudes().cpu().numpy()
    centred: np.ndarray = waves * np.exp(-1j * math.pi * (zoom - 1) / (PERIOD * zoom) * WAVES.sum(1))
    return centred


def _shrunk(image: Image.Image, factor: int) -> Image.Image:
    """The middle of the image, at most a window's area of it, made smaller by exactly this factor."""
    width, height = image.width // factor, image.height // factor
    longest = max(_WINDOW, _WINDOW**2 // max(min(width, height), _WINDOW // 2))
    width, height = min(width, longest), min(height, longest)
    left, top = (image.width - width * factor) // 2, (image.height - height * factor) // 2
    box = (left, top, left + width * factor, top + height * factor)
    return image.resize((width, height), Image.Resampling.LANCZOS, box, reducing_gap=2)


def _fitting(image: Image.Image) -> int:
    """The power of two by which the image must shrink to have about a window's area."""
    return int(2 ** max(0, math.ceil(math.log(image.width * image.height / (1.2 * _WINDOW**2), 4))))


def _views(image: Image.Image) -> Iterator[tuple[Image.Image, int]]:
    """Parts of the image and the factors to shrink them by, the likeliest first."""
    grey, factor = image.convert("L"), _fitting(image)
    yield grey, factor
    if factor > 1:
        yield grey, factor // 2
    yield grey, 2 * factor
    room = _WINDOW**2 / 2  # Regions share this many pixels, which bounds the time.
    for region in likely_regions(reduced_pixels(image, 1)[0]):
        part = to_image(region).convert("L")
        if room > 0 and min(part.size) >= 3 * _MIN_SIDE:
            room -= max(part.width * part.height / _fitting(part) ** 2, _WINDOW**2 / 4)
            yield part, _fitting(part)


def candidates(encoder: KeyedEncoder, decoder: KeyedDecoder, image: Image.Image) -> Iterator[Candidates]:
    """For each view of an RGB image. This is nearly all of a search's work, and it is the same for every key."""
    amplitudes, device = encoder.amplitudes().cpu(), encoder.bands.device
    for part, factor in _views(image):
        if min(part.size) // factor >= _MIN_SIDE:
            brightness = torch.from_numpy(np.array(_shrunk(part, factor))).to(device, torch.float32)
            spectrum = Spectrum(decoder(brightness[None, None])[0, 0].cpu().nan_to_num(0, 0, 0), amplitudes)
            unmoved = PERIOD * zoom_for(*image.size) / factor * torch.eye(2, device="cpu")
            lattices = torch.cat([unmoved[None], likely_lattices(spectrum)])
            yield Candidates(lattices.numpy() * factor, spectrum.waves(lattices).numpy())


def _reading(key: Key, match: Match, lattice: np.ndarray, zoom: int) -> KeyedReading:
    down, across = sides = TURNS[match.turn] @ lattice / (PERIOD * zoom)
    area, (longest, shortest) = float(np.linalg.det(sides)), np.linalg.svd(sides, compute_uv=False)
    across = across if area > 0 else -across
    angle = math.degrees(math.atan2(down[1] - across[0], down[0] + across[1]))
    bits = decipher(key, match.word)
    return KeyedReading(bits, match.agreement, math.sqrt(abs(area)), angle, area < 0, float(longest / shortest))


def conclude(key: Key, glanced: np.ndarray, views: Iterable[Candidates], zoom: int) -> KeyedReading:
    """The best fitting word. Views are taken only until one convinces."""
    layout = Layout.of(key)
    best, lattice = match_in_place(layout, glanced), PERIOD * zoom * np.eye(2)
    for view in views if best.fit < _PLAIN_FIT else ():
        if (match := best_match(layout, view.waves)).fit > best.fit:
            best, lattice = match, view.lattices[match.lattice]
        if best.fit >= _CONVINCING_FIT:
            break
    return _reading(key, best, lattice, zoom)


def survey(
    encoder: KeyedEncoder, decoder: KeyedDecoder, image: Image.Image
) -> tuple[np.ndarray, Iterator[Candidates], int]:
    """All that `conclude` needs besides the key. The views are searched only as they are asked for."""
    image = colours_of(image)
    zoom = zoom_for(*image.size)
    return _glance(encoder, image, zoom), candidates(encoder, decoder, image), zoom
