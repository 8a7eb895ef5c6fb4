"""Makes a checkpoint's recomputation see the state that its first run saw, and change nothing.

In a first run, each call of a layer leaves on a tape what its result depends on. The tape hangs on
the checkpoint's region, so it is freed with the graph. A recomputation computes from the tape.
"""

from __future__ import annotations

import contextlib
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils.weak import WeakTensorKeyDictionary

from .._compat.autograd import NO_TASK, current_task, next_node_number, number_of
from .._compat.checkpoint import (
    Regions,
    find_regions,
    is_torch_checkpoint,
    may_be_in_checkpoint,
    regions_around,
    warn_if_checkpoints_are_hidden,
)
from .._compat.modes import is_watched, without_dispatch_modes
from .._compat.tensor import version, view_base
from ..backends.interface import Maybe
from ..distributed import backward_order
from ..distributed.sync_batch_norm import SyncGroup
from .memory import unseen
from .plan_cache import TRACED

Buffers = Sequence[Tensor | None]


class TapeEntry(NamedTuple):
    """All about one call that can change between a first run and its recomputation."""

    training: bool
    buffers: Buffers  # on the tape, None for each that the result doesn't depend on
    options: Any = None  # the operation's own, unless the call is compiled
    mode: str = TRACED
    is_compiled: bool = False
    # For a call in a `cached` block: returns the normalized weight, given the layer's own.
    cached_weight: Callable[[Tensor], Tensor] | None = None

    @property
    def first_buffer(self) -> Tensor | None:
        return self.buffers[0] if self.buffers else None


class _Tape:
    """What each layer's calls left in one checkpoint, by the `id` of the layer's key."""

    def __init__(self) -> None:
        self.keys: list[Tensor] = []  # holding them keeps their ids unique
        self.entries: defaultdict[int, list[TapeEntry]] = defaultdict(list)
        # By layer and width: what it has gathered from all ranks.
        self.gathered: defaultdict[tuple[int, int], list[Tensor]] = defaultdict(list)
        # By recomputation and layer: how many of those it has taken.
        self.positions: defaultdict[tuple[object, object], int] = defaultdict(int)

    def advance(self, run: object, layer: object) -> int:
        self.positions[run, layer] += 1
        return self.positions[run, layer] - 1


@dataclass
class _Unrecorded:
    """A layer's calls in what may be a checkpoint that can't be seen, such as one with no `ctx`."""

    first: tuple[object, ...]  # the first call's mode, and its buffers' versions
    last_eval: int = -1  # the next autograd node's number, at the latest call in eval mode


_unrecorded = WeakTensorKeyDictionary()


def new_key() -> Tensor:
    """Return what a layer is known by on tapes. As a tensor, it is data to a compiled graph."""
    return torch.zeros(1, device="cpu")


# The key of all calls that belong to no layer.
ANONYMOUS = new_key()


def record_or_replay(key: Tensor, present: TapeEntry, needed: int) -> TapeEntry | None:
    """Record a call with the checkpoints around it. In a recomputation, return its first run's.

    The call's result depends on only the first `needed` of its buffers.
    """
    if torch.is_inference_mode_enabled() and current_task() == NO_TASK:
        return None  # nothing will be recomputed
    warn_if_checkpoints_are_hidden()
    recording, replaying, run = find_regions()
    if replaying is not None:
        own = _key_in(replaying, key, present.first_buffer)
        entry = _adapted(_recall(replaying, run, own, present, needed), present)
        _load_into_replayed(present.buffers, entry.buffers)
    elif recording:
        entry = _with_copies(present, needed)
    else:
        _note_unrecorded(_key_in(None, key, present.first_buffer), present)
        return None
    record(recording, key, entry, present.first_buffer)  # one may start inside a recomputation
    return None if replaying is None else entry


def record(regions: Iterable[Any], key: Tensor, entry: TapeEntry, buffer: Maybe = None) -> None:
    for region in regions:
        tape, own = _tape(region), _key_in(region, key, buffer)
        tape.keys.append(own)
        tape.entries[id(own)].append(entry)


def replace_entries(region: Any, key: Tensor, entry: TapeEntry) -> None:
    entries = _tape(region).entries[id(key)]
    entries[:] = [entry] * len(entries)


def has_next_entry(regions: Regions, key: Tensor) -> bool:
    """In a recomputation, return whether the tape has another call of this layer."""
    tape = _tape(regions.replaying)
    return tape.positions[regions.run, id(key)] < len(tape.entries[id(key)])


def replay_if_cached(regions: Regions, key: Tensor) -> bool:
    """In a recomputation, pass over the layer's next entry if that is of a cached weight."""
    if regions.replaying is None:
        return False
    tape = _tape(regions.replaying)
    position = tape.positions[regions.run, id(key)]
    for entry in tape.entries[id(key)][position : position + 1]:
        if entry.cached_weight is not None:
            tape.advance(regions.run, id(key))
            record(regions.recording, key, entry)
            return True
    return False


