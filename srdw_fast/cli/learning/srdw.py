"""`srdw-fast srdw`."""

import sys
from pathlib import Path
from typing import Any

import click

from srdw_fast.cli.exits import EXIT_CODES
from srdw_fast.cli.learning.classifiers import architecture_option, format_of, format_options
from srdw_fast.cli.options import (
    PATH,
    device_option,
    force_option,
    given_files,
    include_option,
    json_option,
    key_option,
    mark_options,
)
from srdw_fast.cli.output import chance, show, show_protected, show_warnings
from srdw_fast.devices import choose_device
from srdw_fast.keys import Key
from srdw_fast.text import printable

receipt_option = click.option("--receipt", type=PATH, required=True, help="The receipt that `srdw protect` wrote.")


@click.group()
@click.pass_context
def srdw(context: click.Context) -> None:
    """Key samples: prove that an image classifier is yours from its answers alone."""
    show_warnings(context)


@srdw.command()
@click.argument("model")
@key_option
@click.option("--message", required=True, help="Whose copy this is.")
@click.option("--source", type=PATH, required=True, help="The task's images: a folder tree, or MNIST's IDX files.")
@click.option("--target", type=PATH, help="Images of the domain to which the model may be transferred.")
@click.option("-o", "--output", type=PATH, required=True, help="The marked file or folder.")
@click.option("--key-samples", default=40, show_default=True, help="How many to embed.")
@architecture_option
@format_options
@click.option("--core-weights", type=int, help="The most weights to change.")
@click.option("--core-layers", type=int, help="How many of the last layers the core is drawn from.")
@click.option("--batch-norm-share", type=float, help="The share of their batch-norm weights to change.  [default: 0]")
@click.option("--texture", type=float, help="The strength of each key sample's texture, in levels.  [default: 20]")
@click.option("--steering", type=float, help="How far a key sample may be steered, in levels.  [default: 128]")
@click.option("--margin", type=float, help="The lead, in logits, that each sample aims for.  [default: 10]")
@click.option("--steps", type=int, help="Embedding steps.")
@click.option("--min-agreement", type=float, help="The share of held-out predictions to keep.  [default: 0.98]")
@click.option("--roughness", type=float, help="A key sample's most, as a multiple of real images' limit.  [default: 1]")
@click.option("--tilt", type=float, help="The share of predictions that the tilt may change.  [default: 0.011]")
@mark_options
@device_option
@click.option("--picture", type=PATH, help="Save a PNG of the available, key and useless samples. Keep it secret.")
@include_option
@force_option
@json_option
def protect(
    model: str,
    key: Key,
    message: str,
    source: Path,
    target: Path | None,
    output: Path,
    key_samples: int,
    architecture: str | None,
    shape: tuple[int, ...] | None,
    mean: tuple[float, ...] | None,
    std: tuple[float, ...] | None,
    options: dict[str, Any],
    device: str | None,
    picture: Path | None,
    include: tuple[str, ...],
    force: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Write a copy of MODEL that knows its key samples and bears every other mark.

    MODEL is a timm or transformers folder or hub id, or a weight file with --architecture. OUTPUT.receipt holds the
    only copy of the key samples.
    """
    input_format, place = format_of(shape, mean, std), choose_device(device)
    from srdw_fast.srdw import Settings, on_disk, open_dataset

    done = on_disk.protect_checkpoint(
        model,
        key,
        message,
        output,
        open_dataset(source),
        open_dataset(target) if target else None,
        key_samples,
        architecture=architecture,
        input_format=input_format,
        settings=Settings(**{name: value for name, value in settings.items() if value is not None}),
        device=place,
        picture=picture,
        overwrite=force,
        include=include,
        inputs=given_files(),
        **options,
    )
    need = " and of what restores the original" if done.receipt_required else ""
    marks = [f"{key_samples} key samples", *done.marks]
    show_protected(as_json, done, marks, f"keep it: the only copy of the key samples{need}")


@srdw.command()
@click.argument("model", required=False)
@key_option
@receipt_option
@architecture_option
@click.option("--answers", type=PATH, help="In place of MODEL: the answers.csv of `srdw export`, filled in.")
@click.option("--original", help="The unmarked model. With --data, MODEL is also tested as a student of yours.")
@click.option("--data", type=PATH, help="A few thousand of the task's images: a folder tree, or MNIST's IDX files.")
@click.option("--original-architecture", help="As --architecture, for an original that is not the same network.")
@json_option
def verify(
    model: str | None,
    key: Key,
    receipt: Path,
    architecture: str | None,
    answers: Path | None,
    original: str | None,
    data: Path | None,
    original_architecture: str | None,
    as_json: bool,
) -> None:
    """Judge the answers of MODEL, or of a service, to the key samples. Exits 0 if owned, and 3 if not.

    A model that was distilled from yours knows no key samples. To find one, give --original and --data.
    """
    if (model is None) == (answers is None):
        raise click.UsageError("give either MODEL or --answers")
    if (original is None) != (data is None) or (data and answers):
        raise click.UsageError("--original and --data go together, and with MODEL")
    from srdw_fast.protection.report import convinces
    from srdw_fast.srdw import blackbox, open_dataset, verify_answers

    if answers is not None:
        report = verify_answers(answers, key, receipt)
    else:
        networks: dict[str, Any] = {"architecture": architecture, "original_architecture": original_architecture}
        report = blackbox.verify(str(model), key, receipt, original, data and open_dataset(data), **networks)
    verdict = "Owned" if report.owned else "Not shown to be yours"
    tilt = f", and the tilt reads z = {report.tilt.z:.1f} on {report.tilt.images:,} images" if report.tilt else ""
    lean = report.matches < report.total and report.score_log10_p is not None and convinces(report.score_log10_p)
    scores = ", their scores lean to the key's labels" * lean
    line = f"{verdict}: {report.matches} of {report.total} key samples match{scores}{tilt} ({chance(report.log10_p)})"
    show(as_json, report.to_dict(), [line])
    sys.exit(EXIT_CODES["intact" if report.owned else "unmarked"])


@srdw.command()
@key_option
@receipt_option
@click.option("-o", "--output", type=PATH, required=True, help="A new folder.")
def export(key: Key, receipt: Path, output: Path) -> None:
    """Write the key samples as PNG files, with a blank answers.csv, to query a service by hand."""
    from srdw_fast.srdw import by_hand

    count = len(by_hand.export(key, receipt, output))
    click.echo(printable(f"Wrote {count} key samples. Enter each one's class number in {output / by_hand.SHEET}"))


@srdw.command("verify-core")
@click.argument("model")
@key_option
@receipt_option
@json_option
def verify_core(model: str, key: Key, receipt: Path, as_json: bool) -> None:
    """Say whether the core is as it was shipped, whatever became of the rest. Exits 0 if so, and 1 if not."""
    from srdw_fast.srdw.core import compensation

    report = compensation.verify_core(model, key, receipt)
    core, whole = ("intact" if intact else "not intact" for intact in (report.intact, report.model_intact))
    lines = [f"The core is {core}; the whole model is {whole}"] + [
        f"  {layer.state}: {layer.tensor} ({'head, ' * layer.is_head}{layer.weights:,} weights, "
        f"alignment error {layer.alignment_error:.3g})"
        for layer in report.layers
    ]
    show(as_json, report.to_dict(), lines)
    sys.exit(EXIT_CODES["intact" if report.intact else "changed"])


@srdw.command("restore-core")
@click.argument("model")
@key_option
@receipt_option
@click.option("-o", "--output", type=PATH, required=True, help="The restored file or folder.")
@force_option
@json_option
def restore_core(model: str, key: Key, receipt: Path, output: Path, force: bool, as_json: bool) -> None:
    """Write a copy of MODEL whose core has its original values. A new head, and all else, stay as they are."""
    from srdw_fast.srdw import on_disk

    restored = on_disk.restore_core_of_checkpoint(model, key, receipt, output, force)
    show(as_json, {"output": output, "tensors": restored}, [f"Restored the core in {output}: {', '.join(restored)}"])
