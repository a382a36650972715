"""A batch of a suspect's answers, and the original's outputs that stand beside them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from srdw_fast.errors import InputError

_WIDEST = 1024  # scores of one answer that are compared
_RIVALS = 32  # the likeliest tokens or classes, among which a choice is judged. Services cut the tail off anyway


class Batch:
    """`values` has a row for each answer that was given: its scores, with NaN for gaps, or its choice's column."""

    def __init__(self, inputs: Any, answers: Any, outputs: Any) -> None:
        values, indices = _checked(answers)
        if values.shape in [one.shape for one in _floats(outputs)[:1]]:
            values = values.double()  # such as embeddings in int8
        self.inputs, self.chosen = inputs, indices is None and not values.is_floating_point()
        self._shape, self._sparse = values.shape, indices is not None
        if not values.numel():
            raise InputError("a batch holds no answers")
        scores = self._scores(outputs)
        width, values = scores.shape[1], values.to(scores.device).reshape(len(scores), -1)
        values = values.long() if self.chosen else values
        given = (values >= 0 if self.chosen else values.isfinite()).any(1)
        self._rows, values, known = given.nonzero()[:, 0], values[given], scores.detach()[given]
        self._logged = width > 1 and bool((known >= 0).all() and ((known.sum(1) - 1).abs() < 1e-3).all())
        if indices is not None:
            indices = indices.to(scores.device).reshape(len(scores), -1)[given].long()
        named = values if self.chosen else indices
        if named is not None and (named >= width).any():
            raise InputError(f"an answer names class or token {int(named.max()):,}, but the original has {width:,}")
        self.count = len(values)
        if self.chosen:
            indices = known.topk(min(width, _RIVALS)).indices
            values = torch.where((indices == values).any(1), (indices == values).int().argmax(1), -1)[:, None]
        elif indices is None and width > _WIDEST:
            values = values.gather(1, indices := known.topk(_WIDEST).indices)
        self.width, self.columns = width, None if indices is None else indices.clamp_min(0)
        self.values, self.dense = values.cpu() if self.chosen else values.cpu().double(), indices is None
        self.outputs = self.beside(outputs)

    @property
    def kind(self) -> tuple[bool, bool, int, int]:
        """Batches of one kind can be fitted together."""
        return self.chosen, self.dense, self.width, self.outputs.shape[1]

    def beside(self, outputs: Any) -> Tensor:
        """The outputs in the answers' places. A lone top score has two: its logit and its log-probability."""
        scores = self._scores(outputs)
        if self._logged:
            scores = scores.clamp_min(torch.finfo(scores.dtype).tiny).log()
        if self.columns is None:
            return scores[self._rows]
        picked = scores[self._rows[:, None], self.columns]
        if picked.shape[1] > 1:
            return picked
        return torch.cat([picked, picked - scores[self._rows].logsumexp(1, True)], 1)

    def _scores(self, outputs: Any) -> Tensor:
        """The first of the module's outputs that has the answers' shape, as rows."""
        for scores in (found := _floats(outputs)):
            if self.chosen or self._sparse:
                lone = self._sparse or self._shape[-1] == 1
                if (scores.shape[:-1] == self._shape[:-1] and lone) or scores.shape[:-1] == self._shape:
                    return scores.reshape(-1, scores.shape[-1])
            elif scores.squeeze().shape == tuple(size for size in self._shape if size != 1):
                return scores.reshape(-1, scores.shape[-1] if scores.ndim > 1 else 1)
        shapes = ", ".join(str(tuple(one.shape)) for one in found) or "no tensor"
        raise InputError(
            f"answers of shape {tuple(self._shape)} do not fit the original, which gives {shapes}: give all scores as "
            "floats, (values, indices) for the top few, or one whole number for each choice; and put any pooling "
            "in the module"
        )


def _floats(outputs: Any) -> list[Tensor]:
    if isinstance(outputs, Mapping):
        outputs = [outputs[name] for name in sorted(outputs, key=lambda name: name != "logits")]
    several = outputs if isinstance(outputs, tuple | list) else [outputs]
    return [one for one in several if isinstance(one, Tensor) and one.is_floating_point() and one.ndim]


def _checked(answers: Any) -> tuple[Tensor, Tensor | None]:
    try:
        if isinstance(answers, tuple | list) and len(answers) == 2:
            values, indices = (torch.as_tensor(one).detach() for one in answers)
            if (values.is_floating_point() and not indices.is_floating_point()) or isinstance(answers, tuple):
                if values.shape != indices.shape or indices.is_floating_point() or not values.ndim:
                    raise ValueError(
                        f"values of shape {tuple(values.shape)} with {indices.dtype} of {tuple(indices.shape)}"
                    )
                return values.double().where(indices.to(values.device) >= 0, torch.nan), indices
        return torch.atleast_1d(torch.as_tensor(answers).detach()), None
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"answers are a tensor, or (values, indices) as torch.topk gives them: {error}") from None
