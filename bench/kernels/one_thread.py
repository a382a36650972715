"""python -m bench.kernels.one_thread: ResNet-50 beside each job's nearest peer, in a way that suits a busy machine.

The contenders take turns on one thread with cold caches, and each one's least CPU time counts.
"""

from dataclasses import replace
from itertools import islice

import blake3
import click
import torch
from tqdm import tqdm

from bench.clock import timed
from bench.kernels.cases import Model
from bench.kernels.jobs import JOBS, LIMITS
from bench.kernels.results import describe_hardware
from bench.kernels.timing import Contender
from srdw_fast import _native
from srdw_fast.reproduction.markdown import table

_JOBS = ("embed_digits", "hash_blocks", "prune", "protect", "verify")


def _rivals(job: str, model: Model) -> list[Contender]:
    """This library, and then the peers whose times add up to what it is compared with."""
    model.reset()
    offered = JOBS[job](model)
    ours = next(offered)
    if job == "hash_blocks":
        data = model.joined().view(torch.uint8).numpy().data
        return [ours, Contender("blake3", lambda: lambda: blake3.blake3(data).digest())]
    if job == "prune":
        return [ours, *JOBS[LIMITS](model)]
    rivals = [ours, *islice(offered, 1)]
    return [replace(one, before=model.reset) for one in rivals] if job == "embed_digits" else rivals


@click.command(help=__doc__)
@click.option("--op", "jobs", type=click.Choice(_JOBS), multiple=True, help="Repeat for several. Default: all.")
@click.option("--backend", type=click.Choice(_native.host_backends()), help="Force an instruction set, not on peers.")
@click.option("--turns", type=click.IntRange(1), default=5, show_default=True)
def main(jobs: tuple[str, ...], backend: str | None, turns: int) -> None:
    torch.set_num_threads(1)
    _native.use_host_backend(backend or _native.host_backend())
    flush, lines = torch.ones(32 << 20), []
    for dtype in ("float32", "bfloat16"):
        model = Model("resnet50", getattr(torch, dtype), "cpu")
        for job in tqdm(jobs or _JOBS, dtype, disable=None):
            rivals = _rivals(job, model)
            calls, best = [one.prepare() for one in rivals], [float("inf")] * len(rivals)
            for _ in range(turns):
                for at, one in enumerate(rivals):
                    one.before()
                    flush.sum()
                    best[at] = min(best[at], 1e3 * timed(calls[at]).cpu)
            ours, theirs, peer = best[0], sum(best[1:]), " plus ".join(one.name for one in rivals[1:])
            lines.append([f"`{job}`", dtype, peer, f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}"])
    click.echo(describe_hardware("cpu") + "\n")
    click.echo(table(["Job", "dtype", "Beside", "srdw_fast, ms", "That, ms", "Times as fast"], lines, left=3))


if __name__ == "__main__":
    main()
