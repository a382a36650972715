"""The low-rank pattern on real models: what it costs, what it outlasts, and what a thief who knows it can do.

python -m bench.protection.fine_tunes journeys          # DistilBERT on SST-2, over its base
python -m bench.protection.fine_tunes thieves
python -m bench.protection.fine_tunes adapter FOLDER    # the adapter that bench.protection.lora trained
python -m bench.protection.fine_tunes null FIGURE.png
"""

import hashlib
import math
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import srdw_fast as sf
from bench.protection import lora
from srdw_fast.attacks import Average, Extract, ExtractAdapter, MergeAdapter, MergeBase, Quantise
from srdw_fast.attacks.networks import opened
from srdw_fast.forensics.decoding import Decoder
from srdw_fast.marks import chance, codes
from srdw_fast.marks.fingerprint.pattern import PILOT
from srdw_fast.marks.low_rank import pattern, planning, reading
from srdw_fast.protection.readers.low_rank import MARK

Tensors = dict[str, torch.Tensor]
TUNED, BASE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "distilbert/distilbert-base-uncased"
KEY = sf.Key(hashlib.sha256(b"fine-tunes").digest())
NAMES = [f"licensee {number}" for number in range(10_000)]
GUILTY = NAMES[4321]
_WORDS = ("great", "awful", "dull", "charming", "forgettable", "moving", "clumsy", "brilliant", "uneven", "fine")


def cloned(tensors: Tensors) -> Tensors:
    return {name: tensor.clone() for name, tensor in tensors.items()}


def marked(tensors: Tensors, name: str = GUILTY, **options: Any) -> tuple[Tensors, sf.Receipt]:
    return (copy := cloned(tensors)), sf.protect(copy, KEY, name, **options)


def pattern_alone(tensors: Tensors, receipt: sf.Receipt) -> Tensors:
    copy, contents = cloned(tensors), receipt.open(KEY)
    named = {entry.name: entry for entry in sf.Weights(copy).entries}
    entries = {number: named[contents.directory.listings[number].names[0]] for number in contents.record.pushes}
    pattern.apply(entries, KEY, contents.record.pushes, GUILTY.encode(), {}, ExitStack())
    return copy


def error(logits: torch.Tensor, own: torch.Tensor) -> str:
    return f"{float((logits - own).norm() / own.norm()):.3%}"


def traced(suspect: Any, receipt: Any, guilty: tuple[str, ...] = (GUILTY,), **known: Any) -> str:
    found = sf.trace(suspect, KEY, NAMES, receipt, **known)
    bounds = {one.name: one.log10_p for one in found.licensees}
    pilot = next((one.detail for one in found.report.evidence if one.mark == MARK), "not read")
    weakest = f" at 1e{max(bounds.values()):.0f}" if bounds else ""
    right = len(bounds.keys() & set(guilty))
    return f"{found.report.verdict}, {right} named{weakest}, {len(bounds) - right} innocent ({pilot})"


class Sentiment:
    def __init__(self) -> None:
        self._network = AutoModelForSequenceClassification.from_pretrained(TUNED).eval()
        texts = [f"the film is {one} but the acting is {other}" for one in _WORDS for other in _WORDS]
        self._inputs = dict(AutoTokenizer.from_pretrained(TUNED)(texts, return_tensors="pt", padding=True))
        self.tuned, self.base = self._network.state_dict(), opened(BASE, needs_network=False)
        self._own = self._logits(self.tuned)

    def _logits(self, tensors: Tensors) -> torch.Tensor:
        return torch.func.functional_call(self._network, tensors, (), self._inputs).logits

    def cost(self, tensors: Tensors) -> str:
        logits = self._logits(tensors)
        agreeing = float((logits.argmax(1) == self._own.argmax(1)).float().mean())
        return f"logit error {error(logits, self._own)}, {agreeing:.0%} of answers kept"


