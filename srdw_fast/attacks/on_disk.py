"""Attacks on checkpoints. Each step that is examined is written to a temporary copy, and judged from that."""

import shutil
import tempfile
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import nn

from srdw_fast import progress, transfer
from srdw_fast.attacks.containers import Files
from srdw_fast.attacks.graphs.folding import FoldBatchNorm
from srdw_fast.attacks.learning import NewHead
from srdw_fast.attacks.networks import load_network, save_network
from srdw_fast.attacks.preprocessing import Preprocess
from srdw_fast.attacks.stack import Attack, apply, check_stack
from srdw_fast.checkpoints import Checkpoint, locate
from srdw_fast.devices import choose_device
from srdw_fast.errors import InputError
from srdw_fast.files import PathLike
from srdw_fast.forensics.examining import verify
from srdw_fast.keys import Key
from srdw_fast.marks import chance
from srdw_fast.protection import Receipt, Report
from srdw_fast.protection.receipt import parts_in
from srdw_fast.protection.report import convinces, p_value
from srdw_fast.release import outputs
from srdw_fast.release.shipping import held_back
from srdw_fast.results import plain
from srdw_fast.srdw.blackbox import KeyReport, query
from srdw_fast.srdw.loading import declared_format
from srdw_fast.srdw.samples.key_samples import KeySamples
from srdw_fast.staging import staging
from srdw_fast.stored.key_samples import ATTACHMENT
from srdw_fast.transfer.training import device_of, images_of
from srdw_fast.vision.classifier import Classifier
from srdw_fast.vision.pixels import Images, InputFormat


@dataclass(frozen=True)
class Finding:
    """What remains of the marks and of the model after some of the attacks. None stands for "not measured"."""

    step: int
    """How many attacks have been made: 0 for the model as it was given."""
    report: Report | None
    """What `verify` found, if a key was given."""
    key_samples: KeyReport | None
    """How many key samples match, if the receipt holds any."""
    accuracy: float | None
    """The accuracy on the test images, if there are any."""

    @property
    def log10_p(self) -> float | None:
        """The better of the weights' bound and the key samples', corrected for trying both."""
        bounds = [found.log10_p for found in (self.report, self.key_samples) if found]
        return chance.among(min(bounds), len(bounds)) if bounds else None

    @property
    def p_value(self) -> float | None:
        """`log10_p` as a probability."""
        return None if self.log10_p is None else p_value(self.log10_p)

    @property
    def owned(self) -> bool | None:
        """Whether `p_value` is at most `THRESHOLD`."""
        return None if self.log10_p is None else convinces(self.log10_p)

    def to_dict(self) -> dict[str, Any]:
        return {"owned": self.owned, "p_value": self.p_value, "log10_p": self.log10_p, **plain(self)}


def attack_checkpoint(
    model: PathLike,
    attacks: Sequence[Attack],
    output: PathLike | None = None,
    *,
    key: Key | None = None,
    receipt: Receipt | PathLike | None = None,
    original: PathLike | None = None,
    test_data: Any = None,
    architecture: str | None = None,
    input_format: InputFormat | None = None,
    device: torch.device | str | None = None,
    overwrite: bool = False,
    on_finding: Callable[[Finding], None] | None = None,
) -> list[Finding]:
    """Attacks a file, a folder or a hub model, and writes the result to `output` in the same form.

    With `key` or `test_data` it examines the model before the attacks and after each. `receipt` and `original` are as
    for `verify`, and the receipt also gives the key samples. `on_finding` is called as each finding is made.
    The network runs on `device`, by default a GPU if one can be used.
    """
    check_stack(attacks)
    place = choose_device(device) if device else None  # Attacks on the weights alone leave the GPU untouched.
    examining = key is not None or test_data is not None
    if key is None and (receipt or original):
        raise InputError("a receipt or an original is of use only with the key")
    if output is None and not examining:
        raise InputError("give an output to write, or a key or test data with which to examine each step")
    root, target = locate(model), None if output is None else Path(output)
    others = [other for attack in attacks for other in getattr(attack, "others", ())]
    inputs = [
        Path(path) for path in (receipt, original, *others) if isinstance(path, str | Path) and Path(path).exists()
    ]
    if target:
        outputs.check_output(root, target, overwrite, inputs)
        source = Checkpoint(root)
        for note in (*source.notes, *(f"held back {name}: {why}" for name, why in held_back(source).items())):
            warnings.warn(note, stacklevel=2)
    subject = _Subject(root, architecture, input_format, _key_samples(key, receipt), place)
    attacks = [subject.fitted(attack) for attack in attacks]
    images = None if test_data is None else subject.images(test_data)
    if images is not None and not any(isinstance(attack, NewHead) for attack in attacks):
        _check_classes(test_data, Classifier(subject.network(), images.format, device_of(subject.network())).classes)
    if images is None and subject.samples is None and any(isinstance(attack, Preprocess) for attack in attacks):
        raise InputError("preprocessing changes no weight: it shows only in key samples (a receipt) or in accuracy")

    findings: list[Finding] = []

    def examine() -> None:
        report = None if key is None else verify(subject.root, key, receipt, original)
        answers = query(subject.served(), key, subject.samples) if key and subject.samples else None
        accuracy = None if images is None else transfer.accuracy(subject.served(), images)
        findings.append(Finding(len(findings), report, answers, accuracy))
        if on_finding:
            on_finding(findings[-1])

    # Where nothing is examined, neighbours of one kind share a pass over the files.
    passes = [[a] for a in attacks] if examining else [list(g) for _, g in groupby(attacks, lambda a: a.needs_network)]
    with ExitStack() as stack:
        stage = stack.enter_context(staging(target.parent) if target else tempfile.TemporaryDirectory())
        step = stack.enter_context(progress.steps("attack", len(passes)))
        if examining:
            examine()
        for number, group in enumerate(passes):
            step(type(group[0]).__name__)
            subject.undergo(group, Path(str(stage), str(number)))
            if examining:
                examine()
        if target:
            if subject.root == root:
                raise InputError("preprocessing changes no weight, so there is nothing to write")
            outputs.deliver(subject.root, root, target, overwrite, inputs)
    return findings


