"""A thief's own marks, on top of the owner's."""

import warnings
from dataclasses import dataclass, field
from typing import Any

from srdw_fast import protection, srdw
from srdw_fast.attacks.stack import Attack, with_tensors
from srdw_fast.errors import InputError, MarkWarning
from srdw_fast.keys import Key, checked
from srdw_fast.marks.seal.sealing import SealSettings
from srdw_fast.protection.applying.options import Options, Patterns
from srdw_fast.vision.pixels import InputFormat


@dataclass(frozen=True)
class Overwrite(Attack):
    """`sf.protect` under the thief's `key` or, with `source`, `sf.srdw.protect`, which also embeds key samples."""

    key: Key = field(repr=False)  # the thief's key
    source: Any = field(default=None, repr=False)  # the task's images; without them no key samples are embedded
    target: Any = field(default=None, repr=False)  # images of a second domain, as for `sf.srdw.protect`
    key_samples: int = 40  # how many to embed
    settings: srdw.Settings | None = None  # how to embed them
    message: str = field(default="Thief", kw_only=True)  # the text of the thief's mark
    input_format: InputFormat | None = field(default=None, kw_only=True)  # the model's input, if it declares none
    max_change: float | None = field(default=None, kw_only=True)  # as for `sf.protect`
    payload: bytes | None = field(default=None, kw_only=True, repr=False)  # as for `sf.protect`
    seal: SealSettings | None = field(default=None, kw_only=True)  # as for `sf.protect`
    exclude: Patterns = field(default=(), kw_only=True)  # as for `sf.protect`

    def __post_init__(self) -> None:
        checked(self.key)
        patterns = Options().updated(self.max_change, self.payload, self.seal, self.exclude).exclude
        object.__setattr__(self, "exclude", patterns)  # An iterator would be spent by now.
        if self.source is None and (self.target is not None or self.settings is not None):
            raise InputError("target and settings are for key samples, which need a source")

    @property
    def needs_network(self) -> bool:
        """Only key samples need a model that can be run."""
        return self.source is not None

    def _apply(self, model: Any) -> Any:
        model = with_tensors(model, {})
        options = {name: getattr(self, name) for name in ("max_change", "payload", "seal", "exclude")}
        with warnings.catch_warnings(action="ignore", category=MarkWarning):  # A thief restores nothing.
            if self.source is None:
                protection.protect(model, self.key, self.message, **options)
            else:
                options |= {"input_format": self.input_format, "settings": self.settings}
                srdw.protect(model, self.key, self.message, self.source, self.target, self.key_samples, **options)
        return model
