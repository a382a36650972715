"""A picture of the pool's three groups and of the finished key samples."""

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from srdw_fast.files import PathLike, new_file
from srdw_fast.srdw.samples.pool import Group, Pool
from srdw_fast.vision.pixels import to_picture

COLUMNS, CELL, GAP, CAPTION = 10, 112, 4, 30
COLOURS = {Group.AVAILABLE: "#2b7bba", Group.KEY: "#d9730d", Group.USELESS: "#8a8a8a"}


def draw_groups(pool: Pool, samples: Tensor, path: PathLike, overwrite: bool = False) -> None:
    """Save, as PNG, a row of each group, the key samples with their texture, and a histogram of the likelihood gaps."""
    rows = [
        (f"{g.name.capitalize()}: {int((pool.groups == g).sum())}", COLOURS[g], pool.pixels(g, COLUMNS)) for g in Group
    ]
    rows.append((f"Key samples, with their texture: {len(samples)}", COLOURS[Group.KEY], samples[:COLUMNS]))
    width, pitch = COLUMNS * (CELL + GAP) + GAP, CAPTION + CELL
    sheet = Image.new("RGB", (width, (len(rows) + 1) * pitch + GAP), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(18)
    for row, (caption, colour, images) in enumerate(rows):
        draw.text((GAP, row * pitch + 6), caption, colour, font)
        for column, pixels in enumerate(images):
            sheet.paste(to_picture(pixels).resize((CELL, CELL)), (GAP + column * (CELL + GAP), row * pitch + CAPTION))

    low, high, bins = float(pool.gaps.min()), float(pool.gaps.max()), 60
    draw.text((GAP, len(rows) * pitch + 6), f"Likelihood gap, from {low:.0f} to {high:.0f} nats", "black", font)
    counts = torch.stack([pool.gaps[pool.groups == group].histc(bins, low, high) for group in Group])
    tops = (sheet.height - GAP - counts.cumsum(0) * CELL / counts.sum(0).max()).tolist()
    step = (width - 2 * GAP) / bins
    for group in reversed(Group):
        for column in counts[group].nonzero()[:, 0].tolist():
            left = GAP + column * step
            draw.rectangle((left, tops[group][column], left + step - 2, sheet.height - GAP), COLOURS[group])
    with new_file(path, overwrite) as temporary:
        sheet.save(temporary, "PNG")
