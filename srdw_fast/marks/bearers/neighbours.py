"""Sorts a dictionary's large tensors into networks, and sets aside what merely stands beside their weights.

Masks, tables, optimiser moments and copies come and go, so none of them may count when the weights are numbered.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np

from srdw_fast.marks.bearers import samples
from srdw_fast.marks.bearers.choosing import has_both_signs, is_large
from srdw_fast.marks.bearers.memory import recalled
from srdw_fast.marks.bearers.tables import find_blurred_later, find_tables
from srdw_fast.ops.survey import survey
from srdw_fast.ops.tensors import traffic
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.ops.tensors.transfers import to_matrix

_GLANCE, _LOOK = 16, 256  # values read of every tensor, and of those that could be twins
_MOST_COMPARED, _MOST_NETWORKS = 1024, 8
_AGREEMENT, _LEAST_SCORE = 0.6, 6  # twins' signs have this correlation, and this z
_AGREEMENT_IN_LAYER = 0.9  # a trained layer's query and key matrices can reach 0.6
_LARGEST, _LOUD = 16, 10  # noisy tables are sought among so many tensors, and matter from one weight in so many
_ROWS_AT_ONCE = 1024

_NO_DIGITS = str.maketrans("", "", "0123456789")
_WEIGHT = re.compile(r"(.*?)(?:parametrizations\.weight\.original1?|(?<![^.])(?:weight(?:_orig|_v)?|kernel))")
_MOMENT = re.compile(r"exp_avg|momentum_buffer|(?<![^./])optim(?:i[sz]er)?(?:_states?)?[./]")
_ADAPTER = re.compile(r"lora[_.](?:embedding_)?(?:a|b|up|down)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Network:
    """Tensors by number, in natural order."""

    own: list[int]
    twins: dict[int, int]  # tensors that resemble one of its own, such as a running average, and which one
    distinct: list[int]  # its own, less those that resemble an earlier layer's, and tables that noise has blurred


@dataclass(frozen=True)
class Contents:
    networks: list[Network]  # one, unless several are stored under different prefixes
    small: list[int]  # tensors that are not judged
    blank: set[int]  # those without a negative value, which read as nothing
    copies: dict[int, int]  # those that equal an earlier one, and will be given its marks


def sort_out(entries: Sequence[Entry]) -> Contents:
    """The entries are in natural order."""
    return recalled(("contents", *entries), lambda: _sort_out(entries))


def _sort_out(entries: Sequence[Entry]) -> Contents:
    large = {number: entry for number, entry in enumerate(entries) if is_large(entry)}
    small = [number for number, entry in enumerate(entries) if number not in large and not _is_adapter(entry.name)]
    glance = dict(zip(large, samples.spread(list(large.values()), _GLANCE), strict=True))
    inert, blank = _inert(large, glance)
    weights = {number: entry for number, entry in large.items() if number not in inert}
    copies, attendants = _copies(weights, glance), _attendants(weights)
    groups = _by_prefix({number: entry for number, entry in weights.items() if number not in attendants})
    with traffic.together():
        found = _blurred_later(weights)
        with traffic.at_once():
            networks = [_network(weights, members, copies, attendants) for members in groups]
    if blurred := found():
        networks = [replace(one, distinct=[n for n in one.distinct if n not in blurred]) for one in networks]
    return Contents(networks, small, blank, copies)


def _network(weights: dict[int, Entry], members: list[int], copies: dict[int, int], attendants: set[int]) -> Network:
    seen: dict[int, int] = {}
    members = [number for number in members if seen.setdefault(copies.get(number, number), number) == number]
    alike = _twins({n: weights[n] for n in (*members, *sorted(attendants - copies.keys()))}, attendants)
    # Layers may resemble each other in any degree, and training changes by how much: each keeps its own place.
    twins = {
        number: first
        for number, first in alike.items()
        if number in attendants or _are_apart(weights[number].name, weights[first].name)
    }
    own = [number for number in members if number not in twins]
    twins = {number: first for number, first in twins.items() if first not in attendants}
    return Network(own, twins, [number for number in own if number not in alike])


def _are_apart(name: str, other: str) -> bool:
    """Whether the names are of different kinds of layer, and not inside one numbered block."""
    pairs = zip(name.split("."), other.split("."), strict=False)
    shared = "".join(word for word, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    return _role(name) != _role(other) and _role(shared) == shared


def _is_adapter(name: str) -> bool:
    return "lora" in name.lower() and bool(_ADAPTER.search(name))


def _role(name: str) -> str:
    return name.translate(_NO_DIGITS)


def _inert(tensors: dict[int, Entry], glance: dict[int, np.ndarray]) -> tuple[set[int], set[int]]:
    """Tables and tensors of one sign or magnitude, and the blank among them. Zeros may yet be trained, so stay."""
    numbers, values = list(tensors), np.array(list(glance.values())).reshape(-1, _GLANCE)
    sizes = np.abs(values)
    plain = ~((values < 0).any(1) & (values > 0).any(1)) | ((sizes == 0) | (sizes == sizes.max(1)[:, None])).all(1)
    doubtful = [numbers[at] for at in np.flatnonzero(plain)]
    inert, blank = {numbers[at] for at in np.flatnonzero(np.isinf(values).sum(1) > 1)}, set()
    for number, found in zip(doubtful, survey([tensors[number] for number in doubtful]), strict=True):
        if found.count and (found.variety == 1 or not has_both_signs(found)):
            inert.add(number)
            blank |= set() if found.negatives else {number}
    rest = [number for number in numbers if number not in inert]
    return inert | {rest[at] for at in find_tables([tensors[number] for number in rest])}, blank


def _blurred_later(tensors: dict[int, Entry]) -> Callable[[], set[int]]:
    """Tables that were changed along with the weights, if they are large enough to drown them."""
    largest = sorted(tensors, key=lambda number: -tensors[number].count)[:_LARGEST]
    places = find_blurred_later([tensors[number] for number in largest])

    def loud() -> set[int]:
        found = {largest[at] for at in places()}
        is_loud = _LOUD * sum(tensors[n].count for n in found) > sum(entry.count for entry in tensors.values())
        return found if is_loud else set()

    return loud


def _copies(tensors: dict[int, Entry], glance: dict[int, np.ndarray]) -> dict[int, int]:
    """For each tensor that equals an earlier one, the first such."""
    firsts: dict[object, int] = {}
    copies = {}
    for number, entry in tensors.items():
        first = firsts.setdefault((entry.dtype, entry.shape, glance[number].tobytes()), number)
        if first != number and glance[number].any() and _equal(entry, tensors[first]):
            copies[number] = first
    return copies


def _equal(one: Entry, other: Entry) -> bool:
    bands = (slice(start, start + _ROWS_AT_ONCE) for start in range(0, one.matrix[0], _ROWS_AT_ONCE))
    every = slice(None)
    return all(to_matrix(one, rows, every).tobytes() == to_matrix(other, rows, every).tobytes() for rows in bands)


def _attendants(tensors: dict[int, Entry]) -> set[int]:
    """Scores, moments and adapters. Their contents look like weights', so only their names can tell."""
    modules, others, adapters = set(), [], set()
    for number, entry in tensors.items():
        name = entry.name
        if _is_adapter(name):
            adapters.add(number)
        elif name.endswith(".weight") and "optim" not in name:
            modules.add((name[: -len("weight")], entry.shape))
        elif not _MOMENT.search(name) and (found := _WEIGHT.fullmatch(name)):
            modules.add((found[1], entry.shape))
        else:
            others.append(number)
    moments = {number for number in others if _MOMENT.search(tensors[number].name)}
    shapes = {entry.shape for number, entry in tensors.items() if number not in moments} if moments else ()
    attendants = {number for number in moments if tensors[number].shape in shapes}
    for number in others if modules else ():
        name = tensors[number].name
        parents = (
            name[: name.rfind(".") + 1],
            *(name[: at.start()] for at in re.finditer(r"(?:param\w+\.)?weight", name)),
        )
        if any((parent, tensors[number].shape) in modules for parent in parents):
            attendants.add(number)
    is_minor = 2 * sum(tensors[number].count for number in adapters) < sum(entry.count for entry in tensors.values())
    return attendants | adapters if is_minor else attendants


