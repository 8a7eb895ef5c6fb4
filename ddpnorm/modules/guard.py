"""Gives our guarantees to a forward that someone else wrote, by running it on private buffers."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.distributed import ProcessGroup
from torch.fx import Proxy

from .._compat.checkpoint import find_regions, may_be_in_checkpoint
from .._compat.dynamo import is_compiling_to_run
from .._compat.modes import (
    is_exporting,
    is_transforming,
    is_watched,
    without_dispatch_modes,
    without_function_modes,
)
from .._compat.module import own_buffers, set_buffers
from .._compat.tensor import version
from ..distributed.sync_batch_norm import sync_group_of
from ..distributed.sync_layers import UNKNOWN
from ..ops.checkpoint import TapeEntry, is_replayed, mark_replayed, new_key, record_or_replay
from ..ops.compile import copies_of, is_replayable, publish_copy
from ..ops.functional import BatchNormArguments, Redirect, functional_batch_norm
from .norm_base import NormBase, is_traced_root, record_call

NamedBuffers = dict[str, Any]


class Guard:
    """Runs one module's forward on private buffers, with our `batch_norm` in place of torch's.

    A converted batch norm has a `sync` and a `process_group` of its own, which count instead.
    """

    sync = False
    process_group: ProcessGroup | None = None
    _identity = UNKNOWN
    _identity_tensor: Tensor | None = None

    def __init__(self, redirects: bool) -> None:
        self.redirects = redirects
        self._buffers_key, self._calls_key = new_key(), new_key()

    def __deepcopy__(self, memo: dict[int, Any]) -> Guard:
        clone = copy.copy(self)  # a group can be shared, but not copied
        clone._buffers_key, clone._calls_key = new_key(), new_key()
        return clone

    def run(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if args and isinstance(args[0], Proxy):
            if is_traced_root(module, args[0]) and not own_buffers(module):
                return forward(module, *args, **kwargs)
            return record_call(module, *args, **kwargs)

        def redirected() -> Any:
            depth = _checkpoints_around()
            with Redirect(lambda arguments: self._batch_norm(module, depth, arguments)):
                if is_compiling() and isinstance(module, NormBase):
                    return _without_key(module, forward, args, kwargs)
                return forward(module, *args, **kwargs)

        return _on_private_buffers(module, self._buffers_key, redirected)

    def _batch_norm(self, module: nn.Module, depth: int, arguments: BatchNormArguments) -> Tensor:
        if not self.redirects:
            return F.batch_norm(*arguments)
        settings = module if isinstance(module, NormBase) else self
        group = None
        if settings.sync and module.training and arguments.training:
            group = sync_group_of(settings, self._calls_key)
        if is_compiling():  # where the module's own buffers are private copies already
            is_own = any(arguments.running_mean is b for b in own_buffers(module).values())
            return functional_batch_norm(arguments, group, None if is_own else self._calls_key)
        if _checkpoints_around() == depth:
            return functional_batch_norm(arguments, group, self._calls_key)

        # That checkpoint's recomputation will call torch's function, so its first run must too.
        if group is not None:
            raise NotImplementedError(
                f"{type(module).__name__} calls F.batch_norm in a checkpoint of its own, where it "
                "can't be synchronized. Call ddpnorm.functional.batch_norm there, or protect the "
                "module that is checkpointed."
            )
        return F.batch_norm(*arguments)


def _without_key(layer: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `forward` with the key hidden, so that ours makes no copies of a graph's copies."""
    key, layer._key = layer._key, None
    try:
        return forward(layer, *args, **kwargs)
    finally:
        layer._key = key


def _checkpoints_around() -> int:
    return len(find_regions().recording) if not is_compiling() and may_be_in_checkpoint() else 0


def _on_private_buffers(module: nn.Module, key: Tensor, forward: Callable[[], Any]) -> Any:
    """Return `forward()`, which may do anything to the buffers of `module`."""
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
    if not is_replay or any(map(is_replayed, real.values())):
        with _unseen(), torch.no_grad():
            _publish(real, given, private, versions)
    return output


@contextlib.contextmanager
def _unseen() -> Iterator[None]:
    """Hide work from selective checkpointing, which expects the same operators in both runs."""
    with (
        without_function_modes(),
        without_dispatch_modes() if is_watched() else contextlib.nullcontext(),
    ):
        yield


def _state_for(real: NamedBuffers, training: bool, key: Tensor) -> tuple[NamedBuffers, bool | None]:
    """Return the buffers that this call is to see, and in a recomputation its first run's mode."""
    state = _state_among(real)
    if may_be_in_checkpoint():
        present = TapeEntry(training, list(state.values()), options=list(state))
        if first := record_or_replay(key, present, len(state)):
            others = {name: buffer for name, buffer in real.items() if name not in state}
            copies = _copies(dict(zip(first.options, first.buffers, strict=True)))
            mark_replayed(copies.values())
            return others | copies, first.training
    return real | (_copies(state) if torch.is_grad_enabled() else {}), None


def _state_among(buffers: NamedBuffers) -> NamedBuffers:
    return {name: b for name, b in buffers.items() if b is None or _is_state(b)}


def _is_state(buffer: Tensor) -> bool:
    """Return whether a copy can stand in for a buffer, and be written back."""
    is_lazy = isinstance(buffer, nn.UninitializedBuffer)
    if is_lazy or buffer.requires_grad or buffer.layout != torch.strided:
        return False
    return buffer.is_contiguous() or 0 not in buffer.stride()


def _copies(buffers: NamedBuffers) -> NamedBuffers:
    """Return copies of the buffers. One tensor under two names stays one."""
    distinct = {id(buffer): buffer for buffer in buffers.values() if buffer is not None}
    copies = {address: buffer.clone() for address, buffer in distinct.items()}
    return {name: copies.get(id(buffer)) for name, buffer in buffers.items()}


def _fits(buffer: Tensor | None, value: Tensor | None) -> bool:
    if buffer is None or value is None or not _is_state(buffer):
        return False
    return (buffer.shape, buffer.dtype, buffer.device) == (value.shape, value.dtype, value.device)


def _publish(
    real: NamedBuffers, given: NamedBuffers, private: NamedBuffers, versions: NamedBuffers
) -> None:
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
    buffers, replayable = own_buffers(module), is_replayable()
    state = _state_among(buffers)
    real = {name: buffer for name, buffer in state.items() if buffer is not None}
    if not real or not (replayable or torch.is_grad_enabled()):
        return forward()

    copies = copies_of(list(state.values()), key, len(state), module.training, replayable)
    for index, name in enumerate(real):
        buffers[name] = copies[index]
    try:
        output = forward()
        for name, buffer in real.items():
            value = buffers[name]
            if value is not None and _fits(buffer, value):
                publish_copy(buffer, value.detach(), replayable)
            else:
                real[name] = value
    finally:
        for name, buffer in real.items():
            buffers[name] = buffer
    return output
