"""A checkpoint as a network that can be run, and an attacked network as a checkpoint again."""

import json
from pathlib import Path
from typing import Any

from torch import nn

from srdw_fast.attacks.containers import Files
from srdw_fast.checkpoints import is_stored, locate
from srdw_fast.errors import InputError, first_line
from srdw_fast.extras import require
from srdw_fast.marks.names import plain_names
from srdw_fast.ops import Weights
from srdw_fast.srdw.loading import load_classifier, only_set, read_json, runnable


def opened(model: Any, needs_network: bool = True, architecture: str | None = None) -> Any:
    """The network at a path or a hub id or, if they are enough, its tensors. Any other model is given back as it is."""
    if not is_stored(model):
        return runnable(model, architecture)
    root = locate(model)
    return load_network(root, architecture) if needs_network or architecture else only_set(root).tensors()


def load_network(root: Path, architecture: str | None) -> nn.Module:
    """What `load_classifier` builds, or any other model that the transformers library has a class for."""
    if only_set(root).exported:
        raise InputError(f"{root} is ONNX, which is not run: only the attacks on weights apply")
    classes = None if architecture else read_json(root / "config.json").get("architectures")
    if not classes or "ImageClassification" in str(classes):
        return _retied(load_classifier(root, architecture))
    transformers = require("transformers", f"building {root}")
    try:
        kind = getattr(transformers, classes[0])
        if not issubclass(kind, transformers.PreTrainedModel):
            raise TypeError(f"{classes[0]} is not a model")
        model, info = kind.from_pretrained(root, dtype="auto", local_files_only=True, output_loading_info=True)
    except Exception as error:  # The library raises what it likes.
        raise InputError(f"cannot build {root}: {first_line(error)}") from error
    if missing := info["missing_keys"]:
        raise InputError(f"{root} is not a whole {classes[0]}: it lacks {min(missing)!r}")
    return model


def save_network(network: Any, source: Path, architecture: str | None, path: Path) -> None:
    """Writes it in the form of `source`, from which it was loaded."""
    files, config = Files(source), {} if architecture else read_json(source / "config.json")
    if "model_type" in config and hasattr(network, "save_pretrained"):  # Only the library knows its names on disk.
        network.save_pretrained(path)
        files.copy_others(path)
        return
    state, plain = network.state_dict(), plain_names(list(files.sets[0]))
    if lost := set(plain.values()) - state.keys():
        raise InputError(f"the attacked network has no {min(lost)!r}, so it cannot be stored in this checkpoint's form")
    files.write([{name: state[own].cpu() for name, own in plain.items()}], path)
    if config.get("num_classes") not in (None, classes := getattr(network, "num_classes", None)):  # timm
        config = {name: value for name, value in config.items() if not name.startswith("label_")}
        for fields in (config, config.get("pretrained_cfg") or {}, config.get("model_args") or {}):
            fields["num_classes"] = classes
        (path / "config.json").write_text(json.dumps(config, indent=2))


def _retied(network: nn.Module) -> nn.Module:
    """Loading makes tied parameters into several over one memory, which training would separate."""
    for entry in Weights(network).trainable:
        for name in entry.names[1:]:
            layer, _, attribute = name.rpartition(".")
            setattr(network.get_submodule(layer), attribute, network.get_parameter(entry.name))
    return network
