"""`srdw-fast ask`."""

from pathlib import Path

import click

from srdw_fast import tables
from srdw_fast.cli.options import PATH, json_option
from srdw_fast.cli.output import note_lines, show
from srdw_fast.files import read_limited

_MAX_PROMPT_BYTES = 1 << 26


@click.command()
@click.argument("url")
@click.option("--model", required=True, metavar="NAME", help="The model's name at the service.")
@click.option("-o", "--output", type=PATH, required=True, help="The transcript. One that exists is continued.")
@click.option(
    "--tokens", default=2000, show_default=True, help="The budget: tokens of replies in the whole transcript."
)
@click.option("--prompts", type=PATH, help="A text file with a prompt on each line.  [default: 1,024 ordinary ones]")
@click.option("--top", default=20, show_default=True, help="Log-probabilities for each token, or 0 for text alone.")
@click.option("--temperature", default=0.0, show_default=True, help="Text alone tells most at 0.")
@click.option("--chat/--no-chat", default=True, help="Send messages, or text to continue.  [default: chat]")
@json_option
def ask(
    url: str,
    model: str,
    output: Path,
    tokens: int,
    prompts: Path | None,
    top: int,
    temperature: float,
    chat: bool,
    as_json: bool,
) -> None:
    """Put ordinary prompts to the OpenAI-style service at URL, and save its replies for `trace --answers`.

    An API key is read from the environment variable SRDW_FAST_API_KEY, and is never stored.
    """
    from srdw_fast.forensics.answers.services import asking

    own = None
    if prompts:
        text = tables.decoded(read_limited(prompts, _MAX_PROMPT_BYTES, "a list of prompts"), prompts)
        own = [line.strip() for line in tables.lines_of(text) if line.strip()]
    done = asking.ask(url, model, output, tokens=tokens, prompts=own, top=top, temperature=temperature, chat=chat)
    show(
        as_json,
        done.to_dict(),
        [f"{output} holds {done.tokens:,} tokens in {done.replies:,} replies", *note_lines(done.notes)],
    )
