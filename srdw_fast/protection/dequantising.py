"""A model's tensors as they were before it was quantised, as far as that can be told without a key."""

from collections.abc import Sequence

from srdw_fast.checkpoints.quantised import find_views
from srdw_fast.checkpoints.quantised.arranging import Turned
from srdw_fast.marks import names
from srdw_fast.marks.seal import lodging
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.views import View
from srdw_fast.ops.tensors.weights import Weights
from srdw_fast.stored.scales import Window

# GPT-2 keeps these matrices transposed, and quantisers turn them. Other models use the names for linear layers.
_CONV1D = ("c_attn.weight", "c_proj.weight", "c_fc.weight")


def dequantised(weights: Weights) -> list[Entry]:
    """In natural order, with a view in the place of each quantised tensor and its scales."""
    return arrangements(names.in_order(weights.read())[0])[0]


def arrangements(entries: list[Entry]) -> list[list[Entry]]:
    """Each way in which the tensors may have lain when they were marked, the likeliest first. Each counts as a try.

    The last is the tensors as they are, which for an ordinary model is the only one.
    """
    if not (views := find_views(entries)):
        return [entries]
    ways = [views]
    if any(view.name.endswith(_CONV1D[0]) for view in views):
        turned = [Turned(view) if view.name.endswith(_CONV1D) and len(view.shape) == 2 else view for view in views]
        is_turned = any(view.name.endswith(_CONV1D[0]) and view.matrix[0] == 3 * view.matrix[1] for view in views)
        ways.insert(0 if is_turned else 1, turned)
    return [*(_with(entries, own) for own in ways), entries]


def holders(entries: Sequence[Entry]) -> list[Window]:
    """The scales that could hold the seal's directory."""
    return lodging.holders(entries, views) if (views := find_views(entries)) else []


def stored_names(entries: Sequence[Entry]) -> dict[str, str]:
    """For each view, the tensor that holds its codes."""
    return {entry.name: entry.view.parts[0].name for entry in entries if entry.view}


def _with(entries: Sequence[Entry], views: Sequence[View]) -> list[Entry]:
    used = {part for view in views for part in view.parts}
    own = [*(entry for entry in entries if entry not in used), *(view.entry() for view in views)]
    return sorted(own, key=lambda entry: names.natural(entry.name))
