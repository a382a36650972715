"""`srdw-fast attack`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from srdw_fast.cli.learning.classifiers import architecture_option, format_of, format_options
from srdw_fast.cli.options import (
    PATH,
    device_option,
    force_option,
    json_option,
    load_key,
    original_option,
    receipt_option,
)
from srdw_fast.cli.output import chance, show, show_warnings
from srdw_fast.devices import choose_device
from srdw_fast.keys import Key
from srdw_fast.ops import collector

if TYPE_CHECKING:
    from srdw_fast.attacks import Finding


@click.command()
@click.argument("model")
@click.argument("stack", metavar="ATTACK...", nargs=-1, required=True)
@click.option("-o", "--output", type=PATH, help="The attacked file or folder.")
@click.option("--key", type=PATH, callback=load_key, help="The owner's secret key file: verify after each step.")
@receipt_option
@original_option
@click.option("--data", type=PATH, help="Images to train on: a folder for each class, or MNIST's IDX files.")
@click.option("--target", type=PATH, help="Images of another domain, for adapt.")
@click.option(
    "--test-data", type=PATH, help="Labelled images on which to measure accuracy.  [default: --data, with --key]"
)
@architecture_option
@format_options
@device_option
@force_option
@json_option
@click.pass_context
def attack(
    context: click.Context,
    model: str,
    stack: tuple[str, ...],
    output: Path | None,
    key: Key | None,
    data: Path | None,
    target: Path | None,
    test_data: Path | None,
    shape: tuple[int, ...] | None,
    mean: tuple[float, ...] | None,
    std: tuple[float, ...] | None,
    device: str | None,
    force: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Test your marks: attack a copy of MODEL, step by step, and see what survives.

    \b
    On the weights alone:
      prune:AMOUNT[,scope=tensor]   quantise:BITS   cast:DTYPE   noise:SHARE[,seed=N]
      average:MODEL[,MODEL...]      overwrite[:seed=N,max-change=F,exclude=PATTERN]
      extract:BASE,RANK   merge-base:BASE,SHARE   merge-adapter:ADAPTER
    On a network (a timm or transformers folder, or a file with --architecture):
      permute[:SEED]   fold   new-head[:CLASSES]   preprocess:jpeg=Q,resize=F,blur=S,noise=S
      cut-channels:AMOUNT
    On a language model that is built like Llama:
      rotate   slice:AMOUNT   resize:width=F,units=F,heads=F,layers=F   upcycle[:EXPERTS]   new-embedding
    With --data too:
      fine-tune   distil   recalibrate   adapt:dann|mdda|rfa   overwrite:key-samples=N
    Those that train take steps, batch, rate, head-rate, optimiser, weight-decay and seed:
      srdw-fast attack MODEL prune:0.4 fine-tune:steps=100,rate=1e-3 --data DIR --key KEY
    """
    show_warnings(context)
    with collector.paused():  # Walking what torch imports takes longer than most attacks.
        from srdw_fast import attacks
    from srdw_fast.release.outputs import check_apart
    from srdw_fast.vision.datasets import UNLABELLED, open_dataset

    input_format, place = format_of(shape, mean, std), choose_device(device) if device else None
    source, other, test = (path and open_dataset(path) for path in (data, target, test_data))
    steps = [attacks.parse(text, source, other) for text in stack]
    if not test and key and source and UNLABELLED not in source.labels:
        test = source
    if output:
        code = Path((options["architecture"] or "").rpartition(":")[0])
        check_apart(output, [path for path in (data, target, test_data, code) if path and path.is_file()])
    names = ["(as given)", *stack]

    def tell(finding: "Finding") -> None:
        show(False, {}, [f"{names[finding.step]:{max(map(len, names))}}  {'; '.join(_phrases(finding))}"])

    findings = attacks.attack_checkpoint(
        model,
        steps,
        output,
        key=key,
        test_data=test,
        input_format=input_format,
        device=place,
        overwrite=force,
        on_finding=None if as_json else tell,
        **options,
    )
    rows = [{"attack": stack[found.step - 1] if found.step else None, **found.to_dict()} for found in findings]
    show(as_json, {"output": output, "attacks": stack, "steps": rows}, [f"Wrote {output}"] if output else [])


def _phrases(finding: "Finding") -> list[str]:
    phrases = []
    if report := finding.report:
        phrases.append(f"{'owned, ' * report.owned}{report.verdict} ({chance(report.log10_p)})")
        if report.owned:
            phrases.append("message not readable" if report.message is None else f'message "{report.message}"')
    if answers := finding.key_samples:
        verdict = "owned" if answers.owned else "no proof"
        phrases.append(f"key samples {answers.matches} of {answers.total}, {verdict} ({chance(answers.log10_p)})")
    if finding.accuracy is not None:
        phrases.append(f"accuracy {finding.accuracy:.1%}")
    return phrases
