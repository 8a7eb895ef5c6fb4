"""Makes a checkpoint's recomputation see the state that its first run saw, and change nothing.

In a first run, each call of a layer leaves on a tape what its result depends on. The tape hangs on
the checkpoint's own object, so it is freed with the graph. A recomputation computes from that.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .._compat import checkpoints
from .._compat.checkpoint_probe import warn_if_checkpoints_are_hidden
from .._compat.ddp import view_base
from .._compat.engine import NO_TASK, current_task
from .._compat.tensors import version
from .._compat.tracers import without_dispatch_modes

Buffers = Sequence[Tensor | None]

# The mode of a call in a compiled graph. Of its options, only the first is known.
COMPILED = "compiled"


class State(NamedTuple):
    """All that can change between a first run and its recomputation."""

    buffers: Buffers  # None for each that the result doesn't depend on
    options: tuple[Any, ...]
    mode: str

    @property
    def training(self) -> bool:
        return bool(self.options[0])

    @property
    def first_buffer(self) -> Tensor | None:
        return self.buffers[0] if self.buffers else None


class _Tape:
    """Each layer's calls, by the `id` of its key. Holding the keys keeps those unique."""

    def __init__(self) -> None:
        self.keys: list[Tensor] = []
        self.calls: defaultdict[int, list[State]] = defaultdict(list)
        self.results: defaultdict[tuple[int, int], list[Tensor]] = defaultdict(list)  # of once()
        self.replayed: dict[tuple[object, object], int] = {}

    def advance(self, run: object, layer: object) -> int:
        """Return how often this recomputation has asked about the layer before."""
        position = self.replayed.get((run, layer), 0)
        self.replayed[run, layer] = position + 1
        return position


# Each layer's mode and versions when it first ran in what may be a checkpoint that can't be seen.
_unrecorded = WeakTensorKeyDictionary()


def new_key() -> Tensor:
    """A layer's identity on tapes. It is a tensor so that it reaches a compiled graph as data."""
    return torch.empty(1, device="cpu")


# The key of all calls that belong to no layer.
ANONYMOUS = new_key()


def read(key: Tensor, present: State, needed: int, watched: bool) -> State | None:
    """Record this call with the checkpoints around it. In a recomputation, give its first run's."""
    if torch.is_inference_mode_enabled() and current_task() == NO_TASK:
        return None  # nothing will be recomputed
    warn_if_checkpoints_are_hidden()
    recording, replaying, run = checkpoints.find_regions()
    if replaying is not None:
        own = _key_in(replaying, key, present.first_buffer)
        state = _adapted(_recall(replaying, run, own, present, needed), present)
    elif recording:
        state = _kept(present, needed, watched)
    else:
        if (key := _key_in(None, key, present.first_buffer)) not in _unrecorded:
            _unrecorded[key] = _summary(present)
        return None
    record(recording, key, state, present)  # also with one that starts inside a recomputation
    return None if replaying is None else state


def record(regions: Iterable[Any], key: Tensor, state: State, present: State) -> None:
    for region in regions:
        tape, own = _tape(region), _key_in(region, key, present.first_buffer)
        tape.keys.append(own)
        tape.calls[id(own)].append(state)


def once(
    regions: checkpoints.Regions,
    key: Tensor,
    buffer: Tensor | None,
    size: int,
    compute: Callable[[], Tensor],
) -> Tensor:
    """Return `compute()`, or in a recomputation what the same call's first run got from it.

    `buffer` is the call's first, and `size` is the same for all calls whose results are alike.
    """
    result = None
    if regions.replaying is not None:
        tape, layer = _tape(regions.replaying), (id(_key_in(regions.replaying, key, buffer)), size)
        position, results = tape.advance(regions.run, layer), tape.results[layer]
        result = results[position] if position < len(results) else None
    if result is None:
        result = compute()
    for region in regions.recording:
        own = _key_in(region, key, buffer)
        if own is not ANONYMOUS or checkpoints.is_torch_checkpoint(region):  # or order may vary
            _tape(region).keys.append(own)
            _tape(region).results[id(own), size].append(result)
    return result


