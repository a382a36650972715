"""`python -m srdw_fast`, which is also how torchrun starts a command."""

from srdw_fast.cli import main

main(prog_name="srdw-fast")
