"""40 key samples in pretrained ImageNet classifiers: what they cost, what they outlast, and how they look.

python -m bench.srdw.pretrained [MODEL ...] [--side 224] [--device cuda]

A model is timm:NAME, transformers:HUB_ID, or torchvision:NAME with the weights that timm keeps as NAME.tv_in1k. Half of
the ImageNet sample is given to `protect`, and the other half tests the result.
"""

import copy
import logging
from collections.abc import Iterator
from pathlib import Path

import timm
import torch
import torchvision
import transformers
from torch import Tensor, nn

import srdw_fast as sf
from bench.clock import stopwatch
from bench.protection.subjects import imagenet
from bench.srdw.harness import key_for, parser
from srdw_fast.reproduction import markdown
from srdw_fast.srdw.close_calls import expected_changes
from srdw_fast.srdw.samples.looks import roughness
from srdw_fast.srdw.tilt.directions import head_inputs
from srdw_fast.vision.classifier import Classifier
from srdw_fast.vision.pixels import IMAGENET, Images, InputFormat

FALSE_ALARMS = 0.01
"""The share of real images that each filter is set to flag."""
HEADINGS = (
    *(
        "Model",
        "Seed",
        "CPU s",
        "Top-1 before",
        "Points lost",
        "Predictions kept",
        "Implied",
        "Samples",
        "In the original",
    ),
    *("JPEG 75", "Resized to 75%", "Pruned by 30%", "Restored", "Rough colour", "Rough brightness", "Odd features"),
)


def load(name: str, side: int) -> tuple[nn.Module, InputFormat]:
    library, _, name = name.partition(":")
    normalisation = IMAGENET
    if library == "transformers":
        model = transformers.AutoModelForImageClassification.from_pretrained(name)
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        normalisation = tuple(processor.image_mean), tuple(processor.image_std)
    elif library == "torchvision":
        model = torchvision.models.get_model(name)
        model.load_state_dict(timm.create_model(f"{name}.tv_in1k", pretrained=True).state_dict())
    else:
        model = timm.create_model(name, pretrained=True, **({"img_size": side} if name.startswith("vit") else {}))
        normalisation = model.pretrained_cfg["mean"], model.pretrained_cfg["std"]
    return model.eval(), InputFormat(3, side, side, *normalisation)


def halves(data: Path, form: InputFormat) -> list[Images]:
    inputs, labels = imagenet(form=form, data=data)
    images = Images(form.to_levels(inputs).round().byte(), labels, form)
    return list(map(images.subset, torch.randperm(len(images), generator=torch.Generator().manual_seed(0)).chunk(2)))


def caught(samples: Tensor, real: Tensor) -> int:
    """By a threshold on one score."""
    return int((samples > real.quantile(1 - FALSE_ALARMS)).sum())


def oddness(samples: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
    """The distance of each one's features to those of the nearest other real image."""
    return torch.cdist(samples, real).amin(1), torch.cdist(real, real).fill_diagonal_(torch.inf).amin(1)


def rows(name: str, side: int, data: Path, seeds: list[int], device: torch.device) -> Iterator[list[object]]:
    original, form = load(name, side)
    source, test = halves(data, form)
    unmarked = Classifier(original.to(device), form, device).logits(test.pixels).cpu()
    before = unmarked.argmax(1)
    for seed in seeds:
        model, key = copy.deepcopy(original), key_for(seed)
        with stopwatch(device) as elapsed:
            receipt = sf.srdw.protect(model, key, "Acme", source)
        samples, marked = sf.srdw.KeySamples.of(key, receipt).pixels, Classifier(model, form, device)
        features, logits = head_inputs(marked, test.pixels)
        lost = 100 * ((before == test.labels).double() - (logits.argmax(1) == test.labels).double())
        attacks = [sf.attacks.Preprocess(input_format=form, **how) for how in ({"jpeg": 75}, {"resize": 0.75})]
        suspects = [model, original, *(attack(model) for attack in (*attacks, sf.attacks.Prune(0.3)))]
        reports = [sf.srdw.verify(suspect, key, receipt) for suspect in suspects]
        matches = [f"{report.matches}, {report.p_value:.0e}" for report in reports]
        (brightness, colour), real = roughness(samples).T, torch.cat(list(map(roughness, test.pixels.split(20))))
        odd = oddness(head_inputs(marked, samples)[0], features)
        sf.restore(model, key, receipt)
        exact = all(map(torch.equal, model.state_dict().values(), original.state_dict().values()))
        yield [
            *(name, seed, f"{elapsed.cpu:.0f}", f"{(before == test.labels).double().mean():.1%}"),
            f"{lost.mean():.2f} ± {lost.std() / len(lost) ** 0.5:.2f}",
            *(
                f"{(logits.argmax(1) == before).double().mean():.1%}",
                f"{1 - expected_changes(unmarked, logits - unmarked, wary=False):.1%}",
                *matches,
                "yes" if exact else "NO",
            ),
            *(caught(colour, real[:, 1]), caught(brightness, real[:, 0]), caught(*odd)),
        ]


def main() -> None:
    options = parser(__doc__)
    options.add_argument("models", nargs="*", default=["timm:resnet50.a1_in1k"])
    options.add_argument("--side", type=int, default=224, help="of the images, in pixels")
    given = options.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    found = (row for name in given.models for row in rows(name, given.side, given.data, given.seeds, given.device))
    for line in markdown.lines(HEADINGS, found):
        print(line, flush=True)


if __name__ == "__main__":
    main()