class _Subject:
    """The checkpoint as it is now, and the filters that stand before it."""

    def __init__(
        self,
        root: Path,
        architecture: str | None,
        form: InputFormat | None,
        samples: KeySamples | None,
        device: torch.device | None,
    ) -> None:
        self.root, self.samples, self._architecture, self._device = root, samples, architecture, device
        self._format = form or (samples.format if samples else None)
        self._network: nn.Module | None = None
        self._images: dict[int, Images] = {}
        self._filters: list[Attack] = []
        self._folder: Path | None = None
        if samples and not architecture and not (root / "config.json").is_file():
            warnings.warn("the key samples are not tried, since no architecture is given", stacklevel=3)
            self.samples = None

    def network(self) -> nn.Module:
        if self._network is None:
            self._device = self._device or choose_device()
            self._network = load_network(self.root, self._architecture).to(self._device)
            self._format = self._format or declared_format(self.root, self._network)
        return self._network

    def served(self) -> nn.Module:
        return apply(self.network(), *self._filters) if self._filters else self.network()

    def images(self, data: Any) -> Images:
        if id(data) not in self._images:
            self._images[id(data)] = images_of(self.network(), data, self._format)
            self._format = self._images[id(data)].format
        return self._images[id(data)]

    def fitted(self, attack: Any) -> Attack:
        """The attack with its data read and this model's input filled in, so that bad input is refused at once."""
        if not attack.needs_network:
            return attack
        network, changes = self.network(), dict[str, Any]()
        if getattr(attack, "input_format", True) is None:
            for name in ("data", "source", "target"):
                if (data := getattr(attack, name, None)) is not None and not isinstance(data, list | tuple):
                    changes[name] = self.images(data)
            changes["input_format"] = self._format
        if isinstance(attack, FoldBatchNorm):
            changes["keep_layers"] = True
        if getattr(attack, "example", True) is None and self._format:
            pixels = torch.randint(256, (2, *self._format.shape), generator=torch.Generator().manual_seed(0))
            changes["example"] = self._format.to_input(pixels).to(next(network.parameters()))
        return replace(attack, **changes) if changes else attack

    def undergo(self, attacks: list[Attack], folder: Path) -> None:
        """Writes the result in the new `folder`, and removes the one before."""
        if isinstance(attacks[0], Preprocess):
            self._filters += attacks
            return
        folder.mkdir()
        path = folder / (self.root.name if self.root.is_file() else "model")
        if attacks[0].needs_network:
            save_network(apply(self.network(), *attacks), self.root, self._architecture, path)
        else:
            files = Files(self.root)
            files.write([apply(state, *attacks) for state in files.sets], path)
        if self._folder:
            shutil.rmtree(self._folder)
        self.root, self._folder, self._network = path, folder, None


def _check_classes(data: Any, count: int) -> None:
    """Folders are numbered in sorted order, so one that is missing shifts the labels of all that follow it."""
    names = list(getattr(data, "classes", ()))
    if names and len(names) != count and names != [str(number) for number in range(len(names))]:
        raise InputError(f"the model has {count} classes and the labelled images {len(names)}: give a folder for each")


def _key_samples(key: Key | None, receipt: Receipt | PathLike | None) -> KeySamples | None:
    held = [part.attachments for part in parts_in(receipt, key).values()] if key else []
    return next((KeySamples.from_bytes(found[ATTACHMENT]) for found in held if ATTACHMENT in found), None)
