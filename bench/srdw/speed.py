"""The embedding loop on ResNet-50 against plain torch loops with dense masked gradients.

python -m bench.srdw.speed [--device cuda]

Every loop takes the same step: 40 key samples and 32 task images, the same losses, the same core. Ours also pays for
its gates, perturbations and validation steps, which the plain loops leave out. Steering is left out of both.
"""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from bench.clock import stopwatch
from bench.srdw.harness import key_for, parser, resnet50
from srdw_fast.marks.fingerprint.planning import MAX_CHANGE
from srdw_fast.srdw import KeySamples, Settings
from srdw_fast.srdw.core.learning import CoreTrainer
from srdw_fast.srdw.core.objective import drift, lead
from srdw_fast.srdw.core.rehearsal import Core
from srdw_fast.srdw.samples.material import prepare
from srdw_fast.vision.classifier import Classifier
from srdw_fast.vision.pixels import infer_format
from srdw_fast.vision.seeding import seeded


def plain_step(original: nn.Module, core: Core, inputs: Tensor, labels: Tensor, tuned: bool) -> Callable[[], None]:
    """Only the core's tensors get gradients. `tuned` adds bfloat16 and channels_last."""
    layout = torch.channels_last if tuned else torch.contiguous_format
    model = copy.deepcopy(original).requires_grad_(False).to(memory_format=layout)
    inputs = inputs.contiguous(memory_format=layout)
    weights = [model.get_parameter(name).requires_grad_() for name in core]
    masks = [
        torch.zeros_like(weight).put_(indices, torch.ones_like(values))
        for weight, (indices, values) in zip(weights, core.values(), strict=True)
    ]
    optimiser = torch.optim.Adam(weights, fused=True)
    with torch.no_grad():
        teacher = model(inputs[len(labels) :])

    def step() -> None:
        with torch.autocast(inputs.device.type, torch.bfloat16, enabled=tuned):
            logits = model(inputs).float()
        loss = nn.functional.softplus(2 - lead(logits[: len(labels)], labels)).mean()
        gradients = torch.autograd.grad(loss + 100 * drift(logits[len(labels) :], teacher), weights)
        for weight, gradient, mask in zip(weights, gradients, masks, strict=True):
            weight.grad = gradient * mask
        optimiser.step()

    return step


def main() -> None:
    arguments = parser(__doc__).parse_args()
    device, settings = arguments.device, Settings()
    model, source, _ = resnet50(arguments.data, device)
    print(f"{torch.get_num_threads()} thread(s); wall / CPU")
    for seed in arguments.seeds:
        key = key_for(seed)
        with seeded(key.seed("srdw training"), device):
            classifier = Classifier(model, infer_format(model, source), device)
            with stopwatch(device) as generating:
                material = prepare(classifier, key, source, None, 40, settings)
            labels = KeySamples(material.samples, classifier.format, classifier.classes).labels(key).to(device)
            with stopwatch(device) as caching:
                trainer = CoreTrainer(classifier, material.task, material.domains, settings, MAX_CHANGE, 40)
                embedding = trainer.embedding(material.samples, labels)
            with stopwatch(device) as looping:
                core = embedding.run()
        steps = embedding.plan.steps
        print(f"seed {seed}: key samples {generating.wall:.1f} / {generating.cpu:.1f} s", end="; ")
        print(f"tracing, caching, rehearsal and shortlist {caching.wall:.1f} / {caching.cpu:.1f} s")
        print(f"  ours: {1000 * looping.wall / steps:.0f} / {1000 * looping.cpu / steps:.0f} ms a step, {steps} steps")
        inputs = classifier.inputs(torch.cat([material.samples, material.task[: embedding.plan.task_batch]]))
        for name, tuned in {"plain, float32": False, "plain, bfloat16 and channels_last": True}.items():
            step, repeats = plain_step(model, core, inputs, labels, tuned), 30 if device.type == "cuda" else 2
            step()
            with stopwatch(device) as plain:
                for _ in range(repeats):
                    step()
            total = plain.wall / repeats * steps
            print(
                f"  {name}: {1000 * plain.wall / repeats:.0f} / {1000 * plain.cpu / repeats:.0f} ms a step; ours is "
                f"{total / looping.wall:.1f}x, or {total / (looping.wall + caching.wall):.1f}x counting its caching",
                flush=True,
            )


if __name__ == "__main__":
    main()
