"""Stands for a deferred batch norm's output, until the next operation shows what to fuse it with.

An activation gets the fused kernel's result. A sum gets another stand-in. Anything else *settles*
the stand-in: the output is written, and the same Python object becomes a plain tensor.

One that holds its values from the start is an ordinary tensor to C++, and only changes its class.
Any other is replaced by a *twin*: another tensor with the same memory and the same node. A write to
one wouldn't enter the other's history, so a stand-in that C++ holds stays for as long as it can.
"""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled

from .._compat.autograd import own_slot
from .._compat.checkpoint import is_in_function, may_be_in_checkpoint
from .._compat.modes import active_tracer, is_watched, unobserved, written_tensors
from .._compat.storage import is_copy_on_write, mark, unmark
from .._compat.subclass import (
    as_plain_tensors,
    can_exchange,
    exchange,
    in_graph_as,
    is_dispatched,
    is_held,
    is_layout_query,
    ordinary_to_native_code,
    without_memory,
    without_subclass_dispatch,
    without_subclass_functions,
)
from .._compat.tensor import (
    COUNTS_ALIASES,
    are_plain,
    map_tensors,
    may_be_saved,
    tensors_in,
    version,
)
from ..backends.interface import PLAIN, Maybe, Variant
from .deferred import record_activation, record_relu, record_sum
from .memory import LazyCopy
from .pending import Pending, context_of

NO_MEMORY = (
    "native code was handed the output of a batch norm that ddpnorm.fuse had yet to finish. Pass "
    "it output.contiguous(), which does that."
)


