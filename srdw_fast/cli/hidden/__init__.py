"""`srdw-fast hidden`: image watermarks. The library is imported inside each command, so that help needs no torch."""

import click

from srdw_fast.cli.hidden import evaluate, images, protection, train


@click.group(
    commands=[images.embed, images.extract, train.train, evaluate.evaluate, protection.protect, protection.verify]
)
def hidden() -> None:
    """Hide bits in images, and protect the model that reads them."""
