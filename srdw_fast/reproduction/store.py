"""A folder of finished work, so that a run can stop anywhere and go on. Each file appears whole or not at all."""

import json
from collections.abc import Callable, Iterator
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save
from torch import nn

from srdw_fast.errors import InputError
from srdw_fast.files import write_new
from srdw_fast.protection import Receipt
from srdw_fast.reproduction.srdw.scales import Scale

Row = dict[str, Any]


class Store:
    def __init__(self, root: Path, scale: Scale) -> None:
        """Refuses a folder that holds anything else, or a run of another scale. Cases and seeds may be added."""
        self.root, marker = root, root / "scale.json"
        described = {name: value for name, value in asdict(scale).items() if name not in ("cases", "seeds")}
        text = json.dumps({"version": version("srdw-fast"), **described}, indent=1).encode()
        if not marker.exists():
            if root.exists() and (not root.is_dir() or any(root.iterdir())):
                raise InputError(f"{root} exists and holds no earlier run: choose a new or empty folder")
            root.mkdir(parents=True, exist_ok=True)
            write_new(marker, text)
        elif marker.read_bytes() != text:
            raise InputError(f"{root} holds a run of another scale or version: choose another folder")

    def result(self, name: str, measure: Callable[[], Row]) -> None:
        path = self._path("results", f"{name}.json")
        if not path.exists():
            write_new(path, json.dumps(measure()).encode(), overwrite=True)

    def results(self) -> Iterator[Row]:
        for path in sorted(self.root.glob("results/*/*.json")):
            try:
                yield json.loads(path.read_bytes())
            except ValueError as error:
                raise InputError(f"{path} is damaged: delete it, and it will be measured again") from error

    def model(self, name: str, build: Callable[[], nn.Module], make: Callable[[], nn.Module]) -> nn.Module:
        """`make` trains it the first time. Later, its weights are read into what `build` gives."""
        path = self._path("models", f"{name}.safetensors")
        if not path.exists():
            write_new(path, save({name: t.cpu().contiguous() for name, t in make().state_dict().items()}), True)
        model = build()
        model.load_state_dict(load_file(path))
        return model.eval()

    def marked(
        self, name: str, build: Callable[[], nn.Module], make: Callable[[], tuple[nn.Module, Receipt]]
    ) -> tuple[nn.Module, Receipt]:
        path = self._path("models", f"{name}.receipt")

        def with_receipt() -> nn.Module:
            model, receipt = make()
            receipt.save(path, overwrite=True)
            return model

        return self.model(name, build, with_receipt), Receipt.load(path)

    def _path(self, folder: str, name: str) -> Path:
        path = self.root / folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path
