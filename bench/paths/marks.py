"""Marking and examining a model in memory."""

import pathlib
from collections.abc import Iterator
from functools import partial

import torch

import srdw_fast as sf
from bench.clock import Call
from bench.paths.path import Path
from bench.protection.subjects import MESSAGE, State, cloned, identical, key

# A verifier hashes the weights and reads the fingerprint. Marking hashes them before and after, and rewrites them.
VERIFY = {"walk": 1, "read": 1, "hash": 1}
MARK = {"walk": 1, "read": 1, "copy": 1, "hash": 2}
COMPARE = {"walk": 2, "read": 3, "hash": 1}
DISPUTE = {"walk": 4, "read": 4, "hash": 4}  # each party's key, on the model and on the rival's original
_COPIES = 5


def licensees(count: int) -> list[str]:
    return [MESSAGE, *(f"Licensee {number}" for number in range(1, count))]


def add_noise(model: State) -> None:
    """Changes each weight by 20% of itself."""
    noise = 1 + 0.2 * torch.randn(max(map(torch.numel, model.values())), generator=torch.Generator().manual_seed(0))
    for tensor in filter(torch.is_floating_point, model.values()):
        tensor *= noise[: tensor.numel()].view(tensor.shape)


def _trace(state: str, model: State, count: int, limit: dict[str, int]) -> Path:
    call = partial(sf.trace, model, key(0), licensees(count))
    return Path(f"trace, {state}, {count:,} names", call, limit, check=lambda found: found.licensees[0].name == MESSAGE)


def paths(original: State, folder: pathlib.Path) -> Iterator[Path]:
    model, owner, thief = cloned(original), key(0), key(1)
    reset = partial(torch._foreach_copy_, list(model.values()), list(original.values()))

    def protect() -> sf.Receipt:
        return sf.protect(model, owner, MESSAGE)

    def afresh() -> sf.Receipt:
        reset()
        return protect()

    def intact(report: sf.Report) -> bool:
        return report.intact and report.message == MESSAGE

    yield Path("verify, unmarked", partial(sf.verify, model, owner), VERIFY, check=lambda report: not report.owned)
    yield Path("commit", partial(sf.commit, model, owner), {"walk": 1, "hash": 1})
    yield Path("protect", protect, MARK, reset)
    receipt = afresh()
    yield Path(
        "restore", partial(sf.restore, model, owner, receipt), MARK, afresh, lambda _: identical(model, original)
    )
    reset()
    copies = (copy for copy in sf.marked_copies(model, owner, licensees(1000)))
    next(copies)
    yield Path("marked_copies, each", lambda: [next(copies) for _ in range(_COPIES)], MARK, items=_COPIES)
    copies.close()
    afresh()
    yield Path("verify", partial(sf.verify, model, owner), VERIFY, check=intact)
    yield _trace("intact", model, 100_000, VERIFY)

    max(model.values(), key=torch.numel).view(-1)[0] += 1  # an intact copy would need neither receipt nor original
    for name, helps, limit in (("receipt", (receipt,), VERIFY), ("original", (None, original), COMPARE)):
        call: Call = partial(sf.verify, model, owner, *helps)
        yield Path(f"verify, changed, with the {name}", call, limit, check=lambda report: len(report.changes) == 1)
    for count in (10_000, 100_000):
        yield _trace("changed", model, count, VERIFY | {"name": count})
    yield Path("report", partial(sf.write_report, model, owner, folder / "page.html", overwrite=True), VERIFY)

    if "fingerprint" not in receipt.open(owner).marks:  # nothing else outlasts a thief's mark
        return
    stolen = cloned(model)
    sf.protect(stolen, thief, "mine")
    call = partial(sf.settle, stolen, sf.Claim(owner, original), sf.Claim(thief, model))
    yield Path("dispute", call, DISPUTE, check=lambda ruling: ruling.owner == "first")

    add_noise(model)
    call = partial(sf.verify, model, owner, original=original)
    yield Path("verify, 20% noise, with the original", call, COMPARE, check=lambda report: report.message == MESSAGE)
