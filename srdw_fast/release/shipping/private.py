"""Knows what is the owner's business alone: by a file's name, by its bytes, or as an input of the command."""

import base64
import html
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path, PurePosixPath

from srdw_fast.checkpoints import contents
from srdw_fast.keys import Key
from srdw_fast.owners import RECEIPT, SECRET_KEY
from srdw_fast.stored.magic import KEY_FORMAT, RECEIPT_MAGIC

CREDENTIAL = "it holds a credential"
_NAMES = re.compile(
    r"(.*[-_.])?(credentials?|secrets?|passwords?|passwd|api[-_]?keys?|service[-_]account|cookies)([-_.].*)?|"
    r"(.*[-_])?(env|token|kaggle)(\.(txt|json))?|(.*[-_.])?(licensees?|customers|clients|"
    r"(customer|client)[-_]?list)([-_.\d].*)?\.(csv|tsv|txt|json|md|ya?ml)"
)
OUR_OUTPUT = re.compile(
    rb'<title>Ownership report: |srdw-fast ledger \d|"receipt_required": ?(true|false)|"log10_p": ?-?\d|Traced to .+ \('
)
# Each starts with fixed text, which makes the search fast.
_TOKENS = [
    re.compile(pattern)
    for pattern in (
        rb"PRIVATE KEY-----(?:\s|\\[rn])*[\w+/]{40}",
        rb"AGE-SECRET-KEY-1\w{20}",
        rb"hf_(?<!\whf_)(?=[a-z0-9]*[A-Z])(?=[A-Z0-9]*[a-z])[A-Za-z0-9]{30,40}\b",
        rb"gh(?<!\wgh)[pousr]_[A-Za-z0-9]{36}",
        rb"github_pat_\w{40}",
        rb"glpat-[\w-]{20}",
        rb"sk-(?<![\w-]sk-)(?=[\w-]{0,60}[A-Z])(?=[\w-]{0,60}\d)[\w-]{32}",
        rb"AKIA(?<![\w+/]AKIA)[A-Z0-9]{16}(?![\w+/])(?<!EXAMPLE)",
        rb"xox[abps]-\d[\w-]{20}",
        rb"://[\w.-]{1,64}:(?!pass|\$|<|\{)[^\s/@\"']{6,128}@\w",
    )
]
_SETTING = re.compile(
    rb"(?i)(?:((?:api|secret|access|private)[-_]?key|secret|passw(?:or)?d|(?:access|auth|hub|hf|api|github)[-_]token)"
    rb"|token|(?-i:_KEY))\\?[\"']?[ \t]*[:=][ \t]*(\\?[\"'])?([\w/+=!@#%^&*.-]{6,200})(?![\w(\[])"
)
_PLACEHOLDER = re.compile(
    rb"(?i)your|xxx|example|here|\.\.\.|\*\*\*|dummy|abc123|^(sk-)?[\d.]+$|^[a-z_.-]*(key|token|secret|password)$"
)
_RANDOM = re.compile(rb"(?=.{10})(.*?([A-Za-z]\d|\d[A-Za-z])){2}|(.*?[a-z][A-Z]){5}")
_MAX_SETTINGS_BYTES = 1 << 22
_OUR_SECRET = re.compile(rb"secret\W{1,12}[0-9a-f]{64}")
_HASH = re.compile(r"[0-9a-f]{30,}")


def owners_within(data: bytes, inputs: "Inputs") -> str | None:
    """Finds a secret key or a receipt anywhere, where `owners_file` reads only a file's start."""
    if re.search(RECEIPT_MAGIC + rb"[\x01-\x08]", data):
        return RECEIPT
    text = data.replace(b"\0", b"")
    if any(secret in data or secret in text for secret in inputs.secrets):
        return SECRET_KEY
    return SECRET_KEY if KEY_FORMAT.encode() in text and _OUR_SECRET.search(text) else None


def by_name(name: str) -> str | None:
    if not name.isprintable():
        return "its name is not printable text"
    if any(step.startswith(".") for step in name.split("/")):
        return "it is hidden"
    return None


