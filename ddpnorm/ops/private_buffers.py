"""Runs code that we didn't write on private copies of a module's buffers, then publishes them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.checkpoints import may_be_in_checkpoint
from .._compat.compiler import is_compiling_to_run
from .._compat.ddp import own_buffers
from .._compat.layers import set_buffers
from .._compat.tensors import version
from .._compat.tracers import (
    is_exporting,
    is_transforming,
    is_watched,
    without_dispatch_modes,
    without_function_modes,
)
from . import compiled, replay

Buffers = dict[str, Any]


def call(module: nn.Module, key: Tensor, forward: Callable[[], Any]) -> Any:
    """`forward()`, which may do anything to the buffers of `module`."""
    if is_compiling_to_run():
        return _compiled(module, key, forward)
    if is_exporting(key) or is_transforming():  # these keep track of writes themselves
        return forward()

    real, training = own_buffers(module), module.training
    with _unseen():
        given, mode_then = _state_for(real, training, key)
        versions = {name: version(buffer) for name, buffer in real.items() if buffer is not None}
    is_replay, private = mode_then is not None, dict(given)
    set_buffers(module, private)
    if is_replay:
        vars(module)["training"] = mode_then
    try:
        output = forward()
    finally:
        set_buffers(module, real)
        if is_replay:
            vars(module)["training"] = training
    # A recomputation changes nothing, except the copies of a call that is around this one.
    if not is_replay or any(map(replay.is_replayed, real.values())):
        with _unseen(), torch.no_grad():
            _publish(real, given, private, versions)
    return output


@contextmanager
def _unseen() -> Iterator[None]:
    """Selective checkpointing expects the same operators in both runs."""
    with without_function_modes(), without_dispatch_modes() if is_watched() else nullcontext():
        yield


def _state_for(real: Buffers, training: bool, key: Tensor) -> tuple[Buffers, bool | None]:
    """The buffers that this call is to see. In a recomputation, also its first run's mode."""
    state = _state_among(real)
    if may_be_in_checkpoint():
        present = replay.State(list(state.values()), (training, list(state)), "")
        if recalled := replay.read(key, present, len(state), watched=False):
            training, names = recalled.options
            others = {name: buffer for name, buffer in real.items() if name not in state}
            copies = _copies(dict(zip(names, recalled.buffers, strict=True)))
            replay.mark_replayed(copies.values())
            return others | copies, training
    return real | (_copies(state) if torch.is_grad_enabled() else {}), None


def _state_among(buffers: Buffers) -> Buffers:
    return {name: b for name, b in buffers.items() if b is None or _is_state(b)}


def _is_state(buffer: Tensor) -> bool:
    """Whether a copy can stand in for it, and be written back."""
    is_lazy = isinstance(buffer, nn.UninitializedBuffer)
    if is_lazy or buffer.requires_grad or buffer.layout != torch.strided:
        return False
    return buffer.is_contiguous() or 0 not in buffer.stride()


def _copies(buffers: Buffers) -> Buffers:
    """One tensor under two names stays one."""
    distinct = {id(buffer): buffer for buffer in buffers.values() if buffer is not None}
    copies = {address: buffer.clone() for address, buffer in distinct.items()}
    return {name: copies.get(id(buffer)) for name, buffer in buffers.items()}


def _fits(buffer: Tensor | None, value: Tensor | None) -> bool:
    if buffer is None or value is None or not _is_state(buffer):
        return False
    return (buffer.shape, buffer.dtype, buffer.device) == (value.shape, value.dtype, value.device)


def _publish(real: Buffers, given: Buffers, private: Buffers, versions: Buffers) -> None:
    for name in real.keys() - private.keys():
        del real[name]
    for name, value in private.items():
        buffer: Any = real.setdefault(name, None)
        if value is buffer:
            continue
        if not _fits(buffer, value):
            real[name] = None if value is None else value.detach().clone()
        elif value is not given[name] or version(value):
            buffer.copy_(value)
        elif version(buffer) == versions[name]:
            # Only a write through `.data` can have changed it. Counting this as a write would fail
            # the backward of any other module that has read a constant buffer.
            buffer.data.copy_(value)


def _compiled(module: nn.Module, key: Tensor, forward: Callable[[], Any]) -> Any:
    buffers, replayable = own_buffers(module), compiled.is_replayable()
    state = _state_among(buffers)
    real = {name: buffer for name, buffer in state.items() if buffer is not None}
    if not real or not (replayable or torch.is_grad_enabled()):
        return forward()

    copies = compiled.copies_of(list(state.values()), key, len(state), module.training, replayable)
    for index, name in enumerate(real):
        buffers[name] = copies[index]
    try:
        output = forward()
        for name, buffer in real.items():
            value = buffers[name]
            if value is not None and _fits(buffer, value):
                compiled.publish(buffer, value.detach(), replayable)
            else:
                real[name] = value
    finally:
        for name, buffer in real.items():
            buffers[name] = buffer
    return output
