"""Fetches a model from the Hugging Face hub. The repository's list of files decides what, never the cache."""

import hashlib
import json
import re
import secrets
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from urllib.parse import quote

from srdw_fast.checkpoints import folder, shards
from srdw_fast.checkpoints.contents import LFS_POINTER
from srdw_fast.checkpoints.formats import FOREIGN, SMALLEST_WEIGHTS, format_by_name
from srdw_fast.errors import InputError, first_line
from srdw_fast.files import write_new

Sizes = dict[str, int]

_ID = re.compile(r"(\w[\w.-]*)/(\w[\w.-]*)(?:@(\w[\w./+-]*))?")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_EXPORTED_BIN = re.compile(r"(^|/)(openvino|coreml|ggml).*\.bin$")
_DOWNLOADS = 8  # at a time


def is_hub_id(text: str) -> bool:
    """Like `owner/name` or `owner/name@revision`, and not like the path of a weight file."""
    return bool((found := _ID.fullmatch(text)) and not format_by_name(found[2]))


def fetch(hub_id: str, suspect: bool) -> Path:
    """A folder, named after the commit, with a link into the hub's cache for each file that was chosen.

    A Git LFS pointer stands for each weight file that could not be read anyway.
    """
    from huggingface_hub import cached_assets_path, hf_hub_download

    repository, _, revision = hub_id.partition("@")
    try:
        home = cached_assets_path("srdw_fast", *repository.split("/"))
        commit, sizes = _listing(repository, revision or "main", home)
        fetched, pointers = choose(sizes, suspect)
        root = home / hashlib.sha256(json.dumps([fetched, pointers]).encode()).hexdigest()[:16] / commit
        with ThreadPoolExecutor(_DOWNLOADS) as pool:
            cached = list(pool.map(lambda name: hf_hub_download(repository, name, revision=commit), fetched))
    except Exception as error:  # the client raises its own errors and those of its HTTP library
        reason = first_line(error, limit=None)
        raise InputError(
            f"{hub_id} is no file or folder, and the hub did not give a model of that name: {reason}"
        ) from None
    root.mkdir(parents=True, exist_ok=True)
    for name in fetched + pointers:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
    for name, path in zip(fetched, cached, strict=True):
        (link := home / f".{secrets.token_hex(8)}").symlink_to(Path(path).absolute())
        link.replace(root / name)
    for name in (name for name in pointers if not (root / name).exists()):
        (root / name).write_bytes(LFS_POINTER + f".github.com/spec/v1\nsize {sizes[name]}\n".encode())
    return root


def origin(hub_id: str, root: Path) -> str:
    from huggingface_hub import constants

    repository = hub_id.partition("@")[0]
    if constants.HF_HUB_OFFLINE:
        return f"took {repository} from the hub's cache, at commit {root.name}: HF_HUB_OFFLINE is set, so it may be old"
    pinned = ", as named (the hub was not asked for a newer one)" if hub_id.endswith(f"@{root.name}") else ""
    return f"fetched {repository} from the hub, at commit {root.name}{pinned}"


def choose(sizes: Sizes, suspect: bool) -> tuple[list[str], list[str]]:
    """The files to fetch, and the weights that are left on the hub.

    Of a suspect, all is fetched that can be read. Of a model to work on, a pickle is left out if it has the name and
    the size of safetensors beside it.
    """
    names = sorted(name for name in sizes if not folder.is_litter(name) or format_by_name(name))
    formats = {name: format_by_name(name) for name in names}
    foreign = [name for name in names if PurePosixPath(name.lower()).suffix in FOREIGN or ".onnx." in name.lower()]
    foreign = sorted({*foreign, *filter(_EXPORTED_BIN.search, names)})
    readable = [name for name, format in formats.items() if format and format.markable and name not in foreign]
    if not any(sizes[name] >= SMALLEST_WEIGHTS for name in readable):
        foreign = [name for name in foreign if ".onnx" not in name.lower() and not (suspect and formats[name])]
    totals = dict[tuple[str, bool], int]()
    for name in readable:
        totals[_network(name)] = totals.get(_network(name), 0) + sizes[name]

    def is_second_form(name: str) -> bool:
        network, safe = _network(name)
        if suspect or safe or not (formats[name] or shards.USUAL_INDEX.search(name)):
            return False
        return 0 < totals.get((network, False), 0) < 2.2 * totals.get((network, True), 0)  # it may be in float32

    return [name for name in names if name not in foreign and not is_second_form(name)], foreign


def _network(name: str) -> tuple[str, bool]:
    """What the names of one network's files and indexes have in common, and whether this one is for safetensors."""
    stem = re.sub(r"-\d+-of-\d+|\.(safetensors|bin|index|json)\b", "", name)
    return re.sub(r"(?<!\w)pytorch_model", "model", stem), ".safetensors" in name


def _listing(repository: str, revision: str, home: Path) -> tuple[str, Sizes]:
    """The commit and its files. An earlier answer serves only for a full commit, or if the user has gone offline."""
    from huggingface_hub import HfApi, constants
    from huggingface_hub.hf_api import RepoFile

    kept = home / f"{quote(revision, safe='')}.json"
    if kept.is_file() and (constants.HF_HUB_OFFLINE or _COMMIT.fullmatch(revision)):
        commit, sizes = json.loads(kept.read_bytes())
        return commit, sizes
    if constants.HF_HUB_OFFLINE:
        raise InputError("HF_HUB_OFFLINE is set, and its files were never listed: go online once, or give its folder")
    api = HfApi()
    commit = api.model_info(repository, revision=revision, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT).sha or ""
    if not _COMMIT.fullmatch(commit):
        raise InputError("its answer names no commit")
    sizes = {}
    for item in api.list_repo_tree(repository, recursive=True, revision=commit):
        if {"", ".", ".."} & set(re.split(r"[/\\]", item.path)):
            raise InputError(f"it lists {item.path!r}, which is not a path inside the repository")
        if isinstance(item, RepoFile):
            sizes[item.path] = item.size
        if len(sizes) > folder.MAX_FILES:
            raise InputError(f"it has more than {folder.MAX_FILES:,} files")
    for path in {kept, home / f"{commit}.json"}:
        write_new(path, json.dumps([commit, sizes]).encode(), overwrite=True)
    return commit, sizes
