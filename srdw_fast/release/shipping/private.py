"""Knows what is the owner's business alone: by a file's name, by its bytes, or as an input of the command."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from srdw_fast.checkpoints import contents
from srdw_fast.owners import RECEIPT, SECRET_KEY
from srdw_fast.stored.magic import KEY_FORMAT, RECEIPT_MAGIC

CREDENTIAL = "it holds a credential"
_NAMES = re.compile(
    r"(.*[-_.])?(credentials?|secrets?|passwords?|passwd|api[-_]?keys?|service[-_]account|cookies)([-_.].*)?|"
    r"(.*[-_])?(env|token|kaggle)(\.(txt|json))?|(.*[-_.])?(licensees?|customers|clients)([-_.].*)?\.(csv|tsv|txt|json)"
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
    rb"(?i)(?:(?:api|secret|access|private)[-_]?key|secret|passw(?:or)?d|(?:access|auth|hub|hf|api|github)[-_]token)"
    rb"\\?[\"']?[ \t]*[:=][ \t]*(\\?[\"'])?([\w/+=!@#%^&*.-]{6,200})(?![\w(\[])"
)
_PLACEHOLDER = re.compile(
    rb"(?i)your|xxx|example|here|\.\.\.|\*\*\*|dummy|^[\d.]+$|^[a-z_.]*(key|token|secret|password)$"
)
_MAX_SETTINGS_BYTES = 1 << 18  # larger texts are vocabularies, which hold every word
_OUR_SECRET = re.compile(rb"secret\W{1,12}[0-9a-f]{64}")
_HASH = re.compile(r"[0-9a-f]{30,}")


def owners_within(path: Path, inputs: "Inputs") -> str | None:
    """Finds a secret key or a receipt anywhere in a file, where `owners_file` reads only its start."""
    if path.stat().st_size > contents.MAX_BYTES:
        return None
    data = path.read_bytes()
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


def has_credential(name: str, data: bytes) -> bool:
    if any(pattern.search(data) for pattern in _TOKENS):
        return True
    is_code = name.endswith((".py", ".ipynb", ".md"))  # where a value without quotes is a variable
    settings = _SETTING.findall(data) if len(data) <= _MAX_SETTINGS_BYTES else ()
    return any((quote or not is_code) and not _PLACEHOLDER.search(value) for quote, value in settings)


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
    return not (_HASH.search(target.name) or cached or (expected and target.name == PurePosixPath(name).name))


class Inputs:
    """The command's own inputs, also when they were copied or saved again, and the secret of a key among them."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths = [path for path in map(Path, paths) if path.is_file()]
        data = [path.read_bytes() for path in self._paths if path.stat().st_size <= contents.MAX_BYTES]
        self._lines = {lines for lines in map(_lines, data) if lines}
        found = (found[-64:] for text in data for found in _OUR_SECRET.findall(text.replace(b"\0", b"")))
        self.secrets = [form for text in found for form in (text, text.upper(), bytes.fromhex(text.decode()))]

    def has_path(self, path: Path) -> bool:
        return any(map(path.samefile, self._paths))

    def has_data(self, data: bytes) -> bool:
        return bool(self._lines) and _lines(data) in self._lines


def _lines(data: bytes) -> bytes:
    return b"\n".join(contents.plain(data).split())
