"""One case under one seed: its data, and its models from the source to the marked target."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from srdw_fast import srdw, transfer
from srdw_fast.keys import Key
from srdw_fast.protection import Receipt
from srdw_fast.reproduction.srdw.cases import Case
from srdw_fast.reproduction.srdw.scales import Scale
from srdw_fast.reproduction.store import Store
from srdw_fast.transfer import domains, networks
from srdw_fast.transfer.domains import Domain
from srdw_fast.vision.classifier import copy_of
from srdw_fast.vision.pixels import Images
from srdw_fast.vision.seeding import seeded

MESSAGE, KEY_SAMPLES = "Acme / licensee 17", 40
SOURCE_NETWORKS: dict[str, Callable[[], nn.Module]] = {
    "skd": networks.lenet5,
    "dann": networks.dann_classifier,
    "mdda": networks.alexnet,
    "rfa": networks.resnet50,
}


@dataclass(frozen=True)
class Marked:
    model: nn.Module
    receipt: Receipt
    unmarked: nn.Module


def open_domain(root: Path, name: str, pacs_side: int, download: bool) -> Domain:
    if name.isdigit():
        return domains.rotated_mnist(root, int(name), download)
    if name in domains.PACS_DOMAINS:
        return domains.pacs(root, name, pacs_side)
    return {"CIFAR": domains.cifar10, "STL": domains.stl10}[name](root, download)


class Trial:
    def __init__(
        self, case: Case, seed: int, scale: Scale, store: Store, domain: Callable[[str], Domain], device: torch.device
    ) -> None:
        self.case, self.seed, self.scale, self.store, self.device = case, seed, scale, store, device
        self.name, self.recipe, self._domain = f"{case.name}-{seed}", scale.recipes[case.method], domain
        self.key = self.key_of("owner")

    def key_of(self, who: str) -> Key:
        """Public, and so of no use outside an experiment."""
        return Key(hashlib.sha256(f"{who} {self.seed}".encode()).digest())

    @cached_property
    def source(self) -> Domain:
        """With the expanded domain."""
        return Domain.joined([self._domain(name) for name in (*self.case.sources, *self.case.expanded)])

    @cached_property
    def target(self) -> Domain:
        return Domain.joined([self._domain(name) for name in self.case.targets])

    @cached_property
    def unlabelled(self) -> Images:
        return self.target.train.unlabelled()

    @cached_property
    def both(self) -> Images:
        return Images.joined([self.source.train, self.unlabelled])

    @cached_property
    def test(self) -> Images:
        """The target's, evenly thinned."""
        return self.target.test.subset(slice(None, None, -(-len(self.target.test) // self.scale.test_images)))

    @cached_property
    def validation(self) -> Images:
        """What a thief fine-tunes on: labelled images of both domains."""
        return Images.joined([self.source.validation, self.target.validation])

    def source_network(self) -> nn.Module:
        with seeded(self.seed, self.device):
            return SOURCE_NETWORKS[self.case.method]().to(self.device)

    def target_network(self) -> nn.Module:
        if self.case.method != "skd":
            return self.source_network()
        with seeded(self.seed, self.device):
            return networks.skd_student().to(self.device)

    def teacher(self) -> nn.Module | None:
        """RFA's: ResNet-50 as ImageNet left it, which is not adversarially trained. Elsewhere, the model itself."""
        return networks.resnet50(1000).to(self.device) if self.case.method == "rfa" else None

    @cached_property
    def source_model(self) -> nn.Module:
        def make() -> nn.Module:
            data = Images.joined([self._domain(name).train for name in self.case.sources])
            return transfer.train(self.source_network(), data, replace(self.recipe.source, seed=self.seed))

        return self.store.model(f"{self.name}/source", self.source_network, make)

    def source_only(self) -> nn.Module:
        """What the transfer's labelled images and steps give without the target."""
        start = self.target_network() if self.case.method == "skd" else self.source_model
        return transfer.train(start, self.source.train, replace(self.recipe.transfer, seed=self.seed))

    def adapted(self, model: nn.Module) -> nn.Module:
        """The owner's transfer."""
        schedule, method = replace(self.recipe.transfer, seed=self.seed), self.case.method
        if method == "skd":
            teacher = transfer.train(model, self.source.train, schedule)
            shorter = replace(schedule, steps=max(2, schedule.steps // 2))
            teacher = transfer.self_train(teacher, self.source.train, self.unlabelled, shorter)
            return transfer.skd(self.target_network(), teacher, self.both, schedule)
        if method == "rfa":
            return transfer.rfa(model, self.source.train, self.unlabelled, schedule, self.teacher())
        return getattr(transfer, method)(model, self.source.train, self.unlabelled, schedule)

    def protected(
        self, unmarked: nn.Module, count: int = KEY_SAMPLES, payload: bytes | None = None, **changes: Any
    ) -> Marked:
        model, settings = copy_of(unmarked), replace(self.recipe.settings, **changes)
        data = self.source.train, self.unlabelled
        return Marked(
            model, srdw.protect(model, self.key, MESSAGE, *data, count, settings=settings, payload=payload), unmarked
        )

    @cached_property
    def marked_source(self) -> Marked:
        def make() -> tuple[nn.Module, Receipt]:
            marked = self.protected(self.source_model)
            return marked.model, marked.receipt

        return Marked(*self.store.marked(f"{self.name}/marked-source", self.source_network, make), self.source_model)

    def target_model(self, source_model: nn.Module | None = None) -> nn.Module:
        """Unmarked."""

        def make() -> nn.Module:
            return self.adapted(self.source_model if source_model is None else source_model)

        return self.store.model(f"{self.name}/target", self.target_network, make)

    @cached_property
    def marked_target(self) -> Marked:
        def make() -> tuple[nn.Module, Receipt]:
            source, data = self.marked_source, (self.source.train, self.unlabelled)
            return srdw.carry(
                source.model, self.key, source.receipt, self.target_model, *data, settings=self.recipe.settings
            )

        return Marked(*self.store.marked(f"{self.name}/marked-target", self.target_network, make), self.target_model())
