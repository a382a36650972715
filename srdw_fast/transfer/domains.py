"""The data sets of the SRDW paper's Table 2, from a folder of samples or of the full sets.

| Data | Layouts under the folder |
| MNIST | mnist/ or MNIST/raw/, with the IDX files |
| CIFAR-10, STL-10 | cifar10/ and stl10/, each with train/CLASS/ and test/CLASS/; or torchvision's own files |
| PACS | pacs/DOMAIN/CLASS/ |
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from srdw_fast.errors import InputError
from srdw_fast.extras import require
from srdw_fast.files import PathLike
from srdw_fast.vision.datasets import IdxImages, ImageTree
from srdw_fast.vision.pixels import IMAGENET, Images, InputFormat, from_picture, read_images
from srdw_fast.vision.seeding import seeded

ANGLES = (0, 15, 30, 45, 60, 75, 90)
SHARED_CLASSES = ("airplane", "bird", "car", "cat", "deer", "dog", "horse", "ship", "truck")
PACS_CLASSES = ("dog", "elephant", "giraffe", "guitar", "horse", "house", "person")
PACS_DOMAINS = {"A": "art_painting", "C": "cartoon", "P": "photo", "S": "sketch"}
VALIDATION_SHARE = 0.1


@dataclass(frozen=True)
class Domain:
    train: Images
    validation: Images
    """Labelled images that the owner never trains on."""
    test: Images

    @classmethod
    def joined(cls, domains: Sequence["Domain"]) -> "Domain":
        names = ("train", "validation", "test")
        return cls(*(Images.joined([getattr(domain, name) for domain in domains]) for name in names))


def rotated_mnist(root: PathLike, angle: int, download: bool = False) -> Domain:
    """The digits of one angle. Each training digit belongs to one of the seven angles, and each test digit to two."""
    if angle not in ANGLES:
        raise InputError(f"the angle must be one of {', '.join(map(str, ANGLES))}; found {angle!r}")
    if download and not _child(Path(root), "mnist"):
        require("torchvision.datasets", "downloading").MNIST(root, download=True)
    folder, place, form = _needed(root, "mnist"), ANGLES.index(angle), InputFormat(1, 28, 28)

    def rotated(split: str, every: int) -> Images:
        files = sorted(folder.rglob(f"{split}-images*idx3-ubyte*"))
        if not files:
            raise InputError(f"{folder} has no {split}-images-idx3-ubyte file")
        digits = IdxImages(files[0])
        chosen = _shuffled(len(digits))[place % every :: every].tolist()
        pictures = [digits[index][0].rotate(angle, Image.Resampling.BILINEAR) for index in chosen]
        pixels = torch.stack([from_picture(picture, form.shape) for picture in pictures])
        return Images(pixels, torch.tensor(digits.labels[chosen]).long(), form)

    # 0 and 90 degrees, the paper's target, then share the whole test set between them.
    test = rotated("t10k", 1)
    return Domain(*_split(rotated("train", len(ANGLES))), test.subset(torch.arange(int(angle > 45), len(test), 2)))


def cifar10(root: PathLike, download: bool = False) -> Domain:
    """The nine classes that it shares with STL-10."""
    return _shared(root, "cifar10", "CIFAR10", [{"train": True}, {"train": False}], download)


def stl10(root: PathLike, download: bool = False) -> Domain:
    """The nine classes that it shares with CIFAR-10, at 32 pixels."""
    return _shared(root, "stl10", "STL10", [{"split": "train"}, {"split": "test"}], download)


def pacs(root: PathLike, domain: str, side: int = 224) -> Domain:
    """A, C, P or S. As is usual for PACS, a target is tested on the images that it was adapted on without labels."""
    if domain not in PACS_DOMAINS:
        raise InputError(f"the domain must be one of {', '.join(PACS_DOMAINS)}; found {domain!r}")
    tree = ImageTree(_needed(_needed(root, "pacs"), PACS_DOMAINS[domain]))
    train, validation = _split(_by_class(tree, PACS_CLASSES, InputFormat(3, side, side, *IMAGENET), str(tree.root)))
    return Domain(train, validation, train)


def _shared(root: PathLike, name: str, class_name: str, splits: list[dict[str, Any]], download: bool) -> Domain:
    if folder := _child(Path(root), name):
        pieces = [ImageTree(_needed(folder, split)) for split in ("train", "test")]
    else:
        try:
            opener = getattr(require("torchvision.datasets", f"reading {class_name}"), class_name)
            pieces = [opener(root, download=download, **split) for split in splits]
        except RuntimeError as error:
            raise InputError(f"{root} has no folder {name}, and torchvision finds no {class_name} there") from error
    train, test = (_by_class(piece, SHARED_CLASSES, InputFormat(3, 32, 32), name) for piece in pieces)
    return Domain(*_split(train), test)


def _by_class(dataset: Any, classes: Sequence[str], form: InputFormat, name: str) -> Images:
    """Numbered as in `classes`, by name: sorted folders put the same class at different places."""
    names = [given.casefold().replace("automobile", "car") for given in dataset.classes]
    if missing := [wanted for wanted in classes if wanted not in names]:
        raise InputError(f"{name} has no class {missing[0]!r}; it has {', '.join(dataset.classes) or 'none'}")
    with seeded(0, torch.device("cpu")):
        images = read_images(dataset, form, len(dataset), name)
    # The last entry serves unlabelled images, whose label is -1.
    numbers = torch.tensor([classes.index(given) if given in classes else -1 for given in [*names, ""]])[images.labels]
    return Images(images.pixels, numbers, form).subset(numbers >= 0)


def _split(images: Images) -> tuple[Images, Images]:
    validation, train = _shuffled(len(images)).tensor_split([round(VALIDATION_SHARE * len(images))])
    return images.subset(train), images.subset(validation)


def _shuffled(count: int) -> torch.Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))


def _child(folder: Path, name: str) -> Path | None:
    """In any letter case, and with or without hyphens, spaces and underscores."""

    def plain(text: str) -> str:
        return "".join(filter(str.isalnum, text.casefold()))

    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    return next((path for path in sorted(folder.iterdir()) if path.is_dir() and plain(path.name) == plain(name)), None)


def _needed(folder: PathLike, name: str) -> Path:
    if found := _child(Path(folder), name):
        return found
    raise InputError(f"{folder} has no folder called {name}")
