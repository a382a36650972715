"""What the manual's examples take for granted that the reader has: a model, a key, data sets and a few files."""

import copy
from functools import cache

import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import TensorDataset
from torchvision.transforms.functional import to_pil_image

import srdw_fast as sf

# These pages train the model, so they get one that is too small for the fingerprint to hold the message.
TRAINING = {"srdw.md", "transfer.md", "attacks.md"}
NETWORK = """from torch import nn


def build():
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 4, stride=4), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(256, {width}), nn.ReLU(), nn.Linear({width}, {width}), nn.ReLU(), nn.Linear({width}, 10)),
    )
"""


def blobs(count, seed, contrast=1.0):
    """Ten classes of 16x16 images, each a coarse pattern under noise."""
    patterns = torch.rand(10, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(count) % 10
    coarse = patterns[labels] + 0.15 * torch.randn(count, 3, 4, 4, generator=torch.Generator().manual_seed(seed))
    images = nn.functional.interpolate(contrast * coarse, 16, mode="bilinear").clamp(0, 1)
    return TensorDataset((images * 255).round() / 255, labels)


DATA = {"train_set": blobs(400, 1), "test_set": blobs(200, 2), "target_set": blobs(200, 3, contrast=0.6)}


@cache
def trained(source):
    torch.manual_seed(0)
    exec(source, scope := {})
    model, (images, labels) = scope["build"](), DATA["train_set"].tensors
    optimiser = torch.optim.Adam(model.parameters(), 1e-3)
    for batch in torch.randint(len(images), (40, 32)):
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimiser.step()
        optimiser.zero_grad()
    return model.eval()


def photo(seed):
    coarse = torch.rand(1, 3, 6, 8, generator=torch.Generator().manual_seed(seed))
    return to_pil_image(nn.functional.interpolate(0.2 + 0.6 * coarse, (192, 256), mode="bicubic")[0].clamp(0, 1))


def prepare(folder, page, key):
    """Writes the files, and returns the Python names."""
    source = NETWORK.format(width=128 if page.name in TRAINING else 2048)
    model = copy.deepcopy(trained(source))
    (folder / "network.py").write_text(source)
    save_file(model.state_dict(), folder / "model.safetensors")
    key.save(folder / "owner.key")
    (folder / "owner.key.pub").write_bytes(key.public_pem())
    (folder / "licensees.txt").write_text("Acme\nGlobex\nInitech\n")
    pictures = {"photo.jpg": photo(0), "album/1.jpg": photo(1), "album/2.png": photo(2)}
    pictures |= {f"photos/{number}.jpg": photo(number) for number in range(12)}
    for name, data in (("images", DATA["train_set"]), ("sketches", DATA["target_set"])):
        pictures |= {f"{name}/{label}/{at}.png": to_pil_image(image) for at, (image, label) in enumerate(data)}
    for name, picture in pictures.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        picture.save(folder / name)
    return {"sf": sf, "torch": torch, "key": key, "model": model, **DATA}
