"""A call in a compiled graph, in a checkpoint or under a tracer: which state it sees, and how."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._compat.checkpoint import may_be_in_checkpoint
from .._compat.dynamo import is_compiling_to_run
from .._compat.modes import (
    active_tracer,
    is_profiling,
    is_watched,
    unobserved,
    without_function_modes,
)
from .._compat.tensor import UNPACKING_REMOVES_HOOKS, are_plain, off_the_leaf
from ..backends.interface import Maybe
from ..backends.selection import settings
from .checkpoint import Buffers, TapeEntry, copy_buffers, is_replayed, record_or_replay
from .compile import run_on_copies
from .plan_cache import TRACED


class Op(NamedTuple):
    """An operation. Both functions take `(tensors, options, mode)`, and update the buffers."""

    name: str  # for the profiler
    planned: Callable[[Any, Any, str], Tensor]
    traced: Callable[[Any, Any, str], Tensor]  # in torch's operators
    tensors: Callable[..., Any]  # the class of `tensors`
    arguments: int  # how many of its fields come before the buffers


def dispatch(op: Op, tensors: Any, options: Any, key: Maybe, training: bool, needed: int) -> Tensor:
    """Run `op`, whose result may depend on only the first `needed` of its buffers.

    `key` is the layer's, from new_key(). With None, the buffers are no layer's state.
    """
    mode, watched = settings.mode, is_watched()
    fields = (*tensors,)  # torch 2.6's Dynamo can't slice a named tuple
    arguments = fields[: op.arguments]
    buffers: Buffers = fields[op.arguments :]
    if watched and is_compiling():
        if key is None or not is_compiling_to_run():
            return op.traced(tensors, options, mode)

        def run(copies: Buffers) -> Tensor:
            return op.traced(op.tensors(*arguments, *copies), options, mode)

        return run_on_copies(run, buffers, key, training, needed)

    is_traced = watched and active_tracer() is not None
    if key is not None and may_be_in_checkpoint():
        # A subclass's backward() turns its overrides off, so a recomputation may get plain tensors.
        first_mode = TRACED if is_traced or not are_plain(tensors) else mode
        present = TapeEntry(training, buffers, options, first_mode)
        if UNPACKING_REMOVES_HOOKS:
            arguments = tuple(map(off_the_leaf, arguments))
            tensors = op.tensors(*arguments, *buffers)
        if first := record_or_replay(key, present, needed):
            if first.cached_weight is not None:
                return first.cached_weight(arguments[0])
            if not is_replayed(buffers[0]):  # or else their module may read what this call writes
                # In training it updates these, and it may be recomputed again.
                buffers = (
                    copy_buffers(first.buffers, len(buffers)) if first.training else first.buffers
                )
            tensors, options, mode = op.tensors(*arguments, *buffers), first.options, first.mode
            if is_traced and mode != TRACED:
                with unobserved():  # or it would save other tensors than its first run did
                    return _run(op, tensors, options, mode, watched, bool(active_tracer()))
    return _run(op, tensors, options, mode, watched, is_traced)


def _run(op: Op, tensors: Any, options: Any, mode: str, watched: bool, is_traced: bool) -> Tensor:
    if mode == TRACED or is_traced or (watched and not are_plain(tensors)):
        return op.traced(tensors, options, mode)
    if is_profiling():
        with without_function_modes(), torch.profiler.record_function(op.name):
            return op.planned(tensors, options, mode)
    if watched:
        with without_function_modes():
            return op.planned(tensors, options, mode)
    return op.planned(tensors, options, mode)
