"""Stands for a deferred batch norm's output, until the next operation shows what to fuse it with.

An activation gets the fused kernel's result. A sum gets another stand-in. Anything else *settles*
the stand-in: the output is written, and the same Python object becomes a plain tensor.
"""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled

from .._compat.autograd import own_slot
from .._compat.checkpoint import find_regions, may_be_in_checkpoint
from .._compat.modes import active_tracer, is_transforming, is_watched
from .._compat.storage import is_copy_on_write, lazy_clone, storage_address
from .._compat.subclass import (
    DONE_BY_APPLY,
    as_plain_tensors,
    can_exchange,
    exchange,
    in_graph_as,
    is_held,
    is_in_function,
    without_memory,
    without_subclass_dispatch,
    without_subclass_functions,
)
from .._compat.tensor import are_plain, current_stream, map_tensors
from ..backends.interface import PLAIN, Maybe, Variant
from .deferred import Deferred, record_activation, record_relu, record_sum
from .recompute import Kept, Recipe, Recipes, replace

_NO_MEMORY = (
    "native code was handed the output of a batch norm that ddpnorm.fuse had yet to compute. Pass "
    "it output.contiguous(), which computes it."
)


class Outcome:
    """What became of one call of a layer."""

    activation = ""
    has_sum = False
    is_deferred = False
    obstacle = "it has not run, or only in a compiler"  # why nothing was fused


class Forward:
    """The outermost call of a fused module. No stand-in outlasts it."""

    def __init__(self) -> None:
        self.stand_ins: list[weakref.ref[Tensor]] = []
        self.recipes = Recipes()
        self.given: set[int] = set()  # the addresses of its arguments' storages

    def settle(self, obstacle: str) -> bool:
        """Settle the stand-ins that are alive, and return whether there were any."""
        alive = [tensor for each in self.stand_ins if type(tensor := each()) is StandIn]
        settle_all(alive, obstacle)
        return bool(alive)

    def end(self, output: Any) -> None:
        self.settle("the forward returned or kept its output")
        if self.recipes:
            for tensor in tensors_in(output):
                self.recipes.release_behind(tensor)
            self.recipes.close()


class Snapshot:
    """A tensor's present values. They are copied only if something writes to it in the meantime."""

    __slots__ = ("_marked", "values")

    def __init__(self, tensor: Tensor, forward: Forward) -> None:
        self._marked: Maybe = None
        detached, values = tensor.detach(), None
        # A write would move the tensor, and others may be reading the caller's, on any thread.
        if storage_address(tensor) not in forward.given:
            self._marked = None if is_copy_on_write(tensor) else detached
            values = lazy_clone(detached)
        self.values = detached.clone() if values is None else values

    def __del__(self) -> None:
        if self._marked is not None:
            del self.values
            self._marked.data_ptr()  # makes its storage an ordinary one again


def checkpoints_around() -> tuple[Any, ...]:
    if not may_be_in_checkpoint() or torch.is_inference_mode_enabled():
        return ()
    recording, replaying, _ = find_regions()
    return (*recording,) if replaying is None else (*recording, replaying)


def is_on_side_stream(tensor: Tensor) -> bool:
    """Torch copies a written snapshot on the default stream, so no other may defer."""
    return tensor.is_cuda and current_stream(tensor.get_device()) != 0


def context_of(tensor: Tensor) -> tuple[Any, ...]:
    """Return what two operations must share to be fused. A recomputation may repeat just one."""
    return is_grad_enabled(), is_transforming(), is_on_side_stream(tensor), checkpoints_around()


class Pending:
    """What a stand-in's values are to be: a deferred call's output, perhaps plus a residual."""

    residual: Snapshot | None = None
    node: Any = None  # the stand-in's grad_fn
    activated: Maybe = None  # the batch norm's second output, until an activation takes it
    activation_node: Any = None  # that activation's, if it wasn't in place
    sources: tuple[Kept, Kept | Recipe | None] | None = None  # if the output is to be recomputed

    def __init__(
        self, call: Deferred, input: Snapshot, context: Any, forward: Forward, outcome: Outcome
    ) -> None:
        self.call, self.input, self.context = call, input, context
        self.forward, self.outcome = forward, outcome

    def attach_to(self, stand_in: StandIn) -> StandIn:
        stand_in.pending = self
        self.forward.stand_ins.append(weakref.ref(stand_in))
        return stand_in

    def write(self, variant: Variant, output: Maybe = None) -> Tensor:
        input, residual = self.input.values, None
        if self.residual is not None:
            residual, self.outcome.has_sum = self.residual.values, True
        if not is_on_side_stream(input):
            return self.call.write(input, residual, variant, output)
        with torch.cuda.stream(default := torch.cuda.default_stream(input.device)):
            output = self.call.write(input, residual, variant, output)
        torch.cuda.current_stream(input.device).wait_stream(default)
        return output

    def add_recipe(self, variant: Variant, output: Tensor) -> Recipe | None:
        if self.sources is None:
            return None
        return self.forward.recipes.add(self.call, *self.sources, variant, output)


