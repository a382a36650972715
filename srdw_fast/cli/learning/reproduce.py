"""`srdw-fast reproduce`."""

from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from srdw_fast.cli.options import PATH, device_option
from srdw_fast.devices import choose_device
from srdw_fast.text import printable


@click.command()
@click.option(
    "--paper", type=click.Choice(["srdw", "hidden"]), default="srdw", show_default=True, help="Which to reproduce."
)
@click.option(
    "--data",
    type=PATH,
    required=True,
    help="The folder that holds mnist/, cifar10/, stl10/ and pacs/; for hidden, photos.",
)
@click.option("-o", "--output", type=PATH, required=True, help="A new folder, or that of a run to go on with.")
@click.option(
    "--scale", type=click.Choice(["quick", "cpu", "paper"]), default="quick", show_default=True, help="How large a run."
)
@click.option("--case", "cases", multiple=True, help="Only this case, such as skd, dann, mdda or rfa. Repeatable.")
@click.option("--seed", "seeds", type=int, multiple=True, help="Only this seed. Repeatable.")
@click.option(
    "--stage", "--part", "stages", multiple=True, help="Only transfer, attacks, sweeps or controls. Repeatable."
)
@device_option
@click.option("--download", is_flag=True, help="Let torchvision fetch MNIST, CIFAR-10 and STL-10 into the data folder.")
@click.pass_context
def reproduce(
    context: click.Context,
    paper: str,
    data: Path,
    output: Path,
    scale: str,
    cases: tuple[str, ...],
    seeds: tuple[int, ...],
    stages: tuple[str, ...],
    device: str | None,
    download: bool,
) -> None:
    """Run a paper's experiments, and write its tables and figures to OUTPUT/report.md.

    srdw gives that paper's Tables 3-5 and Figures 5-12. Stop it at any time: the same command goes on from the last
    finished measurement. hidden gives the multipurpose paper's Tables 1-3 and Figures 4-7 in a new folder, and takes
    only --data, --output and --device.
    """
    narrowing: dict[str, Any] = {"scale": scale, "cases": cases, "seeds": seeds, "stages": stages, "download": download}
    if paper == "srdw":
        from srdw_fast.reproduction.srdw import running

        report = running.reproduce(data, output, device=choose_device(device), **narrowing)
    elif any(context.get_parameter_source(name) != ParameterSource.DEFAULT for name in narrowing):
        raise click.UsageError("--scale, --case, --seed, --stage and --download are for --paper srdw")
    else:
        from srdw_fast.reproduction import hidden

        report = hidden.reproduce(data, output, device=choose_device(device))
    click.echo(printable(f"Wrote {report}"))
