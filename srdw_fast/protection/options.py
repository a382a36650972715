"""The options that every function and command that marks takes."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from srdw_fast.errors import InputError
from srdw_fast.marks.fingerprint import payloads, planning
from srdw_fast.marks.fingerprint.planning import MAX_CHANGE
from srdw_fast.marks.seal.sealing import SealSettings

Patterns = str | Iterable[str]


@dataclass(frozen=True)
class Options:
    max_change: float = MAX_CHANGE
    payload: bytes | None = None
    seal: SealSettings = field(default_factory=SealSettings)
    exclude: tuple[str, ...] = ()  # patterns of the names of tensors that keep their values

    def updated(
        self,
        max_change: float | None = None,
        payload: bytes | None = None,
        seal: SealSettings | None = None,
        exclude: Patterns = (),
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
        )

    def excludes(self, name: str) -> bool:
        """A pattern that names a module covers all in it."""
        return any(_covers(pattern, name) for pattern in self.exclude)

    def check_names(self, names: Collection[str]) -> None:
        """A name that matches nothing is a slip, which would leave a tensor changed."""
        if idle := [pattern for pattern in self.exclude if not any(_covers(pattern, name) for name in names)]:
            raise InputError(f"exclude has {idle[0]!r}, but no tensor of the model has such a name")
        if unknown := self.seal.chunks.keys() - set(names):
            raise InputError(f"the seal's settings name {min(unknown)!r}, but the model has no such tensor")

    def for_further_parts(self) -> "Options":
        """Only a checkpoint's first part takes the payload."""
        return replace(self, payload=None)


def _covers(pattern: str, name: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
