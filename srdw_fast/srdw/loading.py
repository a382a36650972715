"""A checkpoint as a classifier that can be run. Code comes only from installed libraries, or a file the user names."""

import json
import pkgutil
import runpy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from srdw_fast.checkpoints import Checkpoint, is_stored, locate
from srdw_fast.errors import InputError, SrdwError, first_line
from srdw_fast.extras import require
from srdw_fast.files import read_limited
from srdw_fast.marks.names import plain_names
from srdw_fast.release.shipping import networks_in
from srdw_fast.vision.pixels import IMAGENET, InputFormat

ARCHITECTURES = "timm:NAME, torchvision:NAME, FILE.py:FUNCTION or MODULE:FUNCTION"
MAX_CONFIG_BYTES = 1 << 24


def runnable(model: Any, architecture: str | None = None) -> Any:
    """The classifier at a path or a hub id. Any other model is given back as it is."""
    if is_stored(model):
        return load_classifier(locate(model), architecture)
    if architecture is not None:
        raise InputError(f"`architecture` is for a path or a hub id, not for a {type(model).__name__}")
    return model


def only_set(root: Path) -> Checkpoint:
    checkpoint = networks_in(Checkpoint(root))
    if len(checkpoint.parts) > 1:
        raise InputError(f"{root} holds several sets of weights ({', '.join(checkpoint.parts)}): keep one")
    return checkpoint


def load_classifier(root: Path, architecture: str | None = None) -> nn.Module:
    """A timm or transformers folder says what it is. A bare weight file needs `architecture`."""
    try:
        if architecture is not None:
            return _filled(_builder(architecture), root)
        config = read_json(root / "config.json")
        if "architecture" in config:
            timm = require("timm", f"building {root}")
            return _filled(lambda **options: timm.create_model(f"local-dir:{root}", **options), root)
        if "model_type" in config:
            return _from_transformers(root)
    except SrdwError:
        raise
    except Exception as error:  # Each library, and the user's own function, raises what it likes.
        raise InputError(f"cannot build {architecture or root}: {first_line(error)}") from error
    raise InputError(f"{root} does not say which network it is: give its architecture as {ARCHITECTURES}")


def declared_format(root: Path, model: nn.Module) -> InputFormat | None:
    """The input that a transformers folder declares, or that torchvision's models take. timm's carry their own."""
    if type(model).__module__.startswith("torchvision."):
        return InputFormat(3, 224, 224, *IMAGENET)
    config = read_json(root / "preprocessor_config.json")
    size = config.get("crop_size") or config.get("size")
    if size is None:
        return None
    try:
        if isinstance(size, dict):
            height, width = (int(size.get(side) or size["shortest_edge"]) for side in ("height", "width"))
        else:
            height = width = int(size)
        mean, std = (config["image_mean"], config["image_std"]) if config.get("do_normalize", True) else ([0], [1])
        channels = getattr(getattr(model, "config", None), "num_channels", 3)
        return InputFormat(channels, height, width, tuple(map(float, mean)), tuple(map(float, std)))
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{root}/preprocessor_config.json gives no usable size, mean and std: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    """Empty where there is no such file."""
    try:
        fields = json.loads(read_limited(path, MAX_CONFIG_BYTES, "a configuration")) if path.is_file() else {}
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}") from error
    if not isinstance(fields, dict):
        raise InputError(f"{path} must hold a JSON object")
    return fields


def _builder(architecture: str) -> Callable[..., nn.Module]:
    home, _, name = architecture.rpartition(":")
    if not home or not name:
        raise InputError(f"the architecture must be {ARCHITECTURES}; found {architecture!r}")
    if home == "timm":
        timm = require("timm", f"building {architecture}")
        return lambda **options: timm.create_model(name, **options)
    if home == "torchvision":
        torchvision = require("torchvision", f"building {architecture}")
        return lambda **options: torchvision.models.get_model(name, **options)
    function = runpy.run_path(home).get(name) if home.endswith(".py") else pkgutil.resolve_name(architecture)
    if not callable(function):
        raise InputError(f"{home} has no function or class called {name!r}")
    return lambda **_: function()


def _filled(build: Callable[..., nn.Module], root: Path) -> nn.Module:
    stored = networks_in(Checkpoint(root)).tensors()
    state = {plain: stored[name] for name, plain in plain_names(list(stored)).items()}
    model = build()
    if misfits := _misfits(model, state):  # Most often a head with its own number of classes.
        model = build(num_classes=len(state[misfits[-1]]))
        name = misfits[-1].rpartition(".")[0]
        if isinstance(head := model.get_submodule(name), nn.Linear) and name:  # The user's function takes no options.
            model.set_submodule(name, nn.Linear(head.in_features, len(state[misfits[-1]]), head.bias is not None))
    expected = {name for name in model.state_dict() if not name.endswith("num_batches_tracked")}
    extra = state.keys() - model.state_dict().keys()
    for problem, names in (("lacks", expected - state.keys()), ("adds", extra), ("reshapes", _misfits(model, state))):
        if names:
            raise InputError(f"{root} does not fit the architecture: it {problem} {min(names)!r} ({len(names)} in all)")
    own = model.state_dict()  # It states each module's version, without which some refuse to load.
    own.update(state)
    model.load_state_dict(own, assign=True)
    return model.eval()


def _misfits(model: nn.Module, state: Mapping[str, Tensor]) -> list[str]:
    return [name for name, tensor in model.state_dict().items() if name in state and state[name].shape != tensor.shape]


def _from_transformers(root: Path) -> nn.Module:
    model, info = require("transformers", f"building {root}").AutoModelForImageClassification.from_pretrained(
        root, dtype="auto", trust_remote_code=False, local_files_only=True, output_loading_info=True
    )
    if missing := info["missing_keys"]:
        raise InputError(f"{root} is not a whole image classifier: it lacks {min(missing)!r}")
    return model