class StandIn(Tensor):
    """Has the output's shape, type and place in the graph. Its values are `pending`."""

    pending: Pending | None = None
    has_views = False
    version_when_replaced: int | None = None  # if a twin has taken its Python object

    def stand_for(self, pending: Pending, expects_fusion: bool) -> StandIn:
        """Unless a fusion is expected, write the values too: native code may read them unseen."""
        self.pending = pending
        pending.forward.stand_ins.append(weakref.ref(self))
        if not expects_fusion:
            with as_plain_tensors():
                pending.written = values = pending.write(PLAIN)
                mark(values)
                _give_memory(self, values)
        return self

    def as_subclass(self, cls: Any) -> Any:  # which torch doesn't send to __torch_function__
        return self.view_as(self).as_subclass(cls)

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
        if found and _needs_twins(func, types, args, kwargs):
            args, kwargs = map_tensors(StandIn, lambda t: plain.get(id(t), t), (args, kwargs))
            result = func(*args, **kwargs)
            return next((found[key] for key, twin in plain.items() if twin is result), result)
        with without_subclass_functions():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Serve the callers that pass Python by, such as TorchScript and C++ extensions."""
        is_query = is_layout_query(func)  # a profiler asks those while it is recording an event
        with as_plain_tensors(is_shown=not is_query):
            for tensor in (t for t in tensors_in((args, kwargs)) if type(t) is StandIn):
                if tensor.pending is not None:
                    _give_memory(tensor, _write_plain(tensor, "its output went to native code")[0])
                # Torch itself raises if a write reaches a view that a Function has made.
                if func.is_view and func is not _DETACH and not is_in_function():
                    tensor.has_views = True
                _refuse_split_history(tensor, written_tensors(func, args, kwargs or {}))
            with without_subclass_dispatch():
                return None if is_query else func(*args, **(kwargs or {}))


def new_stand_in(like: Tensor, expects_fusion: bool) -> StandIn:
    # Where torch can't count a storage's users, only `__torch_dispatch__` shows an alias.
    if expects_fusion or not COUNTS_ALIASES:
        return without_memory(StandIn, like, NO_MEMORY)
    return ordinary_to_native_code(StandIn, like)


def settle(stand_in: StandIn, obstacle: str, is_leaving: bool = False) -> Tensor:
    """Make a stand-in a plain tensor, and return it. If it must stay, return a twin.

    `is_leaving` says that it is on its way to a caller, a hook or a compiler.
    """
    with as_plain_tensors(), _as_when_made(stand_in):
        is_ordinary = not is_dispatched(stand_in)
        must_stay = not is_ordinary and _must_stay(stand_in, is_leaving)
        values = pending = None
        if stand_in.pending is not None:
            values, pending = _write_plain(stand_in, obstacle)
        if is_ordinary:
            stand_in.__class__ = Tensor  # type: ignore[assignment]
            if pending is not None and not is_held(stand_in):
                pending.add_recipe(PLAIN, stand_in)
            return stand_in
        if values is None or must_stay or is_held(stand_in):
            if values is not None:
                _give_memory(stand_in, values)
            with without_subclass_dispatch():
                values, pending = stand_in.detach(), None  # which shares its count of writes
        plain = in_graph_as(stand_in, values)
        if must_stay:
            return plain
        exchange(stand_in, plain)
        vars(stand_in).pop("has_views", None)
        plain.version_when_replaced = version(stand_in)  # type: ignore[attr-defined]
        if pending is not None:
            pending.add_recipe(PLAIN, stand_in)
    return stand_in


def settle_all(tree: Any, obstacle: str) -> None:
    for tensor in tensors_in(tree):
        if type(tensor) is StandIn:
            settle(tensor, obstacle, is_leaving=True)


def _must_stay(stand_in: StandIn, is_leaving: bool) -> bool:
    is_replaced = stand_in.version_when_replaced is not None
    if is_replaced or stand_in.retains_grad or not can_exchange(stand_in):
        return True
    # A node that has only saved it does no harm, but looks the same as a script that is running.
    return is_held(stand_in) and (not is_leaving or stand_in.has_views or is_in_function())


def _needs_twins(func: Any, types: Any, args: Any, kwargs: Any) -> bool:
    """Return whether a call is to get twins of the stand-ins that stay, rather than those."""
    if is_in_function() or func in _REFUSE_SUBCLASSES:  # no graph is recorded
        return True
    has_other_subclass = not {StandIn, Tensor}.issuperset(types)  # which must get its turn
    return has_other_subclass and StandIn not in map(type, written_tensors(func, args, kwargs))


def _refuse_split_history(stand_in: StandIn, written: list[Tensor]) -> None:
    """Raise if a replaced stand-in is written, or used after its twin has been."""
    old = stand_in.version_when_replaced
    is_recorded = old is not None and stand_in.requires_grad and is_grad_enabled()
    if is_recorded and (version(stand_in) != old or any(t is stand_in for t in written)):
        raise RuntimeError(
            "native code kept the output of a batch norm that ddpnorm.fuse had yet to finish, and "
            "that output is written in place. Pass it output.contiguous(), which finishes it."
        )


def _write_plain(stand_in: StandIn, obstacle: str) -> tuple[Tensor, Pending]:
    pending: Pending = vars(stand_in).pop("pending")
    pending.activated, pending.outcome.obstacle = None, obstacle
    with _as_when_made(stand_in):
        if (values := pending.written) is None:
            values = pending.write(PLAIN)
        elif is_copy_on_write(values):
            unmark(values)
        else:  # native code may have changed them
            pending.sources = None
        if pending.activation_node is not None and stand_in.grad_fn is pending.node:
            pending.activation_node.input = in_graph_as(stand_in, pending.write(PLAIN))
    return values, pending


def _give_memory(stand_in: StandIn, values: Tensor) -> None:
    with without_subclass_dispatch():
        stand_in.data = values


def _as_when_made(stand_in: StandIn) -> contextlib.ExitStack:
    """Leave any transform or mode that has started since, and go back to its inference mode."""
    stack = contextlib.ExitStack()
    if is_watched():
        stack.enter_context(unobserved())
    if stand_in.is_inference() != torch.is_inference_mode_enabled():
        stack.enter_context(torch.inference_mode(stand_in.is_inference()))
    return stack


def _went_to(func: Any) -> str:
    name = getattr(func, "__name__", "a function")
    if name in ("__get__", "__set__"):
        return f"its output's {func.__self__.__name__} was used"
    return f"its output went to {name}"


def _if_fusible(tensor: Any) -> Pending | None:
    pending = tensor.pending if type(tensor) is StandIn else None
    if pending is None or pending.activation_node is not None or tensor.grad_fn is not pending.node:
        return None
    if (values := pending.written) is not None and not _is_untouched(values):
        return None
    return pending if pending.context == context_of(tensor) else None


def _is_untouched(values: Tensor) -> bool:
    """Return whether native code has neither written a stand-in's memory nor kept an alias."""
    has_alias = COUNTS_ALIASES and may_be_saved(values, known_aliases=1)  # the stand-in is one
    return is_copy_on_write(values) and not has_alias