def journeys() -> None:
    task, started = Sentiment(), time.process_time()
    copy, receipt = marked(task.tuned, base=task.base)
    seconds, (plain, plain_receipt) = time.process_time() - started, marked(task.tuned)
    print(f"marked in {seconds:.1f} CPU s; receipt of {len(receipt.data):,} bytes; required: {receipt.required}")
    for label, model in (("fingerprint", plain), ("pattern", pattern_alone(task.tuned, receipt)), ("both", copy)):
        print(f"{label}: {task.cost(model)}", flush=True)

    def show(label: str, models: list[Tensors]) -> None:
        print(f"{label}: {traced(models[0], receipt)}\n    control: {traced(models[1], receipt)}", flush=True)

    for rank in (4, 16, 64):
        extracted = [Extract(task.base, rank)(model) for model in (copy, task.tuned)]
        print(f"rank {rank}: {task.cost(extracted[0])}")
        print(f"    without base=: {traced(Extract(task.base, rank)(plain), plain_receipt, original=task.tuned)}")
        show(f"rank {rank}", extracted)
        show(f"rank {rank}, int4", [Quantise(4)(model) for model in extracted])
        adapters = [ExtractAdapter(task.base, rank)(model) for model in (copy, task.tuned)]
        show(f"rank {rank} as an adapter, int4", [Quantise(4)(model) for model in adapters])
    halves = [MergeBase(task.base)(model) for model in (copy, task.tuned)]
    show("half merge", halves)
    show("rank 16, half merge", [Extract(task.base, 16)(model) for model in halves])


def adapter(folder: str) -> None:
    network = AutoModelForCausalLM.from_pretrained(lora.BASE, dtype=torch.float32).eval()
    base, tokens = network.state_dict(), lora.passages()[1][:4]
    own = opened(folder, needs_network=False)

    def run(model: Tensors) -> Any:
        return torch.func.functional_call(
            network, model, (), {"input_ids": tokens, "labels": tokens}, tie_weights=False
        )

    def merged(factors: Tensors) -> Tensors:
        return MergeAdapter({name: one * 2 if "lora_B" in name else one for name, one in factors.items()})(base)

    with tempfile.TemporaryDirectory() as scratch:
        done = sf.issue(folder, KEY, [GUILTY], Path(scratch, "release"))
        path = done.ledger.parent / done.written[0].copy
        receipt, copy = sf.Receipt.load(next(done.ledger.parent.glob("receipts/*"))), opened(path, needs_network=False)
        models = [MergeAdapter(one)(base) for one in (path, folder)]
        print("from the release folder alone:", sf.trace(models[0], KEY, done.ledger).licensees)
    true = run(models[1])
    print(f"receipt of {len(receipt.data):,} bytes; required: {receipt.required}")
    print(f"loss: {run(base).loss:.3f} without the adapter, {true.loss:.3f} with it")
    for label, one in (("fingerprint", marked(own)[0]), ("pattern", pattern_alone(own, receipt)), ("both", copy)):
        result = run(merged(one))
        print(f"{label}: logit error {error(result.logits, true.logits)}, loss {result.loss:.3f}", flush=True)
    whole = run(marked(models[1])[0])
    print(f"a fingerprint in the merged model: logit error {error(whole.logits, true.logits)}, loss {whole.loss:.3f}")
    again = [ExtractAdapter(base, 4)(model) for model in models]
    stages: dict[str, Callable[[int], Tensors]] = {
        "unmerged, int4": lambda at: Quantise(4)((copy, own)[at]),
        "merged, bfloat16": lambda at: sf.attacks.Cast("bfloat16")(models[at]),
        "merged, int8": lambda at: Quantise(8)(models[at]),
        "merged, int4": lambda at: Quantise(4)(models[at]),
        "re-extracted at rank 4": lambda at: again[at],
        "re-extracted at rank 4, int4": lambda at: Quantise(4)(again[at]),
    }
    for label, stage in stages.items():
        print(f"{label}: {traced(stage(0), receipt)}\n    control: {traced(stage(1), receipt)}", flush=True)