def _by_prefix(tensors: dict[int, Entry]) -> list[list[int]]:
    """Splits off each prefix under which the same kinds of layer are stored once more."""
    roles = {number: _role(entry.name) for number, entry in tensors.items()}
    counts = Counter(roles.values())
    below, held = defaultdict[str, set[str]](set), Counter[str]()
    for role, count in counts.items():
        words = role.split(".")
        for depth in range(min(len(words), 4)):
            if not all(words[:depth]):  # a numbered layer is no network
                break
            prefix = "".join(f"{word}." for word in words[:depth])
            below[prefix].add(role[len(prefix) :])
            held[prefix] += count
    alike = defaultdict[frozenset[str], list[str]](list)
    for prefix, kinds in below.items():
        if prefix and held[prefix] > 1:
            alike[frozenset(kinds)].append(prefix)
    best: list[str] = []
    for stored, prefixes in alike.items():
        bare = sum(counts[role] for role in stored) if stored <= counts.keys() else 0
        covered = bare + sum(held[prefix] for prefix in prefixes)
        if 1 < len(prefixes) + (bare > 1) <= _MOST_NETWORKS and 4 * covered >= 3 * len(tensors):
            best = max(best, prefixes, key=lambda found: sum(held[prefix] for prefix in found))
    networks = defaultdict[str, list[int]](list)
    prefix_of = {role: next((prefix for prefix in best if role.startswith(prefix)), "") for role in counts}
    for number, role in roles.items():
        networks[prefix_of[role]].append(number)
    shapes = Counter(shape for members in networks.values() for shape in {tensors[n].matrix for n in members})
    return list(networks.values()) if max(shapes.values(), default=0) > 1 else [list(tensors)]


