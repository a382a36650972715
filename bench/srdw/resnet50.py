"""40 key samples in ResNet-50: matches, fidelity, restoration and time.

python -m bench.srdw.resnet50 [--device cuda]
"""

import copy
import io
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from PIL import Image
from torch import nn

import srdw_fast as sf
from bench.clock import stopwatch
from bench.srdw.harness import key_for, parser, predictions, resnet50
from srdw_fast.vision.pixels import from_picture


def as_jpeg(image: Image.Image) -> Image.Image:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=75)
    return Image.open(file)


def matches_from_files(
    model: nn.Module, key: sf.Key, receipt: sf.Receipt, prepare: Callable[[Image.Image], Image.Image]
) -> int:
    """As a service would answer: exported files, through its own preprocessing."""
    samples = sf.srdw.KeySamples.of(key, receipt)
    with tempfile.TemporaryDirectory() as folder:
        paths = sf.srdw.export(key, receipt, Path(folder, "samples"))
        pixels = torch.stack([from_picture(prepare(Image.open(path)), samples.format.shape) for path in paths])
    return int((predictions(model, samples.format.to_input(pixels)) == samples.labels(key)).sum())


def core_alone(original: nn.Module, marked: nn.Module, edits: list[sf.Edit]) -> nn.Module:
    model = copy.deepcopy(original)
    for edit in edits:
        weight = model.state_dict()[edit.tensor]
        indices = edit.indices.to(weight.device)
        weight.put_(indices, marked.state_dict()[edit.tensor].take(indices))
    return model


def main() -> None:
    arguments = parser(__doc__).parse_args()
    original, source, held_out = resnet50(arguments.data, arguments.device)
    images, labels = held_out.tensors
    before, total = predictions(original, images), sum(parameter.numel() for parameter in original.parameters())
    print(f"top-1 before: {(before == labels).float().mean():.1%}; {torch.get_num_threads()} thread(s)")
    for seed in arguments.seeds:
        model, key = copy.deepcopy(original), key_for(seed)
        with stopwatch(arguments.device) as elapsed:
            receipt = sf.srdw.protect(model, key, "Acme", source)
        edits = receipt.open(key).edits
        changed = sum(len(edit.indices) for edit in edits)
        report, innocent = sf.srdw.verify(model, key, receipt), sf.srdw.verify(original, key, receipt)
        print(f"seed {seed}: {elapsed.wall:.0f} s wall, {elapsed.cpu:.0f} s CPU")
        print(f"  key samples {report.matches}/{report.total}, p = {report.p_value:.0e}; original {innocent.matches}")
        for name, prepare in {
            "PNG": lambda image: image,
            "JPEG 75": as_jpeg,
            "resize to 256, crop 224": lambda image: image.resize((256, 256)).crop((16, 16, 240, 240)),
        }.items():
            print(f"  key samples through {name}: {matches_from_files(model, key, receipt, prepare)}")
        print(f"  core: {changed:,} weights, {changed / total:.5%}")
        for name, variant in {"core alone": core_alone(original, model, edits), "all marks": model}.items():
            after = predictions(variant, images)
            unchanged, right = (after == before).float().mean(), (after == labels).float().mean()
            print(f"  {name}: {unchanged:.1%} unchanged, top-1 {right:.1%}")
        sf.restore(model, key)
        pairs = zip(model.state_dict().values(), original.state_dict().values(), strict=True)
        exact = all(a.cpu().numpy().tobytes() == b.cpu().numpy().tobytes() for a, b in pairs)
        print(f"  restored bit for bit with the key alone: {exact}", flush=True)


if __name__ == "__main__":
    main()