def thieves() -> None:
    task = Sentiment()
    others, copies = NAMES[:7], []
    for _, receipt in sf.marked_copies(task.tuned, KEY, [GUILTY, *others], base=task.base):  # noqa: B007
        copies.append(cloned(task.tuned))
    factors, stolen = ExtractAdapter(task.base, 32)(copies[0]), Extract(task.base, 32)(copies[0])
    emptied = MergeAdapter({name: -one if "lora_B" in name else one for name, one in factors.items()})(stolen)

    def show(label: str, model: Tensors, guilty: tuple[str, ...] = (GUILTY,)) -> None:
        print(f"{label}: {traced(model, receipt, guilty, original=task.tuned)}; {task.cost(model)}", flush=True)

    def changed(noise: float = 0, dropped: int = 0) -> Tensors:
        seconds = {
            name: (one + noise * one.square().mean(0).sqrt() * torch.randn_like(one)) * (torch.arange(32) >= dropped)
            for name, one in factors.items()
            if "lora_B" in name
        }
        return MergeAdapter(factors | seconds)(emptied)

    torch.manual_seed(0)
    show("rank 32", stolen)
    for share in (0.5, 1, 2, 3):
        show(f"rank 32, noise of {share} times each direction", changed(noise=share))
    for dropped in (8, 16):
        show(f"rank 32, less the leading {dropped}", changed(dropped=dropped))
    show("8 copies averaged, rank 16", Extract(task.base, 16)(Average(copies[1:])(copies[0])), (GUILTY, *others))
    show(
        "rank 4, half merge, int4",
        sf.attacks.apply(copies[0], Extract(task.base, 4), MergeBase(task.base), Quantise(4)),
    )
    show("rank 4, residual stream permuted", _permuted(Extract(task.base, 4)(copies[0])))


def _permuted(model: Tensors) -> Tensors:
    """DistilBERT with the same outputs."""
    order, permuted = torch.randperm(768), {}
    for name, tensor in model.items():
        writes = any(word in name for word in ("out_lin", "lin2", "LayerNorm", "layer_norm"))
        reads = tensor.ndim == 2 and not writes and not name.startswith("classifier")
        permuted[name] = tensor[order] if writes else tensor[:, order] if reads else tensor
    return permuted


def null(figure: str, trials: int = 1000) -> None:
    """Each trial has a new key, and so new bins and codes, for one extraction of the unmarked fine-tune.

    Under each key the guilty licensee's pattern is then added to the reading, to see whether an innocent is named.
    """
    import matplotlib.pyplot as plt

    tuned, base = (opened(name, needs_network=False) for name in (TUNED, BASE))
    layer = {name: one for name, one in tuned.items() if ".layer.5." in name}
    projections = planning.plan(sf.Weights(layer).entries, sf.Weights(base).entries, KEY, 0.04).projections
    control = sf.Weights(Quantise(4)(Extract(base, 4)(layer))).entries
    rows = reading.residuals(control, projections)
    scores, bounds, named, innocent = [], [], 0, 0
    for trial in range(trials):
        key = sf.Key(hashlib.sha256(b"null %d" % trial).digest())
        sums = pattern.binned(key, rows)
        score, bound = chance.correlation(sums[PILOT], codes.pilot(key, "fingerprint"))
        scores.append(score)
        bounds.append(bound)
        guilty = sums + sums.std() * pattern.levels(key, NAMES[0].encode()) / pattern.UNIT_LEVEL
        clean, leaked = Decoder(key, NAMES[:1000]).name([sums, guilty])
        named, innocent = named + (NAMES[0] in leaked), innocent + len(clean) + len(leaked.keys() - {NAMES[0]})
    print(f"{trials:,} keys: mean z {np.mean(scores):.2f}, deviation {np.std(scores):.2f}, largest {max(scores):.2f}")
    print(f"least bound 1e{min(bounds):.1f}; the guilty named {named:,} times, an innocent {innocent} times")
    order = np.argsort(scores)[::-1][: trials // 2]
    _, axes = plt.subplots(figsize=(5, 3.2), layout="constrained")
    axes.semilogy(np.take(scores, order), np.arange(1, len(order) + 1) / trials, ".", label=f"{trials:,} keys")
    axes.semilogy(np.take(scores, order), np.exp(np.take(bounds, order) * math.log(10)), label="the reported bound")
    axes.set(xlabel="z of the low-rank pilot in an unmarked model", ylabel="chance of a z so high")
    axes.legend()
    plt.savefig(figure, dpi=100)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    runs: dict[str, Any] = {"journeys": journeys, "thieves": thieves, "adapter": adapter, "null": null}
    runs[sys.argv[1]](*sys.argv[2:])
