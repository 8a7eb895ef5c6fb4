"""A call in a compiled graph, in a checkpoint or under a tracer: which state it sees, and how."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_compiling

from .._compat.checkpoints import may_be_in_checkpoint
from .._compat.compiler import is_compiling_to_run
from .._compat.tensors import UNPACKING_REMOVES_HOOKS, off_the_leaf
from .._compat.tracers import active_tracer, unobserved, without_function_modes
from ..backends.selection import settings
from . import compiled, replay
from .plans import TRACED, Tensors, obstacle

Run = Callable[[Any, Any, str], Tensor]


class Op(NamedTuple):
    """Both functions take `(tensors, options, mode)`, and update the buffers in place.

    The buffers come last among the tensors. The first option is true if the call is training.
    """

    planned: Run
    traced: Run
    first_buffer: int


def call(
    op: Op, tensors: Tensors, options: Any, key: Tensor | None, needed: int, watched: bool
) -> Tensor:
    """`op`, whose result may depend on only the first `needed` of its buffers.

    `key` is the layer's, from new_key(). With none, the buffers are no layer's state. `watched` is
    what is_watched() says.
    """
    first, mode = op.first_buffer, settings.mode
    if watched and is_compiling():
        if key is None or not is_compiling_to_run():
            return op.traced(tensors, options, mode)
        return compiled.call(op.traced, tensors[:first], tensors[first:], options, key, needed)

    is_traced = watched and active_tracer() is not None
    if key is not None and may_be_in_checkpoint():
        if UNPACKING_REMOVES_HOOKS:
            tensors = (*map(off_the_leaf, tensors[:first]), *tensors[first:])
        present = replay.State(tensors[first:], options, TRACED if is_traced else mode)
        if recalled := replay.read(key, present, needed, watched):
            buffers, options, mode = recalled
            if replay.is_replayed(tensors[first]):  # their module may read what this call writes
                buffers = tensors[first:]
            elif options[0]:  # it updates these, and may be recomputed again
                buffers = replay.copy(buffers, len(buffers), watched)
            tensors = (*tensors[:first], *buffers)
            if is_traced and mode != TRACED:
                with unobserved():  # or it would save other tensors than its first run did
                    return _watched(op, tensors, options, mode)
    if watched or mode == TRACED:
        return _watched(op, tensors, options, mode)
    return op.planned(tensors, options, mode)


def _watched(op: Op, tensors: Tensors, options: Any, mode: str) -> Tensor:
    if mode != TRACED and not active_tracer():
        with without_function_modes():
            if not obstacle(tensors):
                return op.planned(tensors, options, mode)
    return op.traced(tensors, options, mode)
