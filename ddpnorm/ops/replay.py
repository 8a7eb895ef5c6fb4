"""Makes a checkpoint's recomputation see the state that its first run saw, and change nothing.

In a first run, each call of a layer leaves a copy of its state on a tape. The tape hangs on the
checkpoint's own object, so it is freed with the graph. In a recomputation, the call gets a
throwaway copy from the tape in place of its buffers, and publishes into that.
"""

import functools
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._compat import checkpoints
from ..backends.selection import settings


class State(NamedTuple):
    """All that can change between a first run and its recomputation."""

    buffers: Sequence[Tensor | None]
    training: bool
    mode: str


class _Tape:
    def __init__(self) -> None:
        self.calls: defaultdict[int, list[State]] = defaultdict(list)
        self.replayed: Counter[tuple[object, int]] = Counter()


def new_key() -> Tensor:
    """A layer's identity on tapes. It is a tensor so that it reaches a compiled graph as data."""
    return torch.empty(1, device="cpu")


def read(key: Tensor, buffers: Sequence[Tensor | None], training: bool, write_only: bool) -> State:
    """The state for this call. `write_only` says that training doesn't compute from the buffers."""
    state = State(buffers, training, settings.mode)
    if not checkpoints.may_be_in_checkpoint():
        return state
    if not torch.is_inference_mode_enabled():  # which needs no backward, nor the wait for this
        _check_detection()
    recording, replaying, run = checkpoints.find_regions()
    if replaying is None and not recording:
        return state

    layer = key.data_ptr()
    if replaying is None:
        recorded = _copy(state)
    else:
        recorded = _replay(replaying, run, layer, state, write_only)
        state = _copy(recorded)
    for region in recording:  # also one that starts inside a recomputation
        _tape(region).calls[layer].append(recorded)
    return state


def is_recomputing() -> bool:
    return checkpoints.may_be_in_checkpoint() and checkpoints.find_regions().replaying is not None


def _replay(region: Any, run: object, layer: int, present: State, write_only: bool) -> State:
    tape = _tape(region)
    calls, position = tape.calls[layer], tape.replayed[run, layer]
    tape.replayed[run, layer] += 1
    name = type(region).__name__
    if position >= len(calls):
        problem = (
            f"a ddpnorm layer was called in the backward of {name}, which has no record of such a "
            "call in its forward. torch.utils.checkpoint keeps one, if both runs call the same "
            "layers."
        )
        if not (write_only and present.training):
            raise RuntimeError(f"{problem} The layer's state may have changed since.")
        warnings.warn(f"{problem} Assuming that it was in training mode then too.", stacklevel=2)
        return present
    if position == 0 and not checkpoints.is_torch_checkpoint(region) and _vary(calls, write_only):
        warnings.warn(
            f"{name} recomputes a ddpnorm layer that its forward called {len(calls)} times. "
            "The gradient is exact only if it repeats those calls in the same order.",
            stacklevel=2,
        )
    return calls[position]


def _vary(calls: list[State], write_only: bool) -> bool:
    """Whether the calls may have computed different functions."""
    training = [call.training for call in calls]
    return len(calls) > 1 and any(training) and not (write_only and all(training))


def _tape(region: Any) -> _Tape:
    return region.__dict__.get("_ddpnorm") or region.__dict__.setdefault("_ddpnorm", _Tape())


def _copy(state: State) -> State:
    with checkpoints.hidden_from_dispatch_modes():
        buffers = [None if buffer is None else buffer.detach().clone() for buffer in state.buffers]
    return State(buffers, state.training, state.mode)


@functools.cache
def _check_detection() -> None:
    """Warn, once, if this torch or Python hides its checkpoints from us."""
    # A new thread is outside the caller's checkpoints, hooks and modes.
    with ThreadPoolExecutor(1) as pool:
        failure = pool.submit(_probe).exception()
    if failure is not None:
        warnings.warn(
            f"ddpnorm can't follow activation checkpointing on torch {torch.__version__} with "
            f"Python {sys.version.split()[0]} ({failure!r}). Checkpointed layers will update "
            "their state twice, and their gradients may be wrong.",
            stacklevel=3,
        )


def _probe() -> None:
    seen = []

    def look(input: Tensor) -> Tensor:
        seen.append(checkpoints.may_be_in_checkpoint() and checkpoints.find_regions())
        return input * input

    for reentrant in (False, True):
        input = torch.ones((), device="cpu", requires_grad=True)
        checkpoint(look, input, use_reentrant=reentrant, preserve_rng_state=False).backward()
        first, again = seen[-2:]
        if not (first and again and first.recording == [again.replaying]):
            raise LookupError(f"use_reentrant={reentrant} went unnoticed")
