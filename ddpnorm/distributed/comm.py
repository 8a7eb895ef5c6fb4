"""How ranks talk: their group, the all-gather that most of it is made of, and reading the result.

On a GPU, reading a tensor makes the host wait. So there, a kernel's errors are raised later.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._compat.distributed import all_gather_flat
from .._compat.modes import without_dispatch_modes
from .._compat.tensor import current_stream, is_capturing


def group_to_sync(process_group: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    """Return the group to talk to, or None when this process is on its own."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    group = dist.group.WORLD if process_group is None else process_group
    size = dist.get_world_size(group)
    if size < 0:
        raise ValueError(f"expected a process_group that includes this rank, {dist.get_rank()}")
    return group if size > 1 else None


def gather(record: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Return every rank's 1-D `record`, as rows in rank order.

    Unlike an all-reduce, this leaves the order of additions to us, so all ranks get the same bits.
    """
    ranks = dist.get_world_size(group)
    return all_gather_flat(record, ranks, group).view(ranks, -1)


def gather_all(flats: list[Tensor], group: dist.ProcessGroup) -> list[Tensor]:
    """Return what gather() would for each of these, whatever their dtypes, in one collective."""
    rows = gather(torch.cat([flat.view(torch.uint8) for flat in flats]), group)
    pieces = zip(rows.split([flat.nbytes for flat in flats], dim=1), flats, strict=True)
    return [piece.contiguous().view(flat.dtype) for piece, flat in pieces]


def count_ranks(flags: list[bool], group: dist.ProcessGroup, device: torch.device) -> list[int]:
    """Return, for each flag, on how many ranks it is set."""
    counts = torch.tensor(flags, dtype=torch.int32, device=device)
    if flags:
        dist.all_reduce(counts, group=group)
    return counts.tolist()


def message_device(tensors: Iterable[Tensor], group: dist.ProcessGroup) -> torch.device:
    """Return a device from which `group` can send messages about these tensors."""
    # Such as "cpu:gloo,cuda:nccl". get_backend() only repeats what init_process_group was given.
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    for tensor in tensors:
        if not tensor.is_cpu and tensor.device.type in kinds:
            return tensor.device
    if "cpu" in kinds:
        return torch.device("cpu")
    if group.bound_device_id is not None:  # the `device_id` of init_process_group
        return group.bound_device_id
    return torch.device(kinds[0], torch.get_device_module(kinds[0]).current_device())


def gather_json(message: Any, group: dist.ProcessGroup, device: torch.device) -> list[Any]:
    """Return every rank's `message`. `all_gather_object` needs NumPy, and ignores `device`."""
    text = json.dumps(message).encode()
    longest = int(gather(torch.tensor([len(text)], device=device), group).max())
    padded = torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8)
    return [json.loads(bytes(row)) for row in gather(padded.to(device), group).tolist()]


# Gives the message for the index of a flag that is set.
Describe = Callable[[int], str]

# A batch is read when the next is full. No host gets that far ahead of its GPU, and counting calls
# makes every rank raise at the same one.
_BATCH = 128


def is_free_to_read(device: torch.device) -> bool:
    """Return whether the host can read a tensor there without waiting for all that it queued."""
    return device.type == "cpu"


def raise_if_any(flags: Tensor, describe: Describe, group: dist.ProcessGroup) -> None:
    """Raise if a flag is set, in this call or a later one. All ranks of `group` must call it."""
    if is_free_to_read(flags.device):
        if any(values := flags.tolist()):
            raise RuntimeError(describe(values.index(1)))
    elif not is_capturing(flags):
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