def _adapted(first: State, present: State) -> State:
    """Fit a first run's state to its recomputation, when either of the two is compiled."""
    if COMPILED not in (first.mode, present.mode):
        return first
    if first.training != present.training:
        raise RuntimeError(
            "train() or eval() was called between a compiled forward and its recomputation"
        )
    return present._replace(buffers=first.buffers)


def _key_in(region: Any, key: Tensor, buffer: Tensor | None) -> Tensor:
    """Torch's checkpoint repeats calls in order. Elsewhere only their buffers tell them apart."""
    if key is not ANONYMOUS or (region is not None and checkpoints.is_torch_checkpoint(region)):
        return key
    if buffer is None:
        return key
    return buffer if (base := view_base(buffer)) is None else base


def mark_replayed(copies: Iterable[Tensor | None]) -> None:
    """These hold a first run's state already, and are thrown away after its recomputation."""
    for buffer in copies:
        if buffer is not None:
            vars(buffer)["_ddpnorm_replayed"] = True


def is_replayed(buffer: Tensor | None) -> bool:
    return hasattr(buffer, "_ddpnorm_replayed")


def is_recomputing() -> bool:
    return checkpoints.may_be_in_checkpoint() and checkpoints.find_regions().replaying is not None


def _recall(region: Any, run: object, key: Tensor, present: State, needed: int) -> State:
    tape = _tape(region)
    calls, position = tape.calls[id(key)], tape.advance(run, id(key))
    name = type(region).__name__
    if position < len(calls):
        if position == 0 and len(calls) > 1 and _vary(calls, region):
            warnings.warn(
                f"{name} recomputes a ddpnorm layer that its forward called {len(calls)} times. "
                "The gradient is exact only if it repeats those calls in the same order.",
                stacklevel=2,
            )
        return calls[position]

    # A call that changed nothing stands for any number of them.
    if calls and not any(call.training for call in calls):
        return calls[-1]
    summary = _summary(present)
    if not calls and not present.training and _unrecorded.get(key, summary) == summary:
        return _kept(present, needed, watched=True)
    problem = (
        f"a ddpnorm layer was called in the backward of {name}, which has no record of such a "
        "call in its forward. torch.utils.checkpoint keeps one, if both runs call the same layers."
    )
    if needed:
        raise RuntimeError(f"{problem} The layer's state may have changed since.")
    warnings.warn(f"{problem} Assuming that it was in training mode then too.", stacklevel=2)
    return _kept(present, needed, watched=True)


def _vary(calls: list[State], region: Any) -> bool:
    """Whether the calls may have computed different functions, and may be replayed in any order."""
    reads_state = any(buffer is not None for call in calls for buffer in call.buffers)
    changes = reads_state and any(call.training for call in calls)
    return changes and not checkpoints.is_torch_checkpoint(region)


def _tape(region: Any) -> _Tape:
    return region.__dict__.get("_ddpnorm") or region.__dict__.setdefault("_ddpnorm", _Tape())


def _kept(state: State, needed: int, watched: bool) -> State:
    return State(copy(state.buffers, needed, watched), state.options, state.mode)


def _summary(state: State) -> tuple[object, ...]:
    return state.training, *(version(buffer) for buffer in state.buffers if buffer is not None)


def copy(buffers: Buffers, needed: int, watched: bool) -> Buffers:
    """Copies of the first `needed`, and None for the rest."""
    if watched:  # selective checkpointing expects the same operators in both runs
        with without_dispatch_modes():
            return copy(buffers, needed, False)
    copies: list[Tensor | None] = [None] * len(buffers)
    for index, buffer in enumerate(buffers[:needed]):
        if buffer is not None:
            copies[index] = (buffer.detach() if buffer.requires_grad else buffer).clone()
    return copies
