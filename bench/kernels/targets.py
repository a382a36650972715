"""The speeds that the project aims for."""

from dataclasses import dataclass
from typing import Literal

from bench.kernels.jobs import COPY, LIMITS, READ
from bench.kernels.results import Results

_TORCH = ("torch eager", "torch.compile", "cat + torch.compile", "tuned torch.compile")
CASES = {"cpu": ("resnet50", "large"), "cuda": ("resnet50", "billion")}


@dataclass(frozen=True)
class Target:
    """At least `bound` times "faster" than the best peer, "within" so many times a sum of limits, or an absolute."""

    job: str
    kind: Literal["faster", "within", "ms", "TB/s"]
    bound: float
    against: tuple[str, ...] = ()
    only: str | None = None  # the one case that it applies to

    def __str__(self) -> str:
        peer = "the best torch" if self.against == _TORCH else " plus ".join(self.against)
        wording = {"faster": f"≥ {{}}x {peer}", "within": f"≤ {{}}x {peer}", "ms": "≤ {} ms", "TB/s": "≥ {} TB/s"}
        return wording[self.kind].format(f"{self.bound:g}")

    def value(self, results: Results, case: str, dtype: str) -> float | None:
        ours = results.find(case, dtype, self.job)
        if ours is None or self.only not in (None, case):
            return None
        time = ours.timing.milliseconds
        if not self.against:
            return time if self.kind == "ms" else ours.weight_bytes / time / 1e9
        rows = [results.find(case, dtype, LIMITS if self.kind == "within" else self.job, name) for name in self.against]
        times = [row.timing.milliseconds for row in rows if row]
        if self.kind == "within":
            return time / sum(times) if all(rows) else None
        return min(times) / time if times else None

    def is_met(self, value: float) -> bool:
        return value <= self.bound if self.kind in ("within", "ms") else value >= self.bound


TARGETS = {
    "cpu": [
        Target("embed_digits", "faster", 2, ("tuned torch.compile",)),
        Target("embed_digits", "faster", 20, ("torch eager",)),
        Target("extract_digits", "within", 4, (READ,)),
        Target("read_fingerprint", "within", 4, (READ,)),
        Target("hash_blocks", "faster", 1.1, ("blake3, all cores",)),
        Target("hash_blocks_4k", "faster", 3, ("blake3 loop",)),
        Target("prune", "within", 1.5, (READ, COPY)),
        Target("masked_adam", "faster", 20, ("mask + fused Adam",)),
        Target("masked_adam_dense", "faster", 1, ("fused Adam",)),
        Target("protect", "ms", 150, only="resnet50"),
        Target("verify", "ms", 50, only="resnet50"),
    ],
    "cuda": [
        Target("embed_digits", "within", 1.25, (COPY,)),
        Target("embed_digits", "faster", 3, _TORCH),
        Target("extract_digits", "within", 1.5, (READ,)),
        Target("read_fingerprint", "within", 1.5, (READ,)),
        Target("hash_blocks", "ms", 0.15, only="resnet50"),
        Target("hash_blocks", "TB/s", 1.8, only="billion"),
        Target("prune", "faster", 5, ("cat + topk",)),
        Target("prune", "within", 2, (COPY,), only="billion"),
        Target("masked_adam", "faster", 10, ("mask + fused Adam",)),
        Target("masked_adam_dense", "faster", 1, ("fused Adam",)),
        Target("protect", "ms", 10, only="resnet50"),
        Target("verify", "ms", 3, only="resnet50"),
        Target("further_copy", "ms", 2, only="resnet50"),
    ],
}