def _activate(variant: Variant, input: Any, inplace: bool = False) -> Maybe:
    if (pending := _if_fusible(input)) is None or (inplace and _must_stay(input, False)):
        return None
    if pending.node is None:
        output = pending.write(variant)
    elif pending.residual is None:
        output, pending.activated = pending.write(variant, pending.activated), None
        pending.node.variant = variant
        if not inplace:
            output = record_activation(input, output, variant)
            pending.activation_node = output.grad_fn
        pending.add_recipe(variant, output)
    elif variant.activation == "relu":
        output = record_relu(input, [pending.write(variant)])
        if (recipe := pending.add_recipe(variant, output)) and not may_be_in_checkpoint():
            recipe.replace(own_slot(output.grad_fn))
    else:  # its slope needs the sum, which is no dearer to keep than the residual
        return None
    pending.outcome.activation = variant.activation
    if not inplace:
        return output
    exchange(input, output)
    output.pending = vars(input).pop("pending")  # type: ignore[attr-defined]
    return input


def _add(input: Any, other: Any, *more: Any, inplace: bool = False, **options: Any) -> Maybe:
    if type(input) is not StandIn and not inplace:
        input, other = other, input
    pending = _if_fusible(input)
    if pending is None or pending.residual or more or options or other is input:
        return None
    if type(other) is StandIn:
        other = settle(other, "its output was added to another batch norm's")
    if not _is_like(other, pending.input.values) or (is_watched() and active_tracer()):
        return None
    if inplace and _must_stay(input, False):
        return None
    forward = pending.forward
    total = Pending(pending.call, pending.input, pending.context, forward, pending.outcome)
    forward.recipes.forget_if_written(other)
    total.residual = LazyCopy(other, forward.given)
    if pending.sources is not None:
        forward.recipes.release_behind(other)
        # A residual that outlives the forward, as an argument or a buffer does, may change unseen.
        if other.grad_fn is not None and is_copy_on_write(total.residual.values):
            total.sources = pending.sources[0], forward.recipes.source_of(other, total.residual)
    result = new_stand_in(other, pending.outcome.expected.activation)
    if is_grad_enabled():
        result = record_sum(input, other, [result])
        total.node = result.grad_fn
    if inplace:
        exchange(input, result)
        result = input
    return result.stand_for(total, pending.outcome.expected.activation)


def _is_like(other: Any, tensor: Tensor) -> bool:
    return (
        other is not None
        and are_plain([other])
        and other.layout is torch.strided
        and not (other.is_nested or other.is_neg())
        and (other.dtype, other.device) == (tensor.dtype, tensor.device)
        and (other.shape, other.stride()) == (tensor.shape, tensor.stride())
    )


def _leaky_relu(input: Any, negative_slope: Any = 0.01, inplace: bool = False) -> Maybe:
    if not (isinstance(negative_slope, int | float) and math.isfinite(negative_slope)):
        return None
    return _activate(Variant("leaky_relu", negative_slope), input, inplace)


def _hardtanh(input: Any, min_val: Any = -1, max_val: Any = 1, inplace: bool = False) -> Maybe:
    return _activate(Variant("relu6"), input, inplace) if (min_val, max_val) == (0, 6) else None


def _gelu(input: Any, approximate: str = "none", out: Maybe = None) -> Maybe:
    return _activate(Variant("gelu"), input) if approximate == "none" and out is None else None


# Each takes its key's arguments, and returns the result, or None if it can't be fused after all.
_FUSIBLE: dict[Any, Callable[..., Maybe]] = {
    **{f: partial(_activate, Variant(f.__name__)) for f in (F.relu6, F.silu, F.hardswish)},
    **dict.fromkeys((F.relu, torch.relu, Tensor.relu), partial(_activate, Variant("relu"))),
    **dict.fromkeys((torch.relu_, Tensor.relu_), partial(_activate, Variant("relu"), inplace=True)),
    F.hardtanh: _hardtanh,
    F.gelu: _gelu,
    F.leaky_relu: _leaky_relu,
    F.leaky_relu_: partial(_leaky_relu, inplace=True),
    **dict.fromkeys((torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__), _add),
    **dict.fromkeys((Tensor.add_, Tensor.__iadd__), partial(_add, inplace=True)),
}
_DETACH = torch.ops.aten.detach.default
_REFUSE_SUBCLASSES = {
    getattr(Tensor, name)
    for name in ("numpy", "tolist", "__array__", "__deepcopy__", "__reduce_ex__")
}
# These settle nothing. `device` does, since a checkpoint reads that before it saves its inputs.
_METADATA = {
    Tensor.size,
    Tensor.dim,
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "requires_grad")),
}
