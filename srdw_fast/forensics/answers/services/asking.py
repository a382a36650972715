"""Puts prompts to an OpenAI-style service, and keeps its replies in a transcript."""

import json
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from srdw_fast import progress
from srdw_fast.errors import InputError, first_line
from srdw_fast.extras import require
from srdw_fast.files import PathLike, check_new, write_new
from srdw_fast.forensics.answers.services.prompts import ordinary_prompts
from srdw_fast.results import plain
from srdw_fast.stored import transcript
from srdw_fast.stored.transcript import Reply, Settings, Token

KEY_VARIABLE = "SRDW_FAST_API_KEY"  # not the client's own, whose key would go to a suspect unasked

_REPLY_TOKENS, _RETRIES, _SECONDS = 128, 5, 300
_SHORTEST_SECRET = 8
_MOST_BYTES = 1 << 26


@dataclass(frozen=True)
class Asked:
    """What a transcript holds after `ask`."""

    transcript: Path  # the file
    replies: int  # how many it holds, with those of earlier runs
    tokens: int  # how many tokens those replies hold, as the service counted them
    notes: tuple[str, ...]  # advice, such as that the prompts ran out

    def to_dict(self) -> dict[str, Any]:
        return plain(self)


def ask(
    url: str,
    model: str,
    output: PathLike,
    *,
    tokens: int = 2000,
    prompts: Iterable[str] | None = None,
    top: int = 20,
    temperature: float = 0.0,
    chat: bool = True,
) -> Asked:
    """Asks the service at `url` until the transcript holds so many `tokens` of replies, or the prompts run out.

    A transcript that exists is continued. `top` is how many log-probabilities to ask for at each token, or 0 for text
    alone. Any API key is taken from the environment variable SRDW_FAST_API_KEY, and is never stored.
    """
    if not (tokens > 0 and 0 <= top <= transcript.MAX_TOP and 0 <= temperature <= 2):
        raise InputError(
            f"tokens must be positive, top from 0 to {transcript.MAX_TOP:,} and the temperature from 0 to 2"
        )
    path, settings = Path(output), Settings(_checked(url), model, chat, top, float(temperature))
    if path.exists():
        earlier = transcript.read(path)
        if earlier.settings != settings:
            raise InputError(f"{path} was begun with other settings, {plain(earlier.settings)}: choose another name")
    else:
        check_new(path)
        earlier = transcript.Transcript(settings, [], 0)
    replies, asked = earlier.replies, {reply.prompt for reply in earlier.replies}
    waiting = [one for one in dict.fromkeys(ordinary_prompts() if prompts is None else prompts) if one not in asked]
    spent, size = sum(reply.spent for reply in replies), earlier.whole_bytes
    expected = len(replies) + math.ceil(max(0, tokens - spent) / _REPLY_TOKENS)
    with _Service(settings) as service, progress.steps("ask", expected, "reply", len(replies)) as step:
        for prompt in waiting:
            if spent >= tokens:
                break
            step(prompt)
            replies.append(service.reply(prompt, min(_REPLY_TOKENS, tokens - spent)))
            spent, size = spent + replies[-1].spent, _append(path, size, settings, replies[-1])
    if not replies:
        raise InputError("there are no prompts to ask")
    notes = [f"the prompts ran out after {spent:,} tokens: give more"] if spent < tokens else []
    if top and not any(reply.tokens for reply in replies):
        notes.append("the service gave no log-probabilities, so a verdict needs far more tokens")
    return Asked(path, len(replies), spent, tuple(notes))


def _checked(url: str) -> str:
    try:
        parts = urlsplit(url)
        fit = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        fit = False
    if not fit:
        raise InputError("the URL must be that of the service's API, such as https://example.com/v1")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise InputError(f"the URL is stored, so it may hold no password or query: put the key in {KEY_VARIABLE}")
    return url.rstrip("/")


def _append(path: Path, size: int, settings: Settings, reply: Reply) -> int:
    """Writes after the first `size` bytes, and returns the new size. A service that never replies leaves no file."""
    if not size:
        write_new(path, settings.line() + reply.line())
        return path.stat().st_size
    if size + len(reply.line()) >= transcript.MAX_BYTES:
        raise InputError(f"{path} is full: a transcript holds at most {transcript.MAX_BYTES:,} bytes")
    with path.open("r+b") as file:
        file.seek(size - 1)
        file.write(reply.line() if file.read(1) == b"\n" else b"\n" + reply.line())
        file.truncate()
        os.fsync(file.fileno())
        return file.tell()


