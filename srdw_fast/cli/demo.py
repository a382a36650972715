"""`srdw-fast demo`."""

import time
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import click

import srdw_fast as sf
from srdw_fast.cli.options import json_option
from srdw_fast.cli.output import report_lines, show
from srdw_fast.devices import choose_device
from srdw_fast.text import printable

T = TypeVar("T")
_MESSAGE = "Acme / licensee 17"


@click.command()
@click.option("--model", default="timm/resnet50.a1_in1k", show_default=True, help="A weight file, folder or hub id.")
@json_option
def demo(model: str, as_json: bool) -> None:
    """Protect a real model in memory, tamper with it, damage it heavily, and restore it."""
    import torch

    from srdw_fast.checkpoints import Checkpoint, locate

    steps: list[dict[str, Any]] = []

    def timed(title: str, work: Callable[[], T], describe: Callable[[T], list[str]]) -> T:
        start = time.perf_counter()
        result = work()
        milliseconds, lines = 1e3 * (time.perf_counter() - start), describe(result)
        steps.append({"step": title, "milliseconds": milliseconds, "result": lines})
        if isinstance(result, sf.Report):
            steps[-1]["report"] = result.to_dict()
        if not as_json:
            click.secho(f"\n{printable(title)}  [{milliseconds:,.0f} ms]", bold=True)
            show(False, {}, lines)
        return result

    device = str(choose_device())
    original = timed(
        f"Load {model} on {device}",
        lambda: Checkpoint(locate(model)).tensors(device),
        lambda tensors: [f"{len(tensors)} tensors, {sum(t.numel() for t in tensors.values()):,} weights"],
    )
    key, marked = sf.Key.generate(), {name: tensor.clone() for name, tensor in original.items()}
    timed("Verify the unmarked model", lambda: sf.verify(marked, key), report_lines)
    with warnings.catch_warnings(action="ignore", category=sf.ReceiptRequiredWarning):
        receipt = timed(
            f"Protect it for {_MESSAGE!r}",
            lambda: sf.protect(marked, key, _MESSAGE),
            lambda receipt: [f"Marks: {', '.join(receipt.open(key).marks)}"],
        )
    timed("Verify with the key alone", lambda: sf.verify(marked, key), report_lines)

    suspect = {name: tensor.clone() for name, tensor in marked.items()}
    largest = max(suspect, key=lambda name: suspect[name].numel())
    element = suspect[largest].numel() // 2
    suspect[largest].view(-1)[element : element + 1].view(torch.uint8)[0] ^= 1
    timed(f"Flip the lowest bit of {largest}[{element}]", lambda: sf.verify(suspect, key), report_lines)

    matrices = [tensor for tensor in suspect.values() if tensor.is_floating_point() and tensor.dim() > 1]
    matrices = [matrix.flatten(1) for matrix in matrices if matrix.numel()]
    sf.ops.prune(matrices, 0.6)
    for rows in matrices:
        step = rows.abs().amax(1, keepdim=True).clamp(min=1e-4) / 7
        rows.copy_((rows / step).round() * step)
    timed("Prune 60% and round to 4 bits", lambda: sf.verify(suspect, key), lambda report: report_lines(report)[:3])

    def compared(_: None) -> list[str]:
        if not torch.equal(sf.ops.hash_blocks(marked), sf.ops.hash_blocks(original)):
            raise RuntimeError("the restored model differs from the original")
        return ["Identical to the original, bit for bit"]

    title = f"Restore the intact copy with {'its receipt' if receipt.required else 'the key alone'}"
    timed(title, lambda: sf.restore(marked, key, receipt if receipt.required else None), compared)
    if as_json:
        show(True, {"steps": steps}, [])
