"""Generated training images, so that a model's weights owe nothing to anyone's photographs.

Each is a "dead leaves" picture: shaded, textured shapes with a power law of sizes, laid over one another. That gives
the edges, flat areas and spectrum of a photo. Some then pass through JPEG, as most photos have.
"""

import io

import numpy as np
from PIL import Image, ImageDraw, ImageFilter


def _clouds(rng: np.random.Generator, size: int, slope: float) -> np.ndarray:
    """Noise of unit variance whose amplitude falls as frequency to the power `slope`."""
    radius = np.hypot(np.fft.fftfreq(size)[:, None] * rng.uniform(0.4, 2.5), np.fft.rfftfreq(size))
    radius[0, 0] = np.inf
    field = np.fft.irfft2(np.fft.rfft2(rng.standard_normal((size, size))) / radius**slope, (size, size))
    return (field / field.std()).astype(np.float32)


def _leaves(rng: np.random.Generator, size: int, count: int) -> np.ndarray:
    """The number of the topmost shape at each pixel."""
    labels = Image.new("I", (size, size))
    draw = ImageDraw.Draw(labels)
    radii = np.minimum(rng.uniform(2, 12) * (1 + rng.pareto(rng.uniform(0.6, 1.4), count)), size / 2)
    for label, radius in enumerate(radii[1:], 1):
        x, y = rng.uniform(0, size, 2)
        across, down = radius * rng.uniform(0.15, 1.5, 2)
        box = (x - across, y - down, x + across, y + down)
        kind = rng.integers(4)
        if kind == 0:
            draw.rectangle(box, fill=label)
        elif kind == 1:
            draw.ellipse(box, fill=label)
        else:
            corners = (x, y) + radius * rng.standard_normal((kind + 1, 2))
            draw.polygon(corners.ravel().tolist(), fill=label)
    return np.asarray(labels)


def generate_image(seed: int, size: int = 128) -> Image.Image:
    rng = np.random.default_rng(seed)
    canvas = size * 3 // 2
    count = int(np.exp(rng.uniform(np.log(12), np.log(900))))
    labels = _leaves(rng, canvas, count)

    saturation = np.exp(rng.uniform(np.log(5), np.log(45)))
    palette = rng.normal(0, saturation, (rng.integers(2, 9), 3))
    brightness = rng.normal(rng.uniform(50, 190), rng.uniform(30, 75), (count, 1))
    colours = brightness + palette[rng.integers(len(palette), size=count)] + rng.normal(0, saturation / 4, (count, 3))
    pixels = colours.astype(np.float32)[labels]
    for slope, strength in ((rng.uniform(1.5, 2.2), 16), (rng.uniform(0.7, 1.4), rng.uniform(6, 45))):
        tint = rng.exponential(strength, (count, 1)) * (rng.random((count, 1)) < 0.85) * rng.normal(1, 0.08, (count, 3))
        pixels += tint.astype(np.float32)[labels] * _clouds(rng, canvas, slope)[..., None]

    if rng.random() < 0.06:  # Scans, screenshots and night skies: mostly one level, often a clipped one.
        pixels[(rng.random(count) < 0.85)[labels]] = rng.choice([0, 255, rng.uniform(0, 255)])
    image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
    if rng.random() < 0.15:
        image = image.filter(ImageFilter.GaussianBlur(rng.uniform(0.5, 2.5)))
    image = image.resize((size, size), Image.Resampling.LANCZOS)
    if rng.random() < 0.75:
        file = io.BytesIO()
        image.save(file, "JPEG", quality=int(rng.integers(60, 96)))
        image = Image.open(file).convert("RGB")
    return image