def _cut_short(response: Any) -> None:
    """The client reads each body whole, an error's too. This ends it just past the limit, counted once decompressed."""
    pieces = response.iter_bytes

    def limited(*size: int | None) -> Iterator[bytes]:
        count = 0
        for piece in pieces(*size):
            yield piece
            if (count := count + len(piece)) > _MOST_BYTES:
                return response.close()

    response.iter_bytes = limited


class _Service:
    """It is sent no redirected request, and nothing of the user's own OpenAI account."""

    def __init__(self, settings: Settings) -> None:
        self._openai, self._settings = require("openai", "asking a service"), settings
        self._secret = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._secret.isascii() and self._secret.isprintable()):
            raise InputError(f"{KEY_VARIABLE} must be one line of ASCII")
        self._client = self._openai.OpenAI(
            base_url=settings.url,
            api_key=self._secret or "none",
            max_retries=_RETRIES,
            timeout=_SECONDS,
            http_client=self._openai.DefaultHttpxClient(follow_redirects=False, event_hooks={"response": [_cut_short]}),
        )
        # The client takes further headers from the environment.
        self._headers = dict.fromkeys(self._client.default_headers, self._openai.Omit())
        self._headers |= {"Content-Type": "application/json", "Authorization": f"Bearer {self._secret or 'none'}"}

    def __enter__(self) -> "_Service":
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def reply(self, prompt: str, most: int) -> Reply:
        settings, options = self._settings, dict[str, Any]()
        if settings.chat:
            endpoint, options["messages"] = self._client.chat.completions, [{"role": "user", "content": prompt}]
            options |= {"logprobs": True, "top_logprobs": settings.top} if settings.top else {}
        else:
            endpoint, options["prompt"] = self._client.completions, prompt
            options |= {"logprobs": settings.top} if settings.top else {}
        try:
            body = endpoint.with_raw_response.create(
                model=settings.model,
                max_tokens=most,
                temperature=settings.temperature,
                extra_headers=self._headers,
                **options,
            ).content
        except self._openai.OpenAIError as error:
            said = first_line(error, None)
            said = (said.replace(self._secret, "[key]") if self._secret else said)[:300]
            advice = {400: "; if it gives no log-probabilities, or fewer, lower `top`", 401: f"; set {KEY_VARIABLE}"}
            advice[404] = "; check the model's name, and whether the URL should end in /v1"
            raise InputError(
                f"{settings.url} did not answer: {said}{advice.get(getattr(error, 'status_code', 0), '')}"
            ) from None
        if len(body) > _MOST_BYTES:
            raise InputError(f"{settings.url} sent a reply of more than {_MOST_BYTES:,} bytes")
        try:
            line = _reply(json.loads(body), prompt, most, settings.chat).line()
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError):
            raise InputError(f"{settings.url} did not answer as an OpenAI-style service does") from None
        if len(self._secret) >= _SHORTEST_SECRET and self._secret.encode() in line:
            raise InputError(f"{settings.url} repeated the API key in its reply, which was therefore not stored")
        return Reply.parse(line, f"the answer of {settings.url}")


def _reply(body: Any, prompt: str, most: int, chat: bool) -> Reply:
    choice, usage = body["choices"][0], body.get("usage") or {}
    given = choice.get("logprobs") or {}
    tokens: list[Token]
    if "tokens" in given:  # the completions of OpenAI and vLLM; llama.cpp's have the form of a chat's
        tops = ((top or {}).items() for top in given["top_logprobs"])
        tokens = [(text, _finite(top)) for text, top in zip(given["tokens"], tops, strict=True)]
    else:
        tokens = [
            (_text(one), _finite((_text(other), other["logprob"]) for other in one.get("top_logprobs") or []))
            for one in given.get("content") or []
        ]
    text = (choice["message"]["content"] if chat else choice["text"]) or ""
    spent = max(1, usage.get("completion_tokens") or len(tokens) or most)
    return Reply(
        prompt, text, datetime.now(UTC).isoformat(timespec="seconds"), usage.get("prompt_tokens") or 0, spent, tokens
    )


def _text(token: Any) -> str:
    """llama.cpp cuts an unfinished character off `token`, which then spells another token, but leaves it in `bytes`."""
    return bytes(list(token["bytes"])).decode(errors="replace") if token.get("bytes") else token["token"]


def _finite(top: Iterable[tuple[str, Any]]) -> list[tuple[str, float]]:
    """For a probability of 0, vLLM gives -9999, and llama.cpp the least float."""
    return [(text, float(value)) for text, value in top if value is not None and -9999 < value < math.inf]
