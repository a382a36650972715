"""Compares a model in memory with a manifest or a seal, allowing for what loading does to names, ties and buffers.

Tensors are paired by name alone, never by their contents, so two that have changed places are both changed.
"""

import copy
import re
import sys
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from srdw_fast.errors import InputError
from srdw_fast.marks.changes import as_given
from srdw_fast.marks.names import natural, plain_names
from srdw_fast.marks.seal.comparison import Measure, compare
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.torch_tensors import named_tensors
from srdw_fast.ops.tensors.weights import Weights
from srdw_fast.release import manifest
from srdw_fast.release.manifest import Findings
from srdw_fast.stored.directory import Layout, Listing
from srdw_fast.stored.manifest import hashes_of

Signed = dict[str, tuple[Layout, np.ndarray]]  # each name's layout, and what its blocks must measure

_FORMER_NAMES = {
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    ".weight_g": ".parametrizations.weight.original0",
    ".weight_v": ".parametrizations.weight.original1",
}
_COUNTER = "num_batches_tracked"  # only training reads it
# Buffers that older releases saved, and that a class now computes.
_COMPUTED = re.compile(r"(^|\.)(position_ids|token_type_ids|rotary_emb\.inv_freq|masked_bias)$")
_MASK = re.compile(r"(^|\.)(attn|attention|crossattention)\.(bias|causal_mask)$")
# Where no class declares its ties: the usual names of a head, and of the embedding that it shares.
_HEAD = re.compile(r"(^|\.)(lm_head|head|decoder|proj_out|embed_out|output|embed_tokens)\.weight$")
_EMBEDDING = re.compile(r"(^|\.)(wte|shared|(?!\w*(pos|type))\w*emb\w*)\.weight$")
_NEXT_SENTENCE = re.compile(r"(^|\.)(pooler|seq_relationship)\.")


def compare_loaded(model: Any, fields: dict[str, Any]) -> Findings:
    """Of several parts, the model answers to the one from which it differs least."""
    if not fields["parts"]:
        raise InputError("this signature lists bytes, not tensors: check the files that the model was loaded from")
    loaded, parts = _Loaded(model, manifest.measure), {}
    for part, (rows, digests) in fields["parts"].items():
        listings = Listing.from_rows(rows)
        parts[part] = loaded.renamed(_signed(listings, hashes_of(listings, digests)))
    shared = {part: len(signed.keys() & loaded.tensors.keys()) for part, (signed, _) in parts.items()}
    tried = {part: loaded.compare(*parts[part]) for part in parts if shared[part] == max(shared.values())}
    part, found = min(tried.items(), key=lambda item: len(item[1].changes))
    rest = [name for listing in Listing.from_rows(fields["rest"][0]) for name in listing.names]
    others = [*(other for other in parts if other != part), *fields["files"], *fields.get("settings", ()), *rest]
    notes = (f"the model was compared with {part}",) * (len(parts) > 1)
    return Findings(found.changes, notes, (*found.unchecked, *others))


def compare_listed(
    model: Any, listings: Sequence[Listing], expected: Sequence[np.ndarray], measure: Measure
) -> Findings:
    """For one list of tensors, with what `measure` must give for each."""
    loaded = _Loaded(model, measure)
    return loaded.compare(*loaded.renamed(_signed(listings, expected)))


