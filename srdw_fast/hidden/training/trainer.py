"""One step of training, and the state that it changes."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from srdw_fast.hidden import losses
from srdw_fast.hidden.codec.colour import from_bytes, luma, quantise
from srdw_fast.hidden.codec.model import Codec
from srdw_fast.hidden.codec.networks import Adversary, Blocks
from srdw_fast.hidden.codec.tiles import TileDecoder, TileEncoder, fold
from srdw_fast.hidden.keyed.networks import KeyedDecoder, KeyedEncoder
from srdw_fast.hidden.training.jpeg import tables_on
from srdw_fast.hidden.training.keyed import keyed_loss
from srdw_fast.hidden.training.recipes import IMAGE_SIDE, Recipe

Regulariser = Callable[[Codec], Tensor]
"""A further term for the loss, such as Uchida's."""

_WARM_UP_STEPS = 20
_NORM_BATCHES = 24


def _rows(kernel: Tensor) -> Tensor:
    """A channels-last kernel as a matrix over the same memory."""
    return kernel.detach().permute(0, 2, 3, 1).view(len(kernel), -1)


def _draw(count: int) -> int:
    return int(torch.randint(count, ()))


def _average_over_devices(tensors: list[Tensor]) -> None:
    """One message for all gradients. These models are too small to gain from overlapping it with the backward pass."""
    if dist.is_initialized():
        flat = torch.cat([tensor.flatten() for tensor in tensors]) / dist.get_world_size()
        dist.all_reduce(flat)
        for tensor, mean in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(mean.view_as(tensor))


def _set_gradients(loss: Tensor, parameters: Iterable[nn.Parameter]) -> None:
    parameters = list(parameters)
    for parameter in parameters:
        parameter.grad = None
    loss.backward(inputs=parameters)
    _average_over_devices([parameter.grad for parameter in parameters if parameter.grad is not None])


