"""Optimisers that change only the weights inside a mask, with state and work in proportion to it.

optimiser = sf.MaskedAdam(model.parameters(), masks, lr=1e-3)   # one boolean mask for each parameter
loss.backward()
optimiser.step()
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor

from srdw_fast import _native
from srdw_fast.errors import InputError
from srdw_fast.ops.compiling import never_compiled
from srdw_fast.ops.optimising.masked_step import Batch, Slot
from srdw_fast.ops.optimising.masks import check_parameter, checked_masks, groups_with_masks
from srdw_fast.ops.tensors.torch_tensors import overlap
from srdw_fast.ops.torch_private import disable_compiler_lazily


class MaskedOptimizer(torch.optim.Optimizer):
    """What the two optimisers share.

    A parameter's state holds `step`, the flat `indices` inside its mask, and arrays with one value for each. Under a
    full mask it has no indices, and the arrays have the parameter's shape. Under an empty one there is no state.
    """

    _step_supports_amp_scaling = True  # GradScaler then hands over its scale and its verdict, and does not synchronise
    _kernel: Callable[..., None]
    _state_names: tuple[str, ...]
    _telling: str  # a setting that every saved group of this kind of optimiser has
    _lacks: tuple[str, ...]  # settings of torch's optimisers that must be off
    _decoupled: bool  # whether weight decay is

    @never_compiled
    def __init__(self, params: Any, masks: Any, defaults: dict[str, Any]) -> None:
        self._masks: dict[Tensor, tuple[torch.Size, Tensor | None]] = {}  # each parameter's shape and indices
        self._batches: list[tuple[int, Batch]] | None = None
        super().__init__(groups_with_masks(params, masks), defaults)
        self._plan()

    @never_compiled
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As torch's, but the group must also have "masks"."""
        group = dict(param_group)
        params = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        masks = checked_masks(params, group.pop("masks", None), len(self._masks))
        self._check(self.defaults | group)
        self._check_rule(self.defaults | group)
        added: dict[Tensor, tuple[torch.Size, Tensor | None]] = {}
        for number, (item, mask) in enumerate(zip(params, masks, strict=True), len(self._masks)):
            name, param = item if isinstance(item, tuple) else (str(number), item)
            if param in added or param in self._masks:
                raise InputError(f"tensor {name!r} is given twice: list tied weights once")
            added[param] = param.shape, None if mask.all() else mask.reshape(-1).nonzero().view(-1)
        super().add_param_group(group | {"params": params})
        self._masks |= added
        if self._batches is not None:
            try:
                self._plan()
            except InputError:
                for param in self.param_groups.pop()["params"]:
                    del self._masks[param]
                raise

    @disable_compiler_lazily
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            self._check_rule(group)
        batches = self._batches if self._batches is not None and self._is_current() else self._plan()
        gradients = [batch.gradients() for _, batch in batches]  # all are checked before anything changes
        scaler = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        for (number, batch), (addresses, _) in zip(batches, gradients, strict=True):
            group = self.param_groups[number]
            batch.run(self._kernel, self._rule(group), group, addresses, scaler)
        return loss

    @never_compiled
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, but refuses a state that was saved under other masks, or by a rule that this one lacks."""
        # torch would cast every state to its parameter's dtype, so the states pass around it.
        loaded: dict[Tensor, dict[str, Any]] = {}

        def take(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            loaded.update(self._checked_state(saved))
            groups = [self.defaults | group for group in saved["param_groups"]]
            return {"state": {}, "param_groups": groups}

        def put(_: Any) -> None:
            self.state.update(loaded)
            self._plan()

        with self.register_load_state_dict_pre_hook(take), self.register_load_state_dict_post_hook(put, prepend=True):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_masks": self._masks, "_batches": None}

    def _check(self, group: dict[str, Any]) -> None:
        """Refuses a group's settings if they are out of range."""
        raise NotImplementedError

    def _check_rule(self, group: dict[str, Any]) -> None:
        """Refuses settings under which torch would take another step than this optimiser does."""
        for name in self._lacks:
            if group.get(name):
                raise InputError(f"{type(self).__name__} has no {name}, but a group sets it to {group[name]!r}")
        if bool(group.get("decoupled_weight_decay", self._decoupled)) != self._decoupled and group["weight_decay"]:
            raise InputError(
                f"{type(self).__name__} has weight_decay only with decoupled_weight_decay={self._decoupled}: "
                "set that in the group, or set weight_decay to 0"
            )

    def _check_saved(self, group: dict[str, Any]) -> None:
        if self._telling not in group:
            raise InputError(f"a saved group has no {self._telling}: is it another optimiser's?")
        self._check(self.defaults | group)
        self._check_rule(self.defaults | group)

    def _arrays(self, group: dict[str, Any]) -> tuple[str, ...]:
        """The names of the state arrays that a group needs."""
        raise NotImplementedError

    def _rule(self, group: dict[str, Any]) -> tuple[Any, ...]:
        """The kernel's last arguments."""
        raise NotImplementedError

    def _slots(self) -> Iterator[tuple[int, Slot]]:
        """Each parameter, with the number of its group."""
        first = 0
        for number, group in enumerate(self.param_groups):
            names = group.get("param_names", ())
            for at, param in enumerate(group["params"]):
                name = names[at] if at < len(names) else str(first + at)
                check_parameter(name, param)
                shape, indices = self._masks.get(param, (None, None))
                if shape != param.shape:
                    raise InputError(f"tensor {name!r} has no mask of its shape, {tuple(param.shape)}")
                yield number, Slot(name, param, indices)
            first += len(group["params"])

    def _plan(self) -> list[tuple[int, Batch]]:
        """Puts each state beside its parameter and builds the launches, so that a step need not copy or wait."""
        slots = [(number, slot) for number, slot in self._slots() if slot.count]
        if any(slot.view.is_cuda for _, slot in slots) and torch.cuda.is_current_stream_capturing():
            raise InputError("the optimiser's parameters or state have changed: take one step before capturing a graph")
        if shared := overlap([slot.name for _, slot in slots], [slot.view for _, slot in slots]):
            raise InputError(f"{shared}, so a step would corrupt it: clone it first")
        grouped: dict[tuple[int, torch.device], list[tuple[Slot, list[Tensor]]]] = defaultdict(list)
        for number, slot in slots:
            state, device = self.state[slot.param], slot.view.device
            state["step"] = torch.as_tensor(state.get("step", 0)).to(device, torch.int64).reshape(())
            if slot.indices is not None:
                state["indices"] = slot.indices
                self._masks[slot.param] = slot.view.shape, slot.indices
            names = self._arrays(self.param_groups[number])
            state.update({name: slot.state(state.get(name)) for name in names})
            grouped[number, device].append((slot, [state[name] for name in ("step", *names)]))
        self._batches = [(number, Batch(*zip(*own, strict=True))) for (number, _), own in grouped.items()]
        self._planned = self._objects()
        return self._batches

    def _objects(self) -> list[Any]:
        """Everything that the launches were built from, and that a caller can replace."""
        objects = list(chain.from_iterable(map(dict.values, self.state.values())))
        for group in self.param_groups:
            objects += group["params"]
            objects.append(self._arrays(group))
        return objects

    def _is_current(self) -> bool:
        objects = self._objects()
        same = len(objects) == len(self._planned) and all(map(is_, objects, self._planned))
        return same and not any(batch.has_moved() for _, batch in self._batches or ())

    def _checked_state(self, saved: dict[str, Any]) -> dict[Tensor, dict[str, Any]]:
        sizes = [[len(group["params"]) for group in groups] for groups in (saved["param_groups"], self.param_groups)]
        if sizes[0] != sizes[1]:
            raise InputError(f"the saved groups have {sizes[0]} parameters, but this optimiser's have {sizes[1]}")
        for group in saved["param_groups"]:
            self._check_saved(group)
        states = {}
        labels = chain.from_iterable(group["params"] for group in saved["param_groups"])
        for label, (number, slot) in zip(labels, self._slots(), strict=True):
            state = saved["state"].get(label)
            if not state:
                continue
            theirs, ours = state.get("indices"), slot.indices
            if theirs is not ours and (theirs is None or ours is None or not torch.equal(theirs.to(ours), ours)):
                raise InputError(f"the state of tensor {slot.name!r} was saved under another mask")
            state = {name: value.clone() if torch.is_tensor(value) else value for name, value in state.items()}
            names = self._arrays(self.defaults | saved["param_groups"][number])
            if missing := [name for name in names if name not in state and state.get("step")]:
                raise InputError(f"the state of tensor {slot.name!r} has no {missing[0]}: is it another optimiser's?")
            if other := sorted(state.keys() - {"step", "indices", *self._state_names}):
                raise InputError(f"the state of tensor {slot.name!r} has {other[0]}: is it another optimiser's?")
            if state.get("momentum_buffer") is not None:
                state.setdefault("step", 1)  # torch's SGD counts no steps, and only the first is undamped
            states[slot.param] = state | {name: slot.state(state.get(name)) for name in names}
        return states