def has_private_name(name: str) -> bool:
    return any(_NAMES.fullmatch(step) for step in name.lower().split("/")) and not name.endswith(".py")


def has_credential(name: str, data: bytes, needed: bool) -> bool:
    """A value must look like one. Only in settings that the model does not need is any word a password."""
    if any(pattern.search(data) for pattern in _TOKENS):
        return True
    is_code = name.endswith((".py", ".ipynb", ".md"))  # where a value without quotes is a variable
    for telling, quote, value in _SETTING.findall(data[:_MAX_SETTINGS_BYTES]):
        random = _RANDOM.match(value) and (quote or not name.endswith(".py"))
        chosen = (quote or not is_code) and (re.search(rb"\d", value) or not (is_code or needed))
        if (random or (telling and chosen)) and not _PLACEHOLDER.search(value):
            return True
    return False


def leads_astray(root: Path, name: str, expected: bool) -> bool:
    """Whether a link leads to a hidden file, or out of the folder.

    A store of files named by their hashes, such as the hub's cache, counts as inside. So does a file of the same name,
    if the model is `expected` to have one.
    """
    path, inside = root / name, root.resolve()
    target = path.resolve()
    if target.is_relative_to(inside) and not by_name(target.relative_to(inside).as_posix()):
        return False
    cached = "snapshots" in target.parts and any(map(_HASH.fullmatch, target.parts))  # where it has no links
    return not (cached or (expected if target.name == PurePosixPath(name).name else _HASH.search(target.name)))


class Inputs:
    """The command's own inputs, also when they were copied or saved again: files, the key and the licensees."""

    def __init__(self, paths: Iterable[Path] = (), key: Key | None = None, licensees: Iterable[str] = ()) -> None:
        self._licensees = licensees
        self._paths = [path for path in map(Path, paths) if path.is_file()]
        data = [path.read_bytes() for path in self._paths if path.stat().st_size <= contents.MAX_BYTES]
        self._lines = {lines for lines in map(_lines, data) if lines}
        found = (found[-64:] for text in data for found in _OUR_SECRET.findall(text.replace(b"\0", b"")))
        secrets = [bytes.fromhex(text.decode()) for text in found] + ([key._secret] if key else [])
        self.secrets = [form for secret in secrets for form in _spellings(secret)]

    def has_path(self, path: Path) -> bool:
        return any(map(path.samefile, self._paths))

    def has_data(self, data: bytes) -> bool:
        return bool(self._lines) and _lines(data) in self._lines

    def has_licensees(self, text: bytes) -> bool:
        """Whether it names two or more, in whatever case, spacing and escapes."""
        if len(self._names) < 2:
            return False
        plain = re.sub(
            r"\\u([0-9a-fA-F]{4})|\\[nrt]", lambda m: chr(int(m[1] or "20", 16)), text.decode(errors="replace")
        )
        words, found, at = _words(html.unescape(plain)), set[tuple[str, ...]](), 0
        while at < len(words) and len(found) < 2:
            longest = max((n for n in self._lengths.get(words[at], ()) if words[at : at + n] in self._names), default=0)
            found.update([words[at : at + longest]] if longest else [])
            at += longest or 1
        return len(found) > 1

    @cached_property
    def _names(self) -> set[tuple[str, ...]]:
        """Without those of one or two letters, which any text holds."""
        return {words for words in map(_words, self._licensees) if len("".join(words).encode()) > 2}

    @cached_property
    def _lengths(self) -> dict[str, set[int]]:
        """Of the names that start with each word."""
        lengths = defaultdict[str, set[int]](set)
        for name in self._names:
            lengths[name[0]].add(len(name))
        return lengths


def _words(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", text).casefold()))


def _spellings(secret: bytes) -> list[bytes]:
    texts = secret.hex(), secret.hex().upper(), repr(secret)[2:-1]
    return [secret, base64.b64encode(secret)[:42], *map(str.encode, texts)]


def _lines(data: bytes) -> bytes:
    return b"\n".join(contents.plain(data).split())
