"""python -m bench.figures: runs the commands that docs/results names, and puts what they print on its pages.

A page asks for a command's output with two lines, between which the output is written:

    <!-- figures: python -m bench.protection.marks -->
    <!-- /figures -->
"""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import click

from bench.kernels.results import ROOT, describe_commit, describe_hardware
from srdw_fast.files import write_new

PAGES = ROOT / "docs" / "results"
_SECTION = re.compile(r"^<!-- figures: (python [^\n]*) -->\n(.*?)^<!-- /figures -->$", re.MULTILINE | re.DOTALL)


def commands_in(page: Path) -> list[str]:
    return [found[1] for found in _SECTION.finditer(page.read_text("utf-8"))]


def fill(page: Path, command: str, text: str) -> None:
    def filled(found: re.Match[str]) -> str:
        return f"<!-- figures: {command} -->\n{text.strip()}\n<!-- /figures -->" if found[1] == command else found[0]

    write_new(page, _SECTION.sub(filled, page.read_text("utf-8")).encode(), overwrite=True)


@click.command(help=__doc__)
@click.argument("only", default="")
@click.option("--list", "listing", is_flag=True, help="Print the commands that match the pattern ONLY, and run none.")
@click.option("--pages", type=click.Path(path_type=Path, exists=True, file_okay=False), default=PAGES)
def main(only: str, listing: bool, pages: Path) -> None:
    wanted = [(page, command) for page in sorted(pages.glob("*.md")) for command in commands_in(page)]
    if not (wanted := [(page, command) for page, command in wanted if re.search(only, command)]):
        raise click.UsageError(f"no page in {pages} names a command that matches {only!r}")
    if not listing and (commit := describe_commit()).endswith("-dirty"):
        raise click.UsageError("figures must come from a commit: commit your changes to the code first")
    for page, command in wanted:
        click.echo(f"{page.name}: {command}", err=not listing)
        if listing:
            continue
        run = subprocess.run([sys.executable, *shlex.split(command)[1:]], cwd=ROOT, stdout=subprocess.PIPE, text=True)
        if run.returncode:
            raise click.ClickException(f"{command} failed with exit {run.returncode}; {page.name} keeps its figures")
        source = f"From `{command}` at commit {commit}, on {describe_hardware('cpu')}."
        fill(page, command, f"{run.stdout.strip()}\n\n{source}")


if __name__ == "__main__":
    main()