class MaskedAdam(MaskedOptimizer):
    """torch.optim.AdamW inside the masks, with no weight decay by default. Outside them no bit changes.

    `params` is a module, or what torch's optimisers take. `masks` has a boolean tensor for each parameter, in order or
    keyed by parameter or name. The masks are read once.
    """

    _kernel = staticmethod(_native.masked_adam)
    _state_names, _telling, _decoupled = ("exp_avg", "exp_avg_sq"), "betas", True
    _lacks = ("amsgrad", "differentiable", "momentum", "dampening", "nesterov", "momentum_decay")

    def __init__(
        self,
        params: Any,
        masks: Any = None,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, masks, defaults)

    def _check(self, group: dict[str, Any]) -> None:
        for name in ("lr", "eps", "weight_decay"):
            _check_range(name, group[name])
        if not isinstance(group["betas"], tuple | list) or len(group["betas"]) != 2:
            raise InputError(f"betas must be two numbers, not {group['betas']!r}")
        for beta in group["betas"]:
            _check_range("each of betas", beta, 1)

    def _check_saved(self, group: dict[str, Any]) -> None:
        super()._check_saved(group)
        if "foreach" not in group:  # which torch's own groups have
            return
        if "amsgrad" not in group:
            raise InputError("a saved group has no amsgrad setting: is it another optimiser's, such as RAdam's?")
        if group.get("weight_decay") and "decoupled_weight_decay" not in group:
            raise InputError(
                "an older torch saved this state, and did not say whether weight_decay is decoupled: "
                "if it is AdamW's, set decoupled_weight_decay=True in its groups"
            )

    def _arrays(self, group: dict[str, Any]) -> tuple[str, ...]:
        return self._state_names

    def _rule(self, group: dict[str, Any]) -> tuple[Any, ...]:
        return *map(float, group["betas"]), float(group["eps"]), float(group["weight_decay"])


