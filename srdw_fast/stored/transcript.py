"""A transcript: a line of JSON that says how a service was asked, and then a line for each of its replies."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from srdw_fast.errors import InputError
from srdw_fast.files import read_limited
from srdw_fast.stored.magic import TRANSCRIPT_FORMAT
from srdw_fast.stored.schema import COUNT, Fields, fits

VERSION = 1
MAX_BYTES, MAX_LINE = 1 << 30, 1 << 24
MAX_TOP = 1000

_SETTINGS = {"url": str, "model": str, "chat": bool, "top": range(MAX_TOP + 1), "temperature": float | int}
_REPLY = {"prompt": str, "text": str, "time": str, "prompt_tokens": COUNT, "spent": COUNT}
_REPLY |= {"tokens": [(str, [(str, float)])]}

Token = tuple[
    str, list[tuple[str, float]]
]  # its text, and the likeliest texts in its place with their log-probabilities


@dataclass(frozen=True)
class Settings:
    url: str
    model: str
    chat: bool  # each prompt was a user's message, rather than text to continue
    top: int  # log-probabilities that were asked for at each token
    temperature: float

    def line(self) -> bytes:
        return _line({"format": TRANSCRIPT_FORMAT, "version": VERSION} | asdict(self))


@dataclass(frozen=True)
class Reply:
    prompt: str
    text: str
    time: str  # ISO 8601
    prompt_tokens: int  # as the service counted them, or 0
    spent: int  # of the budget
    tokens: list[Token]  # none if the service gave text alone

    def line(self) -> bytes:
        return _line(asdict(self))

    @classmethod
    def parse(cls, line: bytes, where: str) -> "Reply":
        fields = _fields(line, _REPLY, f"{where} is not a reply")
        tokens = [(text, [(other, value) for other, value in top]) for text, top in fields["tokens"]]
        if any(len(top) > MAX_TOP + 1 or not all(math.isfinite(value) for _, value in top) for _, top in tokens):
            raise InputError(f"{where} is not a reply: a token has at most {MAX_TOP:,} log-probabilities, all finite")
        fields["tokens"] = tokens
        return cls(**fields)


@dataclass(frozen=True)
class Transcript:
    settings: Settings
    replies: list[Reply]
    whole_bytes: int  # what follows is a line that an interruption cut short


def read(path: Path) -> Transcript:
    data = read_limited(path, MAX_BYTES, "a transcript")
    first, *lines = data.split(b"\n")
    head = _fields(first, {"format": str, "version": int}, refusal := f"{path} is not a transcript that `ask` wrote")
    if head["format"] != TRANSCRIPT_FORMAT:
        raise InputError(refusal)
    if head["version"] != VERSION:
        raise InputError(f"{path} is a transcript of version {head['version']}: upgrade srdw-fast to read it")
    settings, replies, whole = Settings(**_fields(first, _SETTINGS, refusal)), [], len(data)
    for number, line in enumerate(lines, 2):
        try:
            replies += [Reply.parse(line, f"{path}, line {number},")] if line.strip() else []
        except InputError:
            if number <= len(lines):
                raise
            whole -= len(line)
    return Transcript(settings, replies, whole)


def _line(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


def _fields(line: bytes, schema: dict[str, Any], refusal: str) -> dict[str, Any]:
    if len(line) > MAX_LINE:
        raise InputError(f"{refusal}: it is longer than {MAX_LINE:,} bytes")
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        fields = None
    if not fits(fields, Fields(schema, {})):
        raise InputError(f"{refusal}: it must be JSON with the fields {', '.join(schema)}")
    return {name: fields[name] for name in schema}
