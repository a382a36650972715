"""A classifier's inner activations, read without changing its code."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from srdw_fast.transfer.training import Learner, head_of
from srdw_fast.vision.pixels import Images


class Extractor(Learner):
    """A learner that is split at its last linear layer, into an encoder and a head."""

    def __init__(self, model: nn.Module, images: Images) -> None:
        super().__init__(model, images)
        self.head = head_of(self.model, images)

    def with_features(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and the head's inputs."""
        seen: list[Tensor] = []
        with self.head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            logits = self(pixels)
        return logits, seen[-1].float().reshape(len(pixels), -1, self.head.in_features).mean(1)

    @torch.no_grad()
    def features(self, images: Images, batch: int) -> Tensor:
        return torch.cat([self.with_features(pixels)[1] for pixels in images.pixels.split(batch)])


@contextmanager
def blocks_of(model: nn.Module) -> Iterator[dict[tuple[int, ...], Tensor]]:
    """Collects, while the model runs, the last feature map that its direct children give at each resolution."""
    found: dict[tuple[int, ...], Tensor] = {}

    def keep(_module: nn.Module, _inputs: object, output: object) -> None:
        if isinstance(output, Tensor) and output.ndim == 4:
            found[tuple(output.shape[2:])] = output

    with ExitStack() as hooks:
        for child in model.children():
            hooks.enter_context(child.register_forward_hook(keep))
        yield found
