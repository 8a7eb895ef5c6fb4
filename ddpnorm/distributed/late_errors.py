"""Errors that a kernel finds. On a GPU they are raised once the host can read without waiting."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .._compat.tensors import current_stream
from .._compat.tracers import without_dispatch_modes

# Gives the message for the index of a flag that is set.
Describe = Callable[[int], str]

# A batch is read when the next is full. No host gets that far ahead of its GPU, and counting calls
# makes every rank raise at the same one.
_BATCH = 128


def is_free_to_read(device: torch.device) -> bool:
    """Return whether the host can read a tensor there without waiting for all that it queued."""
    return device.type == "cpu"


def raise_if_any(flags: Tensor, describe: Describe, group: ProcessGroup) -> None:
    """Raise if a flag is set, in this call or a later one. All ranks of `group` must call it."""
    if is_free_to_read(flags.device):
        if any(values := flags.tolist()):
            raise RuntimeError(describe(values.index(1)))
    elif not (flags.is_cuda and torch.cuda.is_current_stream_capturing()):
        stream = current_stream(flags.get_device()) if flags.is_cuda else 0
        _queues[group.group_name, flags.device, stream].add(flags, describe)


class _Batch(NamedTuple):
    flags: Tensor  # on the host, once `arrival` has happened
    arrival: torch.Event | None
    descriptions: list[Describe]


class LateErrors:
    """The flags of one group's calls on one stream, whichever thread made them."""

    def __init__(self) -> None:
        self._flags: list[Tensor] = []
        self._descriptions: list[Describe] = []
        self._sent: _Batch | None = None

    def add(self, flags: Tensor, describe: Describe) -> None:
        self._flags.append(flags)
        self._descriptions.append(describe)
        if len(self._flags) == _BATCH:
            with without_dispatch_modes():  # selective checkpointing expects each operator twice
                self._send_and_read(flags.device)

    def _send_and_read(self, device: torch.device) -> None:
        """Start copying this batch to the host, and read the one before it."""
        batch = torch.stack(self._flags)
        on_host, arrival = batch.to("cpu", non_blocking=True), None
        if device.type != "cpu":
            arrival = torch.get_device_module(device).current_stream(device).record_event()
        earlier, self._sent = self._sent, _Batch(on_host, arrival, self._descriptions)
        self._flags, self._descriptions = [], []
        if earlier is None:
            return
        if earlier.arrival is not None:
            earlier.arrival.synchronize()
        if found := earlier.flags.nonzero().tolist():
            self._sent = None
            call, flag = found[0]
            raise RuntimeError(f"In an earlier call, {earlier.descriptions[call](flag)}")


_queues: defaultdict[tuple[str, torch.device, int], LateErrors] = defaultdict(LateErrors)
