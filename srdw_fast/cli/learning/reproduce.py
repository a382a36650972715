"""`srdw-fast reproduce`."""

from pathlib import Path

import click

from srdw_fast.cli.options import PATH, device_option
from srdw_fast.devices import choose_device
from srdw_fast.text import printable


@click.command()
@click.option("--data", type=PATH, required=True, help="The folder that holds mnist/, cifar10/, stl10/ and pacs/.")
@click.option("-o", "--output", type=PATH, required=True, help="A new folder, or that of a run to go on with.")
@click.option(
    "--scale", type=click.Choice(["quick", "cpu", "paper"]), default="quick", show_default=True, help="How large a run."
)
@click.option("--case", "cases", multiple=True, help="Only this case, such as skd, dann, mdda or rfa. Repeatable.")
@click.option("--seed", "seeds", type=int, multiple=True, help="Only this seed. Repeatable.")
@click.option("--part", "parts", multiple=True, help="Only transfer, attacks, sweeps or controls. Repeatable.")
@device_option
@click.option("--download", is_flag=True, help="Let torchvision fetch MNIST, CIFAR-10 and STL-10 into the data folder.")
def reproduce(
    data: Path,
    output: Path,
    scale: str,
    cases: tuple[str, ...],
    seeds: tuple[int, ...],
    parts: tuple[str, ...],
    device: str | None,
    download: bool,
) -> None:
    """Run the SRDW paper's experiments, and write its Tables 3-5 and Figures 5-12 to OUTPUT/report.md.

    Stop it at any time: the same command goes on from the last finished measurement.
    """
    from srdw_fast.reproduction.srdw import running

    parts = parts or running.PARTS
    report = running.reproduce(
        data, output, scale, cases=cases, seeds=seeds, parts=parts, device=choose_device(device), download=download
    )
    click.echo(printable(f"Wrote {report}"))
