"""`protect` and `restore` for any model: in place if it is in memory, and to an output if it is on disk or the hub."""

from collections.abc import Mapping, Sequence
from typing import Any

from srdw_fast.checkpoints import Checkpoint, is_stored, locate
from srdw_fast.errors import InputError
from srdw_fast.files import PathLike
from srdw_fast.keys import Key
from srdw_fast.marks.fingerprint.planning import Cost
from srdw_fast.marks.seal.sealing import SealSettings
from srdw_fast.ops import collector
from srdw_fast.protection import restoring
from srdw_fast.protection.applying import protecting
from srdw_fast.protection.applying.edits import Edit
from srdw_fast.protection.applying.options import Patterns
from srdw_fast.protection.receipt import Receipt
from srdw_fast.release import marking
from srdw_fast.release.shipping import networks_in


@collector.paused()
def protect(
    model: Any,
    key: Key,
    message: str,
    *,
    max_change: float | None = None,
    min_change: float | None = None,
    payload: bytes | None = None,
    seal: SealSettings | None = None,
    exclude: Patterns = (),
    base: Any = None,
    edits: Sequence[Edit] = (),
    notes: Mapping[str, bytes] | None = None,
    attachments: Mapping[str, bytes] | None = None,
    output: PathLike | None = None,
) -> Receipt:
    """Marks a module, a mapping of tensors or a `Weights` in place, on CPU or CUDA, and reads the marks back.

    With `output`, which a path or a hub id needs, the model stays as it is and a marked copy is written there.
    A message of up to 24 bytes survives changes to the model; a longer one is then recognised by its receipt.
    `max_change`, by default 0.04, is the relative RMS change of the largest matrices that the fingerprint may cost.
    A large model needs far less. `min_change` raises its fingerprint to that cost, so that fewer answers trace it.
    `payload` is up to 4,096 further bytes within that allowance, for `read_payload`. `seal` says how finely tampering
    is located. `exclude` has names or patterns, such as "*.codebook", of tensors that must keep their values.
    `base` is the public model of which this is a fine-tune or an adapter. A second pattern then goes into the update
    itself, and outlasts low-rank extraction and merging. For an adapter on disk, it is the one that its config names.
    If anything fails or is interrupted, the model is left as it was. Pipelines pass `edits` to be made first, small
    `notes` to be kept in the record, and `attachments` for the receipt alone.
    """
    options: dict[str, Any] = {"max_change": max_change, "payload": payload, "seal": seal, "exclude": exclude}
    options |= {"base": base, "edits": edits, "notes": notes, "attachments": attachments, "min_change": min_change}
    if output is None:
        return protecting.protect(_in_memory(model), key, message, **options)
    return Receipt.load(marking.protect_checkpoint(model, key, message, output, **options).receipt)


@collector.paused()
def restore(model: Any, key: Key, receipt: Receipt | PathLike | None = None, *, output: PathLike | None = None) -> None:
    """Takes every mark off an intact model, in place, or writes its original to `output`. Renaming is no obstacle.

    The result is checked against the original's digest, on copies of a few tensors at a time, before the model changes.
    The receipt is needed only if `receipt.required`.
    """
    if output is None:
        restoring.restore(_in_memory(model), key, receipt)
    else:
        marking.restore_checkpoint(model, key, output, receipt)


def fingerprint_cost(model: Any, key: Key, payload_bytes: int = 0, *, exclude: Patterns = ()) -> Cost:
    """The `max_change` that an unmarked model needs for the message, and a payload of that length. It only reads.

    Of a checkpoint, it judges the largest set of weights.
    """
    weights = next(iter(networks_in(Checkpoint(locate(model))).parts.values())) if is_stored(model) else model
    return protecting.fingerprint_cost(weights, key, payload_bytes, exclude)


def _in_memory(model: Any) -> Any:
    if is_stored(model):
        raise InputError(f"{model} is never changed where it lies: give `output`, the path of the copy to write")
    return model
