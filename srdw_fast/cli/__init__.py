"""The `srdw-fast` command. Each subcommand parses, calls the library and prints."""

import atexit
import gc
import io
import json
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import click

from srdw_fast.cli.exits import BAD_INPUT, CLOSED_PIPE, FAULT, INTERRUPTED
from srdw_fast.errors import NoFingerprintWarning, SrdwError, first_line
from srdw_fast.progress import LOG
from srdw_fast.text import printable

# A command's module loads only when it is run, so that file commands never import torch.
_MODULES = [
    "marking.keygen",
    "marking.pubkey",
    "marking.protect",
    "marking.sign",
    "examining.verify",
    "marking.restore",
    "examining.payload",
    "marking.issue",
    "examining.trace",
    "examining.scan",
    "examining.ask",
    "examining.report",
    "marking.commit",
    "examining.dispute",
    "learning.srdw",
    "learning.attack",
    "learning.reproduce",
    "hidden",
    "demo",
    "doctor",
]
_COMMANDS = {module.rpartition(".")[2]: module for module in _MODULES}
_JSON = "srdw_fast.json"
_SECRET = re.compile("[0-9a-fA-F]{64,}")  # a key's text may have been given where no argument was expected


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        return getattr(import_module(f"{__name__}.{_COMMANDS[cmd_name]}"), cmd_name)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[_JSON] = "--json" in args
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        """Python and click exit with 1 on a crash or an interrupt, which would read as the verdict "changed"."""
        # When numpy loads, its BLAS threads otherwise spin on the cores that the kernels are about to need.
        os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
        atexit.register(gc.freeze)  # The last collection, over all that torch has loaded, frees nothing that matters.
        try:
            # A note says what the warning would.
            with warnings.catch_warnings(action="ignore", category=NoFingerprintWarning), _logged():
                return super().invoke(ctx)
        except click.exceptions.Exit:
            raise
        except click.ClickException as error:
            error.show(shown := io.StringIO())
            click.echo(_SECRET.sub("...", shown.getvalue()), err=True, nl=False)
            _show_json(ctx, error, _SECRET.sub("...", error.format_message()), error.exit_code)
            sys.exit(error.exit_code)
        except (KeyboardInterrupt, click.Abort) as error:
            _fail(ctx, error, "interrupted", INTERRUPTED)
        except SrdwError as error:
            _fail(ctx, error, str(error))
        except MemoryError as error:
            _fail(ctx, error, "out of memory")
        except BrokenPipeError:
            os._exit(CLOSED_PIPE)  # quietly, and without flushing into the closed pipe again
        except OSError as error:
            path = error.filename2 or error.filename
            _fail(ctx, error, f"{path}: {error.strerror}" if path else error.strerror or str(error))
        except Exception as error:
            sys.excepthook(*sys.exc_info())
            _show_json(ctx, error, first_line(error), FAULT)
            sys.exit(FAULT)


@contextmanager
def _logged() -> Iterator[None]:
    """Where no terminal shows bars, the log's progress goes to the standard error."""
    handler, level = logging.StreamHandler(), LOG.level
    if not sys.stderr.isatty():
        LOG.addHandler(handler)
        LOG.setLevel(logging.INFO)
    try:
        yield
    finally:
        LOG.removeHandler(handler)
        LOG.setLevel(level)


def _fail(ctx: click.Context, error: BaseException, message: str, code: int = BAD_INPUT) -> None:
    click.echo(f"Error: {printable(message)}", err=True)
    _show_json(ctx, error, message, code)
    sys.exit(code)


def _show_json(ctx: click.Context, error: BaseException, message: str, code: int) -> None:
    if ctx.meta[_JSON]:
        click.echo(json.dumps({"error": message, "kind": type(error).__name__, "exit_code": code}, indent=2))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="srdw-fast")
def main() -> None:
    """Prove that a model is yours, trace a leaked copy, locate tampering and restore the original."""