class StandIn(Tensor):
    """Has the output's shape, type and place in the graph, but no memory while it is `pending`."""

    pending: Pending | None = None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with as_plain_tensors():
            fuse = _FUSIBLE.get(func)
            if fuse is not None and (result := fuse(*args, **kwargs)) is not None:
                return result
            if func in _METADATA and not is_in_function():
                return func(*args, **kwargs)
            found = {id(t): t for t in tensors_in((args, kwargs)) if type(t) is StandIn}
            plain = {key: settle(t, _went_to(func)) for key, t in found.items()}
        if found and all(plain[key] is tensor for key, tensor in found.items()):
            return func(*args, **kwargs)
        if is_in_function():  # where no graph is recorded, so a twin will do
            args, kwargs = map_tensors(StandIn, lambda t: plain.get(id(t), t), (args, kwargs))
        with without_subclass_functions():
            result = func(*args, **kwargs)
        return next((found[key] for key, twin in plain.items() if twin is result), result)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Serve the callers that pass Python by, such as TorchScript."""
        with as_plain_tensors():
            for tensor in tensors_in((args, kwargs)):
                if type(tensor) is StandIn and tensor.pending is not None:
                    _give_memory(tensor, _write_plain(tensor, "its output went to native code")[0])
            with without_subclass_dispatch():
                return func(*args, **(kwargs or {}))


def new_stand_in(like: Tensor) -> StandIn:
    return without_memory(StandIn, like, _NO_MEMORY)


def tensors_in(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, list | tuple | dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from tensors_in(item)


def settle(stand_in: StandIn, obstacle: str) -> Tensor:
    """Make a stand-in a plain tensor, and return it.

    An autograd Function knows its running arguments by their identity in C++, and so does a
    profiler that has seen them. Such a stand-in only gets memory, and a plain twin is returned.
    """
    with as_plain_tensors(), _inference_mode_of(stand_in):
        values, pending = None, None
        must_stay = (is_held(stand_in) and is_in_function()) or not can_exchange(stand_in)
        if stand_in.pending is not None:
            values, pending = _write_plain(stand_in, obstacle)
        if values is None or must_stay or is_held(stand_in):
            if values is not None:
                _give_memory(stand_in, values)
            with without_subclass_dispatch():
                values, pending = stand_in.detach(), None  # which shares its count of writes
        plain = in_graph_as(stand_in, values)
        if must_stay:
            return plain
        exchange(stand_in, plain)
        if pending is not None:
            pending.add_recipe(PLAIN, stand_in)
    return stand_in


def settle_all(tree: Any, obstacle: str) -> None:
    for tensor in tensors_in(tree):
        if type(tensor) is StandIn:
            settle(tensor, obstacle)


def _write_plain(stand_in: StandIn, obstacle: str) -> tuple[Tensor, Pending]:
    pending: Pending = vars(stand_in).pop("pending")
    pending.activated, pending.outcome.obstacle = None, obstacle
    with _inference_mode_of(stand_in):
        values = pending.write(PLAIN)
        if pending.activation_node is not None:
            pending.activation_node.input = in_graph_as(stand_in, values.clone())
    return values, pending


def _give_memory(stand_in: StandIn, values: Tensor) -> None:
    with without_subclass_dispatch():
        stand_in.data = values


def _inference_mode_of(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    if tensor.is_inference() == torch.is_inference_mode_enabled():
        return contextlib.nullcontext()
    return torch.inference_mode(tensor.is_inference())


def _went_to(func: Any) -> str:
    name = getattr(func, "__name__", "a function")
    if name in ("__get__", "__set__"):
        return f"its output's {func.__self__.__name__} was used"
    return f"its output went to {name}"


def _if_fusible(tensor: Any) -> Pending | None:
    pending = tensor.pending if type(tensor) is StandIn else None
    if pending is None or pending.activation_node is not None or tensor.grad_fn is not pending.node:
        return None
    return pending if pending.context == context_of(tensor) else None


def _activate(stand_in: Any, variant: Variant, inplace: bool) -> Maybe:
    if (pending := _if_fusible(stand_in)) is None or (inplace and not can_exchange(stand_in)):
        return None
    if pending.node is None:
        output = pending.write(variant)
    elif pending.residual is None:
        output, pending.activated = pending.write(variant, pending.activated), None
        pending.node.variant = variant
        if not inplace:
            output = record_activation(stand_in, output, variant)
            pending.activation_node = output.grad_fn
        pending.add_recipe(variant, output)
    elif variant.activation == "relu":
        output = record_relu(stand_in, [pending.write(variant)])
        if (recipe := pending.add_recipe(variant, output)) and not may_be_in_checkpoint():
            replace(own_slot(output.grad_fn), recipe)
    else:  # its slope needs the sum, which is no dearer to keep than the residual
        return None
    pending.outcome.activation = variant.activation
    if not inplace:
        return output
    exchange(stand_in, output)
    output.pending = vars(stand_in).pop("pending")  # type: ignore[attr-defined]
    return stand_in


def _add(input: Any, other: Any, *more: Any, inplace: bool = False, **options: Any) -> Maybe:
    if type(input) is not StandIn and not inplace:
        input, other = other, input
    pending = _if_fusible(input)
    if pending is None or pending.residual or more or options or other is input:
        return None
    if type(other) is StandIn:
        other = settle(other, "its output was added to another batch norm's")
    if not _is_like(other, input) or (is_watched() and active_tracer()):
        return None
    forward = pending.forward
    total = Pending(pending.call, pending.input, pending.context, forward, pending.outcome)
    if pending.sources is not None:
        forward.recipes.release_behind(other)
        total.sources = pending.sources[0], forward.recipes.source_of(other)
    total.residual = Snapshot(other, forward)
    result = input if inplace else new_stand_in(input)
    if is_grad_enabled():
        result = record_sum(input, other, [result])
        total.node = result.grad_fn
    return total.attach_to(result)


def _is_like(other: Any, tensor: Tensor) -> bool:
    return (
        other is not None
        and are_plain([other])
        and other.layout is torch.strided
        and not (other.is_nested or other.is_neg())
        and (other.dtype, other.device) == (tensor.dtype, tensor.device)
        and (other.shape, other.stride()) == (tensor.shape, tensor.stride())
    )


def _activation(name: str, always_inplace: bool = False) -> Callable[..., Maybe]:
    variant = Variant(name)
    return lambda input, inplace=always_inplace: _activate(input, variant, inplace)


def _leaky_relu(input: Any, negative_slope: Any = 0.01, inplace: bool = False) -> Maybe:
    if not (isinstance(negative_slope, int | float) and math.isfinite(negative_slope)):
        return None
    return _activate(input, Variant("leaky_relu", negative_slope), inplace)


def _hardtanh(input: Any, min_val: Any = -1, max_val: Any = 1, inplace: bool = False) -> Maybe:
    return _activate(input, Variant("relu6"), inplace) if (min_val, max_val) == (0, 6) else None


def _gelu(input: Any, approximate: str = "none", out: Maybe = None) -> Maybe:
    is_exact = approximate == "none" and out is None
    return _activate(input, Variant("gelu"), False) if is_exact else None


# Each takes its key's arguments, and returns the result, or None if it can't be fused after all.
_FUSIBLE: dict[Any, Callable[..., Maybe]] = {
    **dict.fromkeys((F.relu, torch.relu, Tensor.relu), _activation("relu")),
    **dict.fromkeys((torch.relu_, Tensor.relu_), _activation("relu", always_inplace=True)),
    F.relu6: _activation("relu6"),
    F.silu: _activation("silu"),
    F.hardswish: _activation("hardswish"),
    F.hardtanh: _hardtanh,
    F.gelu: _gelu,
    F.leaky_relu: _leaky_relu,
    F.leaky_relu_: partial(_leaky_relu, inplace=True),
    **dict.fromkeys((torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__), _add),
    **dict.fromkeys((Tensor.add_, Tensor.__iadd__), partial(_add, inplace=True)),
}
# These settle nothing. `device` does, since a checkpoint reads that before it saves its inputs.
_METADATA = {
    DONE_BY_APPLY,
    Tensor.size,
    Tensor.dim,
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "requires_grad")),
}