def gather_once(group: SyncGroup, channels: int, make_record: Callable[[], Tensor]) -> Tensor:
    """Return every rank's record for a synchronized layer. A recomputation gets its first run's."""
    if not may_be_in_checkpoint():
        return group.gather(make_record())
    assert group.key is not None
    (recording, replaying, run), records = find_regions(), None
    if replaying is not None:
        tape = _tape(replaying)
        layer = id(_key_in(replaying, group.key, group.running_mean)), channels
        position, known = tape.advance(run, layer), tape.gathered[layer]
        records = known[position] if position < len(known) else None
    if records is None:
        with without_dispatch_modes():  # selective checkpointing expects the same operators twice
            records = group.gather(make_record())
    for region in recording:
        own = _key_in(region, group.key, group.running_mean)
        if own is not ANONYMOUS or is_torch_checkpoint(region):  # or else their order may vary
            _tape(region).keys.append(own)
            _tape(region).gathered[id(own), channels].append(records)
        if isinstance(region, BackwardCFunction):  # reentrant, so it runs the layer's backward
            backward_order.register(region, records)
    return records


def mark_replayed(copies: Iterable[Tensor | None]) -> None:
    """Note that these copies hold a first run's state, and last for one recomputation."""
    for buffer in copies:
        if buffer is not None:
            vars(buffer)["_ddpnorm_replayed"] = True


def _load_into_replayed(buffers: Buffers, values: Buffers) -> None:
    """Give such copies the values on the tape. Their snapshot may be from after the call."""
    for buffer, value in zip(buffers, values, strict=False):
        if buffer is not None and value is not None and is_replayed(buffer):
            with unseen():
                buffer.copy_(value)


def is_replayed(buffer: Tensor | None) -> bool:
    return hasattr(buffer, "_ddpnorm_replayed")


def is_recomputing() -> bool:
    return regions_around().replaying is not None


def copy_buffers(buffers: Buffers, needed: int) -> Buffers:
    """Return copies of the first `needed`, and None for the rest."""
    copies: list[Maybe] = [None] * len(buffers)
    if needed:
        # Selective checkpointing expects the same operators in both runs.
        with without_dispatch_modes() if is_watched() else contextlib.nullcontext():
            for index, buffer in enumerate(buffers[:needed]):
                if buffer is not None:
                    copies[index] = (buffer.detach() if buffer.requires_grad else buffer).clone()
    return copies


def _recall(region: Any, run: object, key: Tensor, present: TapeEntry, needed: int) -> TapeEntry:
    tape, name = _tape(region), type(region).__name__
    entries, position = tape.entries[id(key)], tape.advance(run, id(key))
    if position < len(entries):
        if position == 0 and len(entries) > 1 and _order_matters(entries, region):
            warnings.warn(
                f"{name} recomputes a ddpnorm layer that its forward called {len(entries)} times. "
                "The gradient is exact only if it repeats those calls in the same order.",
                stacklevel=2,
            )
        return entries[position]

    # A call that changed nothing stands for any number of them.
    if entries and not any(entry.training for entry in entries):
        return entries[-1]
    unrecorded = _unrecorded.get(key) or _Unrecorded(_summary(present))
    if not entries and not present.training and unrecorded.first == _summary(present):
        return _with_copies(present, needed)
    problem = (
        f"a ddpnorm layer was called in the backward of {name}, which has no record of such a "
        "call in its forward. torch.utils.checkpoint keeps one, if both runs call the same layers."
    )
    is_node = isinstance(region, BackwardCFunction)
    if needed or (is_node and unrecorded.last_eval > number_of(region)):
        raise RuntimeError(f"{problem} The layer's state or mode may have changed since.")
    warnings.warn(f"{problem} Assuming that it was in training mode then too.", stacklevel=2)
    return _with_copies(present, needed)


def _adapted(first: TapeEntry, present: TapeEntry) -> TapeEntry:
    """Fit a first run's entry to its recomputation, when either of the two is compiled."""
    if not (first.is_compiled or present.is_compiled):
        return first
    if first.training != present.training:
        raise RuntimeError(
            "train() or eval() was called between a compiled forward and its recomputation"
        )
    return present._replace(buffers=first.buffers)


def _key_in(region: Any, key: Tensor, buffer: Maybe) -> Tensor:
    """Return a call's key. Outside torch's checkpoint, buffers tell anonymous calls apart."""
    if key is not ANONYMOUS or buffer is None:
        return key
    if region is not None and is_torch_checkpoint(region):
        return key
    return buffer if (base := view_base(buffer)) is None else base


def _order_matters(entries: list[TapeEntry], region: Any) -> bool:
    """Return whether calls that computed different functions may be replayed in another order."""
    reads_state = any(buffer is not None for entry in entries for buffer in entry.buffers)
    return reads_state and any(e.training for e in entries) and not is_torch_checkpoint(region)


def _note_unrecorded(key: Tensor, present: TapeEntry) -> None:
    if key not in _unrecorded:
        _unrecorded[key] = _Unrecorded(_summary(present))
    if not present.training:
        _unrecorded[key].last_eval = next_node_number()


def _tape(region: Any) -> _Tape:
    return region.__dict__.get("_ddpnorm") or region.__dict__.setdefault("_ddpnorm", _Tape())


def _with_copies(entry: TapeEntry, needed: int) -> TapeEntry:
    copies = copy_buffers(entry.buffers, needed)
    return TapeEntry(entry.training, copies, entry.options, entry.mode, entry.is_compiled)


def _summary(entry: TapeEntry) -> tuple[object, ...]:
    return entry.training, *(version(buffer) for buffer in entry.buffers if buffer is not None)