class Trainer:
    """Each step draws from a seed of its own, so that a resumed run repeats an unbroken one."""

    def __init__(
        self, codec: Codec, recipe: Recipe, images: Tensor, mixed_precision: bool, regulariser: Regulariser | None
    ) -> None:
        self.codec, self.recipe, self.regulariser = codec, recipe, regulariser
        self.images = images.to(codec.device)
        tables_on(codec.device)  # now, and not in the first step that draws a JPEG layer
        self.steps_done = 0
        self.networks = nn.ModuleDict({"codec": codec})
        self.kernels = [] if recipe.kernel_rate is None else [p for p in codec.decoder.parameters() if p.ndim == 4]
        self.kernel_rows = [_rows(kernel) for kernel in self.kernels]
        self.optimisers = {"adam": self._adam()}
        if recipe.kernel_rate is not None:
            self.optimisers["muon"] = torch.optim.Muon(
                self.kernel_rows, recipe.kernel_rate, weight_decay=0.05, momentum=0.9, ns_steps=4
            )
        if recipe.adversary_weight:
            self.networks["adversary"] = Adversary().to(codec.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
            self.optimisers["adversary"] = torch.optim.Adam(
                self.networks["adversary"].parameters(), recipe.learning_rate, fused=True
            )
        self.groups = [(group, group["lr"]) for each in self.optimisers.values() for group in each.param_groups]
        for module in self.networks.train().modules():
            if isinstance(module, Blocks):
                module.mixed_precision = mixed_precision

    def _adam(self) -> torch.optim.Optimizer:
        encoder, rate = self.codec.encoder, self.recipe.learning_rate
        # The tile's correction is a sum over 256 units, so it moves much further than a pattern at the same rate.
        slow = [*encoder.hidden.parameters(), encoder.correction.weight] if isinstance(encoder, TileEncoder) else []
        taken = set(slow + self.kernels)
        rest = [parameter for parameter in self.codec.parameters() if parameter not in taken]
        groups: list[dict[str, Any]] = [{"params": rest}, {"params": slow, "lr": rate / 5}]
        return torch.optim.Adam(groups, rate, fused=True)

    def step(self) -> Tensor:
        """Minimise Eq. 5, then Eq. 4. Returns the message loss."""
        recipe, codec = self.recipe, self.codec
        self._seed()
        self._schedule()
        if isinstance(codec.encoder, KeyedEncoder) and isinstance(codec.decoder, KeyedDecoder):
            cover, layers = self._covers(), [group[_draw(len(group))] for group in recipe.noise]
            loss = misread = keyed_loss(codec.encoder, codec.decoder, cover, layers, recipe.architecture.psnr)
        else:
            cover, messages, marked = self._marked_batch()
            message_loss = losses.message_loss if recipe.message_loss == "squared" else losses.message_cross_entropy
            loss = misread = message_loss(self._distort_and_decode(marked, cover), messages)
        if recipe.image_weight:
            loss = loss + recipe.image_weight * losses.image_loss(cover, marked)
        if recipe.adversary_weight:
            loss = loss + recipe.adversary_weight * losses.generator_loss(self.networks["adversary"](marked))
        if self.regulariser:
            loss = loss + self.regulariser(codec)
        _set_gradients(loss, codec.parameters())
        for rows, kernel in zip(self.kernel_rows, self.kernels, strict=True):
            assert kernel.grad is not None
            rows.grad = _rows(kernel.grad)

        if recipe.adversary_weight:
            adversary = self.networks["adversary"]
            _set_gradients(losses.adversary_loss(adversary(cover), adversary(marked.detach())), adversary.parameters())
        for optimiser in self.optimisers.values():
            optimiser.step()
        self.steps_done += 1
        return misread.detach()

    @torch.no_grad()
    def refresh_norms(self) -> None:
        """Measure the batch norms' statistics anew. Running means lag behind weights that move fast."""
        norms = {module: module.momentum for module in self.codec.modules() if isinstance(module, nn.BatchNorm2d)}
        for norm in norms:
            norm.reset_running_stats()
            norm.momentum = None
        for _batch in range(_NORM_BATCHES if norms else 0):
            cover, _, marked = self._marked_batch()
            self._distort_and_decode(marked, cover)
        for norm, momentum in norms.items():
            norm.momentum = momentum

    def _seed(self) -> None:
        rank = dist.get_rank() if dist.is_initialized() else 0
        seed = int(np.random.SeedSequence([self.recipe.seed, self.steps_done, rank]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.codec.device.type == "cuda":
            torch.cuda.default_generators[self.codec.device.index].manual_seed(seed)

    def _schedule(self) -> None:
        factor = 1.0
        if self.recipe.decay_share:
            left = 1 - self.steps_done / self.recipe.steps
            factor = min(1, (self.steps_done + 1) / _WARM_UP_STEPS, left / self.recipe.decay_share)
        for group, rate in self.groups:
            group["lr"] = rate * factor

    def _covers(self) -> Tensor:
        recipe = self.recipe
        top, left = _draw(IMAGE_SIDE - recipe.patch + 1), _draw(IMAGE_SIDE - recipe.patch + 1)
        patches = self.images[:, :, top : top + recipe.patch, left : left + recipe.patch]
        return from_bytes(patches[torch.randint(len(patches), (recipe.batch,), device=self.codec.device)])

    def _marked_batch(self) -> tuple[Tensor, Tensor, Tensor]:
        """Covers, their messages and the marked images."""
        recipe, device, cover = self.recipe, self.codec.device, self._covers()
        grey_draw, lopsided_draw, density = torch.rand(3, recipe.batch, device=device)
        grey = grey_draw < recipe.grey_share
        cover = torch.where(grey[:, None, None, None], quantise(luma(cover)), cover)
        density = torch.where(lopsided_draw < recipe.lopsided_share, density, 0.5)
        messages = (torch.rand(recipe.batch, self.codec.bits, device=device) < density[:, None]).float()
        strength = [recipe.architecture.psnr] if recipe.architecture.tiled else []
        return cover, messages, self.codec.encoder(cover, messages, grey, *strength)

    def _distort_and_decode(self, marked: Tensor, cover: Tensor) -> Tensor:
        groups, decoder = self.recipe.noise, self.codec.decoder
        store = quantise if self.recipe.eight_bit else lambda images: images
        pieces = zip(groups, store(marked).tensor_split(len(groups)), cover.tensor_split(len(groups)), strict=True)
        noised = [store(group[_draw(len(group))](images, covers)) for group, images, covers in pieces]
        if isinstance(decoder, TileDecoder):  # One pass, so that batch norm sees every distortion at once.
            return decoder.read_tiles(torch.cat([fold(images) for images in noised]))
        return torch.cat([decoder(images) for images in noised])

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps_done": self.steps_done,
            "networks": self.networks.state_dict(),
            "optimisers": {name: optimiser.state_dict() for name, optimiser in self.optimisers.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps_done = state["steps_done"]
        self.networks.load_state_dict(state["networks"])
        for name, optimiser in self.optimisers.items():
            optimiser.load_state_dict(state["optimisers"][name])
        groups = [group for optimiser in self.optimisers.values() for group in optimiser.param_groups]
        self.groups = [(group, rate) for group, (_, rate) in zip(groups, self.groups, strict=True)]