class _Loaded:
    """A model's tensors, under their names without any wrapper's prefix."""

    def __init__(self, model: Any, measure: Measure) -> None:
        self._measure = partial(_measure_once, measure)
        self._is_module = isinstance(model, torch.nn.Module)
        if isinstance(model, Weights):
            model = {name: t for entry, t in zip(model.entries, model.tensors, strict=True) for name in entry.names}
        state = dict(named_tensors(model))
        buffers = dict(model.named_buffers(remove_duplicate=False)) if self._is_module else {}
        plain = plain_names(list(state | buffers))
        self._given = {new: old for old, new in plain.items()}
        self.tensors = {plain[name]: tensor for name, tensor in state.items()}
        self._unsaved = {plain[name]: tensor for name, tensor in buffers.items() if name not in state}
        self._pretrained = _pretrained_in(model)
        self._stored_as = {name: name for name in self.tensors}  # by the name that a file would have
        if self._pretrained is not None:
            self._undo_conversions()

    def _undo_conversions(self) -> None:
        """transformers 5 renames, fuses and splits layers as it loads them, and undoes that in order to save."""
        revert = getattr(sys.modules.get("transformers.core_model_loading"), "revert_weight_conversion", None)
        if revert is None:
            return
        views = {name: tensor.detach() for name, tensor in self.tensors.items()}
        stored, names = revert(self._pretrained, dict(views)), {id(view): name for name, view in views.items()}
        stored_as = {name: names.get(id(tensor), name) for name, tensor in stored.items()}
        tensors = {stored_as[name]: tensor for name, tensor in stored.items()}
        if sum(map(torch.numel, tensors.values())) == sum(map(torch.numel, views.values())):  # or some would go unseen
            self.tensors, self._stored_as = tensors, stored_as

    def renamed(self, signed: Signed) -> tuple[Signed, list[str]]:
        """What was signed under the names that it has here, and the heads round a base model that was loaded alone."""
        here = {_modern(name): own for name, own in self._stored_as.items()} | {name: name for name in self._unsaved}
        modern = {name: _modern(name) for name in signed}
        if self._pretrained is not None:
            base = dropped = f"{self._pretrained.base_model_prefix}."
        else:
            base, dropped = _main_prefix(dict.fromkeys(here, 1)), _main_prefix({n: signed[n][0].count for n in signed})
        modern = {name: new for name, new in modern.items() if name[:1] != "/"}  # these lay beside it in a pickle
        layers = {_layer(new) for new in modern.values() if new in here}
        kept = {name: new for name, new in modern.items() if new.startswith(dropped) or _layer(new) in layers}
        ways = [
            modern,
            {name: base + new if base + new in here or new not in here else new for name, new in modern.items()},
            {name: new.removeprefix(dropped) for name, new in kept.items()},
        ]
        ways = [way for way in ways if len(set(way.values())) == len(way)] or [{name: name for name in signed}]
        best = max(ways, key=lambda way: len(here.keys() & way.values()))
        return {here.get(new, new): signed[name] for name, new in best.items()}, [n for n in signed if n not in best]

    def compare(self, signed: Signed, heads: list[str]) -> Findings:
        signed = signed | {name: signed[source] for name, source in self._ties(signed).items()}
        tensors = self.tensors | {  # floating-point buffers are computed anew, perhaps with another rounding
            name: tensor
            for name, tensor in self._unsaved.items()
            if name in signed
            and not tensor.is_floating_point()
            and str(tensor.dtype) == f"torch.{signed[name][0].dtype}"
        }
        absent = [name for name in signed if name not in tensors]
        spare = {name for name in absent if _is_computed(name, signed[name][0])} | self._unused(absent, signed)
        spare |= {name for name in tensors if name not in signed and _is_counter(name, tensors[name])}
        needed = {name: one for name, one in signed.items() if name not in spare}
        entries = Weights({name: tensor for name, tensor in tensors.items() if name not in spare}).read()
        # A name that was not signed must not pass merely because it is tied to one that was.
        entries = [e if len(e.names) == 1 else replace(e, names=[name]) for e in entries for name in e.names]
        listings = [Listing((name,), True, layout) for name, (layout, _) in needed.items()]
        found = compare(entries, listings, [values for _, values in needed.values()], self._measure).changes
        unchecked = {*heads, *spare, *(self._unsaved.keys() - tensors.keys())}
        changes = as_given(found, {name: self._given.get(name, name) for name in tensors})
        return Findings(changes, (), tuple(sorted(unchecked, key=natural)))

    def _ties(self, signed: Signed) -> dict[str, str]:
        """For each name that a file leaves out because it is tied, the signed name whose values it must have."""
        if (declared := getattr(self._pretrained, "all_tied_weights_keys", None)) is not None:
            ties = {source: name for name, source in declared.items() if name in signed and source not in signed}
            ties |= {name: ties.get(source, source) for name, source in declared.items() if name not in signed}
            return {name: source for name, source in ties.items() if source in signed}
        ties = {}
        for name in self.tensors.keys() - signed.keys():
            shape = tuple(getattr(self.tensors[name], "shape", ()))
            sources = filter(_EMBEDDING.search, signed) if _HEAD.search(name) else ()
            if _EMBEDDING.search(name):  # safetensors' save_model may keep the head in its place
                sources = filter(_HEAD.search, signed)
            if name.endswith(".decoder.bias"):
                sources = filter(signed.__contains__, [name.removesuffix("decoder.bias") + "bias"])
            if source := next((source for source in sources if signed[source][0].shape == shape), None):
                ties[name] = source
        return ties

    def _unused(self, absent: Collection[str], signed: Signed) -> set[str]:
        """Heads for other tasks. No layer of the base model is one, even if a changed configuration leaves it out."""
        if self._pretrained is None:  # BERT for masked words drops its head for sentences, and the pooler under it
            head = set(filter(_NEXT_SENTENCE.search, signed))
            whole = head.issubset(absent) and any("seq_relationship" in name for name in head)
            return head if whole and not self._is_module else set()
        base = f"{self._pretrained.base_model_prefix}."
        if self._pretrained.base_model is self._pretrained:
            return set()
        layers = {_layer(_modern(name)) for name in (*self.tensors, *self._stored_as)}
        gone = (name for name in absent if _layer(name) not in layers)
        heads = (name for name in gone if not name.startswith(base) or name.startswith(f"{base}pooler."))
        return {name for name in heads if self._class_names and name not in self._class_names}

    @cached_property
    def _class_names(self) -> Collection[str]:
        """The tensors that the class has when it is new, whatever has been taken from this instance."""
        with suppress(TypeError), torch.device("meta"):
            return type(self._pretrained)(copy.deepcopy(self._pretrained.config)).state_dict().keys()
        return ()


