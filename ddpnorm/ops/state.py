"""How a layer reads its buffers and publishes the next ones, eagerly and when compiled.

    state = read(key, buffers, training)
    ...compute, updating state.buffers in place...
    write(buffers, state)

Eagerly, `state.buffers` are the buffers themselves, except in a recomputation. In a compiled graph
they are copies, made and written back by two opaque operators. Those decide at run time whether a
checkpoint around the graph is recomputing it, and stop the compiler from rereading a buffer in
the backward.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from .._compat.tensors import is_compiling_to_run
from ..backends.selection import settings
from . import replay
from .replay import State


def read(
    key: Tensor, buffers: Sequence[Tensor | None], training: bool, write_only: bool = False
) -> State:
    if not torch.compiler.is_compiling():
        return replay.read(key, buffers, training, write_only)
    present = [buffer for buffer in buffers if buffer is not None]
    if present and is_compiling_to_run():
        copies = list(_never_recomputed(_traced_read, key, training, write_only, *present))
        buffers = [None if buffer is None else copies.pop(0) for buffer in buffers]
    return State(buffers, training, settings.mode)


def write(buffers: Sequence[Tensor | None], state: State) -> None:
    if state.training and is_compiling_to_run():
        for buffer, value in zip(buffers, state.buffers):  # noqa: B905, Dynamo in 2.6 lacks strict
            if buffer is not None:
                _never_recomputed(_traced_write, buffer, value)


def _read(key: Tensor, buffers: list[Tensor], training: bool, write_only: bool) -> list[Tensor]:
    state = replay.read(key, buffers, training, write_only)
    if state.training != training:
        raise RuntimeError(
            "train() or eval() was called between a compiled forward and its recomputation"
        )
    return [buffer.clone() for buffer in state.buffers if buffer is not None]


def _write(buffer: Tensor, value: Tensor) -> None:
    if not replay.is_recomputing():
        buffer.copy_(value)


# Registered by hand: torch.library.custom_op() costs several times as much per call.
_library = torch.library.Library("ddpnorm", "DEF")
_library.define("read(Tensor key, Tensor[] buffers, bool training, bool write_only) -> Tensor[]")
_library.define("write(Tensor(a!) buffer, Tensor value) -> ()")
_library.impl("read", _read, "CompositeExplicitAutograd")
_library.impl("write", _write, "CompositeExplicitAutograd")
_library.impl("read", lambda key, buffers, *_: [torch.empty_like(b) for b in buffers], "Meta")
_library.impl("write", lambda buffer, value: None, "Meta")


def _traced_read(
    key: Tensor, training: bool, write_only: bool, *buffers: Tensor
) -> tuple[Tensor, ...]:
    return tuple(torch.ops.ddpnorm.read(key, list(buffers), training, write_only))


def _traced_write(buffer: Tensor, value: Tensor) -> tuple[()]:
    torch.ops.ddpnorm.write(buffer, value)
    return ()


def _never_recomputed(function: Any, *args: Any) -> Any:
    """An inner checkpoint's policy overrides that of any checkpoint around it in the graph."""
    return checkpoint(function, *args, use_reentrant=False, context_fn=_save_everything)


def _save_everything() -> Any:
    return create_selective_checkpoint_contexts(_must_save, allow_cache_entry_mutation=True)


def _must_save(*args: Any, **kwargs: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE
