"""What runs or trains an image classifier: the attacks, the transfer methods, and tracing from answers."""

import copy
import pathlib
from collections.abc import Iterator
from functools import partial

import torch
import torchvision
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import TensorDataset
from torchvision.transforms.functional import to_pil_image

import srdw_fast as sf
from bench.clock import Call
from bench.paths.commands import command
from bench.paths.limits import on_weights, starting
from bench.paths.marks import MARK, licensees
from bench.paths.path import Path
from bench.protection.subjects import MESSAGE, key

NETWORKS = ("mnasnet0_5", "regnet_x_1_6gf", "resnext101_32x8d")
_BATCH, _BATCHES, _SIDE, _CLASSES = 8, 4, 64, 4
_SHORT = f"steps={_BATCHES},batch={_BATCH}"
_COPIED, _RUN = {"read": 1, "copy": 1}, {"copy": 1, "forward": _BATCHES}
_ATTACKS = {
    "prune:0.4": _COPIED,
    "quantise:8": _COPIED,
    "noise:0.1": {"draw": 1, "copy": 1},
    "overwrite": MARK,
    "permute": {"copy": 1, "forward": 1},
    "fold": {"copy": 1, "forward": 1},
    "cut-channels:0.3": {"copy": 1, "forward": 1},
    "recalibrate": _RUN,
    f"new-head:{_SHORT}": _RUN,
    f"fine-tune:{_SHORT}": {"step": _BATCHES},
    f"distil:{_SHORT}": {"step": _BATCHES, "forward": _BATCHES},
    f"adapt:dann,{_SHORT}": {"step": 2 * _BATCHES},
    f"adapt:rfa,{_SHORT}": {"step": 2 * _BATCHES, "forward": 2 * _BATCHES},
    f"adapt:mdda,{_SHORT}": {"step": 2 * _BATCHES, "forward": 3 * _BATCHES},
}
_BY_COMMAND = ("prune", "permute", "fine-tune")


def prepared(name: str, folder: pathlib.Path) -> tuple[dict[str, Call], Iterator[Path]]:
    """The weights are random. Batch norms take their statistics from the images, so that the outputs stay finite."""
    torch.manual_seed(0)
    count = _BATCH * _BATCHES
    data = TensorDataset(torch.randint(256, (count, 3, _SIDE, _SIDE)) / 255, torch.arange(count) % _CLASSES)
    model = sf.attacks.RecalibrateBatchNorm(data)(torchvision.models.get_model(name, num_classes=_CLASSES)).eval()
    save_file({n: t.contiguous() for n, t in model.state_dict().items()}, file := folder / "model.safetensors")
    (images, labels), trained = data[:_BATCH], copy.deepcopy(model).train()
    optimiser = torch.optim.Adam(trained.parameters(), fused=True)

    def step() -> None:
        optimiser.zero_grad()
        nn.functional.cross_entropy(trained(images), labels).backward()
        optimiser.step()

    own: dict[str, Call] = {
        "draw": torch.empty(sum(parameter.numel() for parameter in model.parameters())).normal_,
        "forward": partial(torch.no_grad()(model), images),
        "step": step,
        "start": starting("torchvision"),
    }
    return on_weights(list(model.state_dict().values()), file) | own, _paths(name, model, data, folder)


def _paths(name: str, model: nn.Module, data: TensorDataset, folder: pathlib.Path) -> Iterator[Path]:
    for at, (image, label) in enumerate(zip(*data.tensors, strict=True)):
        (folder / f"images/{label}").mkdir(parents=True, exist_ok=True)
        to_pil_image(image).save(folder / f"images/{label}/{at}.png")
    given = f"--data images --architecture torchvision:{name} --shape 3x{_SIDE}x{_SIDE} -o out.safetensors"
    for text, limit in _ATTACKS.items():
        short = text.replace(_SHORT, "").rstrip(":,")
        yield Path(f"attack {short}", partial(sf.attacks.parse(text, data, data), model), limit)
        if text.startswith(_BY_COMMAND):
            line = f"attack model.safetensors {text} {given}"
            yield command(f"attack {short}", line, {"start": 1, "write": 1} | limit, folder)

    leak, questions = copy.deepcopy(model), data.tensors[0].split(_BATCH)
    sf.protect(leak, key(), MESSAGE)
    batches = [(images, torch.no_grad()(leak)(images)) for images in questions]
    call = partial(sf.trace_answers, model, key(), licensees(10_000), batches)
    limit = {"step": _BATCHES, "forward": 2 * _BATCHES, "name": 10_000}
    yield Path("trace_answers", call, limit, check=lambda found: found.answers == len(data))
