"""The paper's Table 3 on Rotated MNIST and CIFAR-10 to STL-10, with all marks applied, and 90 keys beyond it.

python -m bench.srdw.small [--tasks alexnet] [--keys 40]

Each row has the worst seed. A loss's noise is its paired standard error, over the test images.
"""

import copy
import warnings

import torch
from torch import Tensor

import srdw_fast as sf
from bench.srdw.harness import key_for, parser, predictions, stopwatch
from bench.srdw.tasks import TASKS, trained


def loss_and_noise(before: Tensor, after: Tensor, labels: Tensor) -> tuple[float, float]:
    """In percent."""
    lost = 100 * ((before == labels).float() - (after == labels).float())
    return float(lost.mean()), float(lost.std() / len(lost) ** 0.5)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    options.add_argument("--keys", type=int, nargs="+", default=[10, 20, 30, 40, 90])
    arguments = options.parse_args()
    warnings.simplefilter("ignore", sf.ReceiptRequiredWarning)
    print("| Network | Keys | Matched | Source loss | Target loss | Table 3 | Over | Unchanged | Core | CPU s |")
    for name in arguments.tasks:
        task = TASKS[name]
        domains = task.domains(arguments.data)
        original = trained(name, domains.source, 0, arguments.cache).to(arguments.device)
        tests = [domains.source_test.tensors, domains.target_test.tensors]
        before = [predictions(original, images) for images, _ in tests]
        accuracies = [
            f"{(found == labels).float().mean():.1%}" for found, (_, labels) in zip(before, tests, strict=True)
        ]
        total = sum(parameter.numel() for parameter in original.parameters())
        print(f"{name}: {total:,} weights; source {accuracies[0]}, target {accuracies[1]}")
        for count in arguments.keys:
            matches, losses, unchanged = [], [], []
            for seed in arguments.seeds:
                model, key = copy.deepcopy(original), key_for(seed)
                with stopwatch(arguments.device) as elapsed:
                    receipt = sf.srdw.protect(model, key, "Acme", domains.source, domains.target, count)
                after = [predictions(model, images) for images, _ in tests]
                matches.append(sf.srdw.verify(model, key, receipt).matches)
                losses.append(
                    [loss_and_noise(b, a, labels) for b, a, (_, labels) in zip(before, after, tests, strict=True)]
                )
                unchanged.append(float((torch.cat(before) == torch.cat(after)).float().mean()))
            worst = [f"{loss:.2f} ± {noise:.2f}" for loss, noise in map(max, zip(*losses, strict=True))]
            allowed = task.allowed_loss.get(count)
            over = "" if allowed is None else sum(loss > allowed + 2 * noise for run in losses for loss, noise in run)
            share = sf.srdw.verify_core(model, key, receipt).weights / total
            paper = "" if allowed is None else f"{allowed:.2f}"
            cells = [name, count, min(matches), *worst, paper, over, f"{min(unchanged):.1%}", f"{share:.2%}"]
            print("|", *(f"{cell} |" for cell in cells), f"{elapsed.cpu:.0f} |", flush=True)


if __name__ == "__main__":
    main()