class MaskedSGD(MaskedOptimizer):
    """torch.optim.SGD inside the masks. Outside them no bit changes. `params` and `masks` are as for MaskedAdam."""

    _kernel = staticmethod(_native.masked_sgd)
    _state_names, _telling, _decoupled = ("momentum_buffer",), "dampening", False
    _lacks = ("amsgrad", "differentiable", "betas")

    def __init__(
        self,
        params: Any,
        masks: Any = None,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, masks, defaults | {"nesterov": nesterov, "maximize": maximize})

    def _check(self, group: dict[str, Any]) -> None:
        for name in ("lr", "momentum", "dampening", "weight_decay"):
            _check_range(name, group[name])
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise InputError("nesterov needs a momentum above 0 and no dampening")

    def _arrays(self, group: dict[str, Any]) -> tuple[str, ...]:
        return self._state_names if float(group["momentum"]) else ()

    def _rule(self, group: dict[str, Any]) -> tuple[Any, ...]:
        return (
            float(group["momentum"]),
            float(group["dampening"]),
            float(group["weight_decay"]),
            bool(group["nesterov"]),
        )


def _check_range(name: str, value: Any, limit: float = math.inf) -> None:
    try:
        valid = not isinstance(value, str) and 0 <= float(value) < limit
    except (TypeError, ValueError, RuntimeError):
        valid = False
    if not valid:
        raise InputError(f"{name} must be one number, at least 0 and below {limit}, not {value!r}")
