"""Cut a classifier just below its core, so that what lies below runs once per image and not once per step."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate

from srdw_fast.errors import first_line
from srdw_fast.ops.precision import autocast, fast_dtype, precision_untouched
from srdw_fast.vision.classifier import Classifier, aten, logits_of

Weights = Mapping[str, Tensor]
Features = list[Tensor]

TRACED_BATCH = 10_007
"""A prime, so that its multiples in a trace are the sizes that follow the batch. Tracing allocates nothing.

A symbolic batch size would fail on the many models that call `len(images)`.
"""


@dataclass(frozen=True)
class Cut:
    """`above(below(inputs, weights), weights)` is the classifier. Every feature has the batch as its first axis."""

    classifier: Classifier
    weights: dict[str, Tensor]
    """Every tensor that either half reads, in the type and layout that run fastest."""
    below: Callable[[Tensor, Weights], Features]
    above: Callable[[Features, Weights], Tensor]
    upper: Collection[str]
    """The weights that `above` reads."""
    traced: bool = True
    stored: str | None = None
    """A costly layer whose outputs follow the features in a cache, so that a step computes only the units that move."""

    @torch.no_grad()
    def features(self, pixels: Tensor, weights: Weights | None = None) -> Features:
        with autocast(self.classifier.device):
            return self.below(self.classifier.inputs(pixels), weights or self.weights)

    def logits(self, features: Features, replaced: Weights | None = None) -> Tensor:
        """May write to `features`: a model is free to work in place."""
        with autocast(self.classifier.device):
            return self.above(features, {**self.weights, **(replaced or {})}).float()


@dataclass(frozen=True)
class Variant:
    """The model after some change, in the form of `Cut.weights`."""

    weights: dict[str, Tensor]
    """Without the core's changes."""
    floor: float = 0.0
    """The magnitude up to which its matrices were pruned."""


def cut_below(classifier: Classifier, core: Collection[str], probe: Tensor) -> Cut:
    """Cut before the first use of a weight in `core`. `probe` holds two images on which to check the result.

    A model that torch.export cannot follow is cut at its input, which is as correct and slower.
    """
    model, dtype = classifier.model, fast_dtype(classifier.device)
    weights = {name: tensor.detach() for name, tensor in (*model.named_parameters(), *model.named_buffers())}
    matrices = {layer.name: weights[layer.name].to(dtype) for layer in classifier.layers if not layer.is_norm}
    try:
        exact = _cut_graph(classifier, dict(weights), core, classifier.inputs(probe))
        laid_out = {n: w.contiguous(memory_format=torch.channels_last) for n, w in matrices.items() if w.ndim == 4}
        fast = replace(exact, weights=exact.weights | matrices | laid_out)
        fast.logits(fast.features(probe))
    except Exception as error:
        warnings.warn(f"the model cannot be traced, so every step runs all of it: {first_line(error)}", stacklevel=2)

        def whole(features: Features, weights: Weights) -> Tensor:
            return logits_of(torch.func.functional_call(model, dict(weights), features[0]))

        return Cut(classifier, weights | matrices, lambda inputs, _: [inputs], whole, list(weights), traced=False)
    return fast


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """A failed export logs a traceback and prints the partial graph; our one warning says all that matters."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


def _cut_graph(classifier: Classifier, weights: dict[str, Tensor], core: Collection[str], probe: Tensor) -> Cut:
    with _quietly(), precision_untouched():
        program = torch.export.export(classifier, (probe[:1].expand(TRACED_BATCH, -1, -1, -1),), strict=False)
    graph, signature = program.graph, program.graph_signature
    canonical = {id(tensor): name for name, tensor in classifier.model.named_parameters()}
    names: dict[fx.Node, str] = {}
    for node, spec in zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
        if spec.target is None:
            image = node
        elif node.name in signature.inputs_to_parameters:
            names[node] = canonical[id(classifier.get_parameter(spec.target))]
        else:
            names[node] = spec.target.removeprefix("model.")
            if names[node] not in weights:
                weights[names[node]] = program.constants[spec.target]

    cacheable = _descendants(graph, [image]) - _descendants(graph, [n for n, name in names.items() if name in core])
    logits = graph.output_node().all_input_nodes[-1]
    upper, frontier, read = _extract(program.graph_module, names, [logits], set(filter(_is_batch_first, cacheable)))
    below, *_ = _extract(program.graph_module, names, frontier, {image})
    cut = Cut(classifier, weights, lambda x, w: below([x], w), lambda features, w: upper(features, w)[0], read)

    # A real batch, reordered at the cut, catches a size baked in, mixed samples or a lost in-place write.
    inputs = torch.cat([probe, probe[:1].flip(2)])
    expected = classifier(inputs.clone()).flip(0)
    found = cut.above([feature.flip(0) for feature in cut.below(inputs, weights)], weights)
    if (found - expected).norm() > 1e-2 * expected.norm():
        raise ValueError("its two halves do not reproduce it")
    return cut


def _extract(
    module: fx.GraphModule, names: Mapping[fx.Node, str], outputs: Sequence[fx.Node], given: set[fx.Node]
) -> tuple[Callable[[Features, Weights], Features], list[fx.Node], list[str]]:
    """The function that computes `outputs` from weights and the nearest `given` nodes; those nodes; those weights."""
    needed = set(outputs)
    for node in reversed(module.graph.nodes):
        if node in needed and node not in given:
            needed.update(node.all_input_nodes)
    inputs = [node for node in module.graph.nodes if node in needed and node in given]
    graph = fx.Graph()
    features: Any = fx.Proxy(graph.placeholder("features"))
    weights: Any = fx.Proxy(graph.placeholder("weights"))
    copies = {node: features[position].node for position, node in enumerate(inputs)}

    def translate(argument: Any) -> Any:
        if _counts_images(argument):
            return (features[0].size(0) * (argument // TRACED_BATCH)).node
        return copies[argument] if isinstance(argument, fx.Node) else argument

    for node in module.graph.nodes:
        if node in names and node in needed:
            copies[node] = weights[names[node]].node
        elif node in needed and node not in copies:
            # A view that suited the traced layout may not suit channels_last.
            target = aten.reshape.default if node.target is aten.view.default else node.target
            copies[node] = graph.create_node(node.op, target, *map_aggregate((node.args, node.kwargs), translate))
    graph.output([copies[node] for node in outputs])
    return fx.GraphModule(module, graph).forward, inputs, [name for node, name in names.items() if node in needed]


def _counts_images(value: Any) -> bool:
    return isinstance(value, int) and value > 0 and value % TRACED_BATCH == 0


def _is_batch_first(node: fx.Node) -> bool:
    value = node.meta.get("val")
    shape = value.shape if isinstance(value, Tensor) else ()
    return shape[:1] == (TRACED_BATCH,) and not any(map(_counts_images, shape[1:]))


def _descendants(graph: fx.Graph, roots: Sequence[fx.Node]) -> set[fx.Node]:
    found = set(roots)
    for node in graph.nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found
