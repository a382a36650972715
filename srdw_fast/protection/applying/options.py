"""The options that every function and command that marks takes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from srdw_fast.errors import InputError
from srdw_fast.marks.fingerprint import payloads, planning
from srdw_fast.marks.fingerprint.planning import MAX_CHANGE
from srdw_fast.marks.low_rank.planning import Plan
from srdw_fast.marks.names import plain_names
from srdw_fast.marks.seal.sealing import SealSettings
from srdw_fast.ops.tensors.entry import Entry
from srdw_fast.protection.applying import bases

Patterns = str | Iterable[str]


@dataclass(frozen=True)
class Options:
    max_change: float = MAX_CHANGE
    payload: bytes | None = None
    seal: SealSettings = field(default_factory=SealSettings)
    exclude: tuple[str, ...] = ()  # patterns of the names of tensors that keep their values
    base: tuple[Entry, ...] | None = None  # it asks for the low-rank pattern; it is empty if it is named but missing
    low_rank: Plan | None = None  # the pattern that a restored model bore, which serves unless a base is given
    min_change: float = 0.0

    def __post_init__(self) -> None:
        if self.min_change > self.max_change:
            raise InputError(f"min_change={self.min_change:g} is above max_change={self.max_change:g}: raise that too")

    def updated(
        self,
        max_change: float | None = None,
        payload: bytes | None = None,
        seal: SealSettings | None = None,
        exclude: Patterns = (),
        base: Any = None,
        min_change: float | None = None,
    ) -> "Options":
        """With a user's arguments, checked, in place of these. `Options().updated(...)` starts from the defaults."""
        if seal is not None and not isinstance(seal, SealSettings):
            raise InputError(f"seal must be a SealSettings, not {type(seal).__name__}")
        patterns = tuple(exclude) if isinstance(exclude, Iterable) and not isinstance(exclude, str) else (exclude,)
        if odd := [pattern for pattern in patterns if not isinstance(pattern, str)]:
            raise InputError(f"exclude takes names of tensors, or patterns such as '*.codebook', not {odd[0]!r}")
        return Options(
            self.max_change if max_change is None else planning.checked_change(max_change),
            payloads.checked(payload) or self.payload,
            seal or self.seal,
            (*self.exclude, *patterns),
            self.base if base is None else bases.opened(base),
            self.low_rank,
            self.min_change if min_change is None else planning.checked_change(min_change, "min_change"),
        )

    def with_named_base(self, model: Path) -> tuple["Options", tuple[str, ...]]:
        """Unless a base was given, takes the one that an adapter's config names. It also gives notes."""
        if self.base is not None or not (name := bases.named_by(model)):
            return self, ()
        try:
            return replace(self, base=bases.opened(name)), (f"the base is {name}, as the adapter's config says",)
        except InputError as error:  # an adapter's marks do not depend on it
            return replace(self, base=()), (f"{error}; to trace this adapter once it is merged, give the base then",)

    def excludes(self, names: Iterable[str]) -> bool:
        """For one tensor's names. A pattern that names a module covers all in it."""
        return any(_covers(pattern, name) for name in names for pattern in self.exclude)

    def check_names(self, parts: Mapping[str, Sequence[Entry]]) -> None:
        """A name that matches nothing is a slip, which would leave a tensor changed."""
        if not self.exclude and not self.seal.chunks:
            return
        given = {part: [name for entry in entries for name in entry.names] for part, entries in parts.items()}
        names = {
            spelt
            for part, own in given.items()
            for pair in plain_names(own).items()
            for spelt in spellings(part, *pair)
        }
        if idle := [pattern for pattern in self.exclude if not any(_covers(pattern, name) for name in names)]:
            raise InputError(f"exclude has {idle[0]!r}, but no tensor of the model has such a name")
        if unknown := self.seal.chunks.keys() - {name for own in given.values() for name in own}:
            raise InputError(f"the seal's settings name {min(unknown)!r}, but the model has no such tensor")


def spellings(part: str, given: str, plain: str) -> tuple[str, ...]:
    """The ways to name a tensor: as it is given, without wrappers' prefixes, and after its part, as reports do."""
    return given, plain, *([f"{part}:{given}"] if part else [])


def _covers(pattern: str, name: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