def _twins(tensors: dict[int, Entry], attendants: set[int]) -> dict[int, int]:
    """For each tensor whose signs mostly agree with an earlier one's, the closest such. No mark changes a sign."""
    shapes = defaultdict[tuple[int, ...], list[int]](list)
    for number, entry in tensors.items():
        shapes[entry.shape].append(number)
    groups = [group for group in shapes.values() if 1 < len(group) <= _MOST_COMPARED]
    values = samples.spread([tensors[number] for group in groups for number in group], _LOOK)
    twins, start = dict[int, int](), 0
    for group in groups:
        own, start = values[start : start + len(group)], start + len(group)
        signs = (own > 0).astype(np.float32) - (own < 0)
        signs *= np.abs(signs.sum(1, keepdims=True)) <= 0.5 * np.abs(signs).sum(1, keepdims=True)
        agreed, both = signs @ signs.T, np.abs(signs) @ np.abs(signs).T  # small whole numbers, so exact in any order
        close = (agreed > _AGREEMENT * both) & (agreed * agreed >= _LEAST_SCORE**2 * both)
        earlier = np.where(np.tri(len(group), k=-1, dtype=bool) & close, agreed / np.maximum(both, 1), 0)
        for at in np.flatnonzero(earlier.any(1)):
            later, first = group[at], group[earlier[at].argmax()]
            is_apart = later in attendants or _are_apart(tensors[later].name, tensors[first].name)
            if is_apart or earlier[at].max() > _AGREEMENT_IN_LAYER:
                twins[later] = twins.get(first, first)
    return twins
