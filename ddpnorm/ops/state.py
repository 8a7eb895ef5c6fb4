"""A call in a compiled graph, in a checkpoint or under a tracer: which state it sees, and how."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_compiling

from .._compat.checkpoints import may_be_in_checkpoint
from .._compat.compiler import is_compiling_to_run
from .._compat.tracers import is_watched, without_function_modes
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


def call(op: Op, tensors: Tensors, options: Any, key: Tensor | None, needed: int) -> Tensor:
    """`op`, whose result may depend on only the first `needed` of its buffers.

    `key` is the layer's, from new_key(). With none, the buffers are no layer's state.
    """
    arguments, buffers = tensors[: op.first_buffer], tensors[op.first_buffer :]
    if key is not None and is_compiling_to_run():
        return compiled.call(op.traced, arguments, buffers, options, key, needed)
    if key is not None and not is_compiling() and may_be_in_checkpoint():
        return replay.call(partial(_run, op), arguments, buffers, options, key, needed)
    return _run(op, tensors, options, settings.mode)


def _run(op: Op, tensors: Tensors, options: Any, mode: str) -> Tensor:
    if mode != TRACED and not is_watched():
        return op.planned(tensors, options, mode)
    if mode == TRACED or obstacle(tensors):
        return op.traced(tensors, options, mode)
    with without_function_modes():
        return op.planned(tensors, options, mode)
