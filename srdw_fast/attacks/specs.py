"""Attacks written as text: `prune:0.4`, `noise:0.1,seed=3`, `fine-tune:steps=100,rate=1e-3`."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

from srdw_fast.attacks.decoders.embedding import NewEmbedding
from srdw_fast.attacks.decoders.experts import Upcycle
from srdw_fast.attacks.decoders.resizing import Resize
from srdw_fast.attacks.decoders.rotating import Rotate, Slice
from srdw_fast.attacks.graphs.cutting import CutChannels
from srdw_fast.attacks.graphs.folding import FoldBatchNorm
from srdw_fast.attacks.graphs.permuting import Permute
from srdw_fast.attacks.learning import (
    HEAD_SCHEDULE,
    STUDENT_SCHEDULE,
    Adapt,
    Distil,
    FineTune,
    NewHead,
    RecalibrateBatchNorm,
)
from srdw_fast.attacks.merging import Extract, MergeAdapter, MergeBase
from srdw_fast.attacks.overwriting import Overwrite
from srdw_fast.attacks.preprocessing import Preprocess
from srdw_fast.attacks.stack import Attack
from srdw_fast.attacks.weights import Average, Cast, Noise, Prune, Quantise
from srdw_fast.errors import InputError
from srdw_fast.keys import Key
from srdw_fast.transfer import Schedule

_SETTING = re.compile(r"([a-z][a-z_-]*)=(.*)", re.DOTALL)
_TYPES: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("batch", "bits", "classes", "jpeg", "key-samples", "rank", "seed", "steps"), int),
    **dict.fromkeys(("blur", "head-rate", "max-change", "noise", "rate", "resize", "share", "weight-decay"), float),
    **dict.fromkeys(("heads", "layers", "units", "width"), float),
    "experts": int,
    "amount": lambda text: int(text) if text.isdigit() else float(text),  # Prune refuses what may be a count
}
_SCHEDULE = " ".join(field.name.replace("_", "-") for field in fields(Schedule))


@dataclass(frozen=True)
class _Form:
    build: Callable[..., Attack]
    required: str
    optional: str = ""
    """With `required`, the settings in the order in which they may be given without their names."""
    schedule: Schedule | None = None
    datasets: str = ""


def _overwrite(data: Any, target: Any, key_samples: int | None = None, seed: int = 0, **options: Any) -> Attack:
    key = Key(hashlib.sha256(f"thief {seed}".encode()).digest())
    if key_samples is None:
        return Overwrite(key, **options)
    if data is None:
        raise InputError("key samples need images: give --data")
    return Overwrite(key, data, target, key_samples, **options)


_FORMS = {
    "prune": _Form(Prune, "amount", "scope"),
    "quantise": _Form(Quantise, "bits"),
    "cast": _Form(Cast, "dtype"),
    "noise": _Form(Noise, "share", "seed"),
    "average": _Form(Average, "others"),
    "extract": _Form(Extract, "base", "rank"),
    "merge-base": _Form(MergeBase, "base", "share"),
    "merge-adapter": _Form(MergeAdapter, "adapter"),
    "overwrite": _Form(_overwrite, "", "key-samples seed max-change exclude", datasets="data? target?"),
    "permute": _Form(Permute, "", "seed"),
    "fold": _Form(FoldBatchNorm, ""),
    "cut-channels": _Form(CutChannels, "amount"),
    "rotate": _Form(Rotate, "", "seed"),
    "slice": _Form(Slice, "amount", "seed"),
    "resize": _Form(Resize, "", "width units heads layers seed"),
    "upcycle": _Form(Upcycle, "", "experts seed"),
    "new-embedding": _Form(NewEmbedding, "", "seed"),
    "new-head": _Form(NewHead, "", "classes", HEAD_SCHEDULE, "data?"),
    "recalibrate": _Form(RecalibrateBatchNorm, "", "batch", datasets="data"),
    "fine-tune": _Form(FineTune, "", "", Schedule(), "data"),
    "adapt": _Form(lambda data, **rest: Adapt(source=data, **rest), "method", "", Schedule(), "data target"),
    "distil": _Form(Distil, "", "", STUDENT_SCHEDULE, "data"),
    "preprocess": _Form(Preprocess, "", "jpeg resize blur noise seed"),
}
_AMERICAN = {"quantize": "quantise", "distill": "distil"}


def parse(text: str, data: Any = None, target: Any = None) -> Attack:
    """The attack that `text` describes, as on the command line. `data` and `target` go to those that need images."""
    name, colon, rest = text.partition(":")
    name = _AMERICAN.get(name, name)
    if name not in _FORMS:
        raise InputError(f"there is no attack called {name!r}: choose from {', '.join(_FORMS)}")
    form, items = _FORMS[name], rest.split(",") if colon else []
    try:
        if "" in items:
            raise InputError("a setting is empty")
        settings: dict[str, Any] = {"others": items} if name == "average" and items else _settings(form, items)
        if form.schedule:
            own = {field.name: settings.pop(field.name) for field in fields(Schedule) if field.name in settings}
            settings["schedule"] = replace(form.schedule, **own)
        for wanted, given in zip(form.datasets.split(), (data, target), strict=False):
            if given is None and not wanted.endswith("?"):
                raise InputError(f"it needs images: give --{wanted}")
            settings[wanted.removesuffix("?")] = given
        return form.build(**settings)
    except InputError as error:
        raise InputError(f"{text!r}: {error}") from None


def _settings(form: _Form, items: list[str]) -> dict[str, Any]:
    known, settings = f"{form.required} {form.optional} {_SCHEDULE if form.schedule else ''}".split(), {}
    for place, item in enumerate(items):
        named = _SETTING.fullmatch(item)
        name, value = (named[1].replace("_", "-"), named[2]) if named else (dict(enumerate(known)).get(place), item)
        if name not in known:
            raise InputError(f"{item!r} is none of its settings ({', '.join(known) or 'it has none'})")
        if name in settings:
            raise InputError(f"{name} is given twice")
        try:
            settings[name] = _TYPES.get(name, str)(value)
        except ValueError:
            raise InputError(f"{name} must be a {'whole ' * (_TYPES[name] is int)}number; found {value!r}") from None
    if form.required and form.required not in settings:
        raise InputError(f"it needs its {form.required}, after a colon")
    return {name.replace("-", "_"): value for name, value in settings.items()}
