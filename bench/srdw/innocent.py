"""Models that were never marked must never be owned, and their matches must follow the binomial law.

python -m bench.srdw.innocent [--plot FILE]
"""

import copy
import math
import warnings
from pathlib import Path

import torch

import srdw_fast as sf
from bench.srdw.harness import key_for, parser, predictions
from srdw_fast.files import new_file
from srdw_fast.transfer import Schedule
from srdw_fast.transfer.domains import Domain, rotated_mnist
from srdw_fast.transfer.networks import lenet5

MODELS, SAMPLES, CLASSES, FURTHER_KEYS = 20, 40, 10, 2000


def plot(matches: torch.Tensor, needed: int, path: Path) -> None:
    import matplotlib.pyplot as plt

    counts = range(SAMPLES + 1)
    law = [math.comb(SAMPLES, k) * (CLASSES - 1) ** (SAMPLES - k) / CLASSES**SAMPLES for k in counts]
    figure, axes = plt.subplots(figsize=(7, 3), layout="constrained")
    axes.bar(counts, matches.bincount(minlength=SAMPLES + 1) / len(matches), label="unmarked models")
    axes.plot(counts, law, "k.", label=f"Binomial({SAMPLES}, 1/{CLASSES})")
    axes.axvline(needed - 0.5, color="tab:red", label="owned from here on")
    axes.set(
        xlabel=f"matches of {SAMPLES}", ylabel="share of trials", yscale="log", ylim=(1e-5, 1), xlim=(-1, SAMPLES + 1)
    )
    axes.legend(frameon=False)
    with new_file(path, overwrite=True) as draft:
        figure.savefig(draft, dpi=110)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--plot", type=Path)
    arguments = options.parse_args()
    warnings.simplefilter("ignore", sf.ReceiptRequiredWarning)
    source, target = (
        Domain.joined([rotated_mnist(arguments.data, angle) for angle in angles]).train
        for angles in ((15, 30, 45, 60), (0, 90))
    )
    models = []
    for seed in range(MODELS + 1):
        torch.manual_seed(seed)
        models.append(sf.transfer.train(lenet5().to(arguments.device), source, Schedule(rate=1e-2, seed=seed)))
    chance = []
    for seed in arguments.seeds:
        marked, key = copy.deepcopy(models[0]), key_for(seed)
        receipt = sf.srdw.protect(marked, key, "Acme", source, target, SAMPLES)
        reports = [sf.srdw.verify(model, key, receipt) for model in models]
        worst = max(reports, key=lambda report: report.matches)
        print(
            f"seed {seed}: marked {sf.srdw.verify(marked, key, receipt).matches}, original {reports[0].matches}; "
            f"it and {MODELS} others: {sum(report.owned for report in reports)} owned, "
            f"at most {worst.matches} matches (p = {worst.p_value:.3f}); "
            f"owned by their weights: {sum(sf.verify(model, key).owned for model in models)}"
        )
        samples = sf.srdw.KeySamples.of(key, receipt)
        answers = torch.stack([predictions(model, samples.format.to_input(samples.pixels)) for model in models])
        labels = torch.stack([samples.labels(key_for(1000 + other)) for other in range(FURTHER_KEYS)])
        chance.append((answers[:, None] == labels).sum(2).flatten())
    matches = torch.cat(chance)
    needed = next(k for k in range(SAMPLES + 1) if sf.srdw.KeyReport(k, SAMPLES, CLASSES).owned)
    print(
        f"under {FURTHER_KEYS:,} further keys, {len(matches):,} trials: mean {matches.float().mean():.2f}, variance "
        f"{matches.float().var():.2f} (binomial: 4.00, 3.60), most {int(matches.max())}; owned needs {needed}"
    )
    if arguments.plot:
        plot(matches, needed, arguments.plot)


if __name__ == "__main__":
    main()