def _measure_once(measure: Measure, tensors: Sequence[tuple[Entry, Layout]]) -> np.ndarray:
    """A tensor that has several names is hashed once."""
    keys = [(id(entry.memory), layout) for entry, layout in tensors]
    distinct = dict(zip(keys, tensors, strict=True))
    values = measure(list(distinct.values()))
    if len(distinct) == len(keys):
        return values
    own = dict(zip(distinct, np.split(values, np.cumsum([layout.blocks for _, layout in distinct])), strict=False))
    return np.concatenate([own[key] for key in keys])


def _signed(listings: Sequence[Listing], expected: Sequence[np.ndarray]) -> Signed:
    pairs = zip(listings, expected, strict=False)
    return {name: (listing.layout, values) for listing, values in pairs for name in listing.names}


def _pretrained_in(model: Any) -> Any:
    """The transformers model that this is, or that torch.compile or data parallelism has wrapped; or None."""
    while isinstance(model, torch.nn.Module):
        if any(cls.__name__ == "PreTrainedModel" for cls in type(model).__mro__):
            return model
        children = dict(model.named_children())
        model = children.get("_orig_mod", children.get("module"))
    return None


def _modern(name: str) -> str:
    old = next(filter(name.endswith, _FORMER_NAMES), None)
    return name.removesuffix(old) + _FORMER_NAMES[old] if old else name


def _main_prefix(sizes: dict[str, int]) -> str:
    """The first step that most of a model lies under, if it can be a base model's name."""
    totals = Counter[str]()
    for name, size in sizes.items():
        totals[name.partition(".")[0]] += size
    return next((f"{step}." for step in totals if step.isidentifier() and 2 * totals[step] > totals.total()), "")


def _layer(name: str) -> str:
    """The same for a layer's tensors, and for a row of numbered layers. A head that keeps some of these has changed."""
    return re.sub(r"\.\d+(?=\.|$)", ".", name.rpartition(".")[0])


def _is_counter(name: str, tensor: Any) -> bool:
    return name.endswith(_COUNTER) and getattr(tensor, "shape", None) in ((), (1,))


def _is_computed(name: str, layout: Layout) -> bool:
    """A mask is the same for every head, unlike a learnt bias of that name."""
    is_mask = _MASK.search(name) and layout.shape[:-2] == (1, 1)
    return bool(is_mask or _is_counter(name, layout) or _COMPUTED.search(name))
