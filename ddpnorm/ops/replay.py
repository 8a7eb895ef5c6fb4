"""Makes a checkpoint's recomputation see the state that its first run saw, and change nothing.

In a first run, each call of a layer leaves on a tape what its result depends on. The tape hangs on
the checkpoint's own object, so it is freed with the graph. A recomputation computes from that.
"""

import contextlib
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .._compat import checkpoints
from .._compat.checkpoint_probe import warn_if_checkpoints_are_hidden
from .._compat.engine import NO_TASK, current_task
from .._compat.tensors import version
from .._compat.tracers import active_tracer, is_watched, unobserved, without_dispatch_modes
from ..backends.selection import settings
from .plans import TRACED

Buffers = Sequence[Tensor | None]

_AS_IT_IS = contextlib.nullcontext()


class State(NamedTuple):
    """All that can change between a first run and its recomputation."""

    buffers: Buffers  # None for each that the result doesn't depend on
    options: tuple[Any, ...]
    mode: str

    @property
    def training(self) -> bool:
        return bool(self.options[0])


class _Tape:
    """Each layer's calls, by the `id` of its key. Holding the keys keeps those unique."""

    def __init__(self) -> None:
        self.keys: list[Tensor] = []
        self.calls: defaultdict[int, list[State]] = defaultdict(list)
        self.replayed: Counter[tuple[object, int]] = Counter()


# Each layer's mode and versions when it first ran in what may be a checkpoint that can't be seen.
_unrecorded = WeakTensorKeyDictionary()


def new_key() -> Tensor:
    """A layer's identity on tapes. It is a tensor so that it reaches a compiled graph as data."""
    return torch.empty(1, device="cpu")


def call(
    run: Callable[[Any, Any, str], Tensor],
    arguments: Buffers,
    buffers: Buffers,
    options: Any,
    key: Tensor,
    needed: int,
) -> Tensor:
    recalled = read(key, buffers, needed, options)
    if recalled is None:
        return run((*arguments, *buffers), options, settings.mode)
    buffers, options, mode = recalled
    if options[0]:  # training updates these, and a retained graph is recomputed again
        buffers = _copy(buffers, len(buffers))
    if mode == TRACED or not _is_traced():
        return run((*arguments, *buffers), options, mode)
    with unobserved():  # or it would save other tensors than its first run did
        return run((*arguments, *buffers), options, mode)


def read(key: Tensor, buffers: Buffers, needed: int, options: Any) -> State | None:
    """Record this call with the checkpoints around it. In a recomputation, give its first run's."""
    if torch.is_inference_mode_enabled() and current_task() == NO_TASK:
        return None  # nothing will be recomputed
    warn_if_checkpoints_are_hidden()
    recording, replaying, run = checkpoints.find_regions()
    if replaying is not None:
        state = _recall(replaying, run, key, buffers, needed, options)
    elif recording:
        state = _present(buffers, needed, options)
    else:
        if key not in _unrecorded:
            _unrecorded[key] = _summary(buffers, options)
        return None
    for region in recording:  # also one that starts inside a recomputation
        tape = _tape(region)
        tape.keys.append(key)
        tape.calls[id(key)].append(state)
    return None if replaying is None else state


def is_recomputing() -> bool:
    return checkpoints.may_be_in_checkpoint() and checkpoints.find_regions().replaying is not None


def _recall(
    region: Any, run: object, key: Tensor, buffers: Buffers, needed: int, options: Any
) -> State:
    tape, layer = _tape(region), id(key)
    calls, position = tape.calls[layer], tape.replayed[run, layer]
    tape.replayed[run, layer] += 1
    name = type(region).__name__
    if position < len(calls):
        if position == 0 and not checkpoints.is_torch_checkpoint(region) and _vary(calls):
            warnings.warn(
                f"{name} recomputes a ddpnorm layer that its forward called {len(calls)} times. "
                "The gradient is exact only if it repeats those calls in the same order.",
                stacklevel=2,
            )
        return calls[position]

    # A call that changed nothing stands for any number of them.
    if calls and not any(call.training for call in calls):
        return calls[-1]
    summary = _summary(buffers, options)
    if not calls and not options[0] and _unrecorded.get(key, summary) == summary:
        return _present(buffers, needed, options)
    problem = (
        f"a ddpnorm layer was called in the backward of {name}, which has no record of such a "
        "call in its forward. torch.utils.checkpoint keeps one, if both runs call the same layers."
    )
    if needed:
        raise RuntimeError(f"{problem} The layer's state may have changed since.")
    warnings.warn(f"{problem} Assuming that it was in training mode then too.", stacklevel=2)
    return _present(buffers, needed, options)


def _vary(calls: list[State]) -> bool:
    """Whether the calls may have computed different functions."""
    reads_state = any(buffer is not None for call in calls for buffer in call.buffers)
    return len(calls) > 1 and reads_state and any(call.training for call in calls)


def _tape(region: Any) -> _Tape:
    return region.__dict__.get("_ddpnorm") or region.__dict__.setdefault("_ddpnorm", _Tape())


def _present(buffers: Buffers, needed: int, options: Any) -> State:
    return State(_copy(buffers, needed), options, TRACED if _is_traced() else settings.mode)


def _summary(buffers: Buffers, options: Any) -> tuple[object, ...]:
    return bool(options[0]), *(version(buffer) for buffer in buffers if buffer is not None)


def _copy(buffers: Buffers, needed: int) -> Buffers:
    copies: list[Tensor | None] = [None] * len(buffers)
    # Selective checkpointing counts operators, and expects the same ones in both runs.
    with without_dispatch_modes() if is_watched() else _AS_IT_IS:
        for index, buffer in enumerate(buffers[:needed]):
            if buffer is not None:
                copies[index] = (buffer.detach() if buffer.requires_grad else buffer).clone()
    return copies


def _is_traced() -> bool:
    return is_watched() and active_tracer() is not None
