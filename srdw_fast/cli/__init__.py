"""The `srdw-fast` command. Each subcommand parses, calls the library and prints."""

import atexit
import gc
import os
import sys
import warnings
from importlib import import_module
from typing import Any

import click

from srdw_fast.cli.exits import BAD_INPUT, CLOSED_PIPE, FAULT, INTERRUPTED
from srdw_fast.errors import NoFingerprintWarning, SrdwError
from srdw_fast.text import printable

# A command's module loads only when it is run, so that file commands never import torch.
_MODULES = [
    "marking.keygen",
    "marking.protect",
    "examining.verify",
    "marking.restore",
    "examining.payload",
    "marking.issue",
    "examining.trace",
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


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        return getattr(import_module(f"{__name__}.{_COMMANDS[cmd_name]}"), cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        """Python and click exit with 1 on a crash or an interrupt, which would read as the verdict "changed"."""
        # When numpy loads, its BLAS threads otherwise spin on the cores that the kernels are about to need.
        os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
        atexit.register(gc.freeze)  # The last collection, over all that torch has loaded, frees nothing that matters.
        try:
            with warnings.catch_warnings(action="ignore", category=NoFingerprintWarning):  # A note says so.
                return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit):
            raise
        except (KeyboardInterrupt, click.Abort):
            _fail("interrupted", INTERRUPTED)
        except SrdwError as error:
            _fail(str(error), BAD_INPUT)
        except MemoryError:
            _fail("out of memory", BAD_INPUT)
        except BrokenPipeError:
            os._exit(CLOSED_PIPE)  # quietly, and without flushing into the closed pipe again
        except OSError as error:
            path = error.filename2 or error.filename
            _fail(f"{path}: {error.strerror}" if path else error.strerror or str(error), BAD_INPUT)
        except Exception:
            sys.excepthook(*sys.exc_info())
            sys.exit(FAULT)


def _fail(message: str, code: int) -> None:
    click.echo(f"Error: {printable(message)}", err=True)
    sys.exit(code)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="srdw-fast")
def main() -> None:
    """Prove that a model is yours, trace a leaked copy, locate tampering and restore the original."""
