"""What a stronger fingerprint costs: `python -m bench.answers.strength MODEL MIN_CHANGE...`, for smollm or resnet.

The divergence of a copy's predictions from the original's is, in nats, the share by which the perplexity rises on
text or labels that the original itself draws. SmolLM2's perplexity is also measured on Python's manual.
"""

import copy
import sys
from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
from torch import Tensor
from torch.nn import functional as F

from bench.answers.chats import smollm
from bench.answers.services import Trial, images, resnet
from srdw_fast.reproduction.markdown import lines

_PASSAGES, _LENGTH, _IMAGES = 16, 128, 96


def passages() -> Tensor:
    tokens = torch.tensor(smollm()[1]("".join(topics.values()), verbose=False).input_ids)
    rows = tokens[: len(tokens) // _LENGTH * _LENGTH].view(-1, _LENGTH)
    return rows[:: len(rows) // _PASSAGES][:_PASSAGES]


@torch.no_grad()
def rows(name: str, changes: list[float]) -> Iterator[list[str]]:
    original, text = (smollm()[0], passages()) if name == "smollm" else (resnet(), None)

    def predictions(model: torch.nn.Module) -> Tensor:
        if text is None:
            return torch.cat([model(batch) for batch in images(_IMAGES)]).log_softmax(1)
        return torch.cat([model(batch).logits[:, :-1].flatten(0, 1).log_softmax(1) for batch in text.split(4)])

    before = predictions(copy.deepcopy(original).float())
    for change in changes:
        after, manual = predictions(Trial(0, min_change=change).marked(original).float()), ""
        if text is not None:
            rises = F.nll_loss(after - before, text[:, 1:].flatten(), reduction="none")
            manual = f"{rises.mean().expm1():.2%} ± {rises.std() / len(rises) ** 0.5:.2%}"
        yield [f"{change:g}", f"{F.kl_div(after, before, reduction='batchmean', log_target=True):.2%}", manual]


def main(name: str, *changes: str) -> None:
    headings = ["`min_change`", "Rise in perplexity on the original's own answers", "On Python's manual"]
    count = 3 if name == "smollm" else 2
    for line in lines(headings[:count], (row[:count] for row in rows(name, list(map(float, changes)))), left=1):
        print(line, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
