"""`srdw-fast doctor`."""

import sys

import click

from srdw_fast.cli.options import json_option
from srdw_fast.cli.output import show


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Print versions, and try every kernel and a real protect, verify and restore on each device.

    Each kernel must write the CPU's bytes in each dtype. Exits 1 if a device fails.
    """
    from srdw_fast.protection.checkup import check_up

    checkup = check_up()
    lines = [f"{name.replace('_', ' ')}: {value}" for name, value in (checkup.facts | checkup.checks).items()]
    show(as_json, checkup.facts | {"checks": checkup.checks, "ok": checkup.ok}, lines)
    sys.exit(0 if checkup.ok else 1)
