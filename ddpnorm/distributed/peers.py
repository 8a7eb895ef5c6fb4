"""What a synchronised layer says to the other ranks, and the check that they are the same layer."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._compat.checkpoints import may_be_in_checkpoint
from .._compat.tensors import first_unusual
from .._compat.tracers import without_dispatch_modes
from . import joining
from .collectives import gather, group_to_sync
from .late_errors import LateErrors
from .synchronised import settings_of

# A number that all ranks share, and the layer's path. Numbers are close only within one model, and
# only close ones are compared, so ranks whose models differ raise no false alarm.
Identity = tuple[int, str]
UNKNOWN: Identity = (0, "")
_CLOSE = 1 << 20

_late_errors = LateErrors()


def identify_layers(model: nn.Module) -> None:
    layers = {
        path.replace("_orig_mod.", ""): settings
        for path, module in model.named_modules()
        if (settings := settings_of(module)) is not None
    }
    first = (1 + zlib.crc32(repr(list(layers)).encode()) % _CLOSE) * 4 * _CLOSE
    for number, (path, layer) in enumerate(layers.items(), first):
        vars(layer)["_identity"] = (number, path)


class Peers:
    """The ranks that share one call's batch.

    A checkpoint's tape keeps this object, so a recomputation finds the moments already gathered.
    """

    def __init__(self, group: dist.ProcessGroup, identity: Identity) -> None:
        self.group = group
        self._identity = identity
        self._moments: Tensor | None = None

    def recall_or_gather(self, find: Callable[[Any], Tensor], tensors: Any) -> Tensor:
        """A row of moments for each rank, where `find(tensors)` gives this rank's."""
        if self._moments is None:
            self._moments = self._gather(find(tensors))
        return self._moments

    def gather_while_traced(self, moments: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or first_unusual([moments]):
            return gather_records(torch.cat([moments, moments.new_zeros(1)]), self.group)[:, :-1]
        if not may_be_in_checkpoint():
            return self._gather(moments)
        with without_dispatch_modes():  # Selective checkpointing expects the same operators twice.
            return self.recall_or_gather(lambda own: own, moments)

    def _gather(self, moments: Tensor) -> Tensor:
        number, path = self._identity
        rows = gather_records(torch.cat([moments, moments.new_full((1,), number)]), self.group)
        moments, numbers = rows[:, :-1], rows[:, -1:]
        if not number:
            return moments.contiguous()
        if is_free_to_read(rows.device):
            found = sorted({int(number) for (number,) in numbers.tolist()})
            if any(b - a < _CLOSE for a, b in itertools.pairwise(found)):
                raise RuntimeError(_describe_mismatch(path))
            return moments.contiguous()
        gaps = (numbers - number).abs_()
        differs = (gaps > 0).logical_and_(gaps < _CLOSE)
        _late_errors.raise_later_if(differs, _describe_mismatch(path))
        # Statistics that aren't finite are not published.
        return moments.masked_fill(differs, torch.nan)


def peers_in(process_group: dist.ProcessGroup | None, identity: Identity) -> Peers | None:
    """None when this process is on its own."""
    group = group_to_sync(process_group)
    return None if group is None else Peers(group, identity)


def _describe_mismatch(path: str) -> str:
    return (
        f"this rank called the synchronised layer {path!r} while another rank called a different "
        "layer of the model. All ranks must call the same synchronised layers in the same order."
    )


def is_free_to_read(device: torch.device) -> bool:
    """Elsewhere, reading a tensor makes the host wait for all that it has queued."""
    return device.type == "cpu"


def gather_records(record: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Every rank's `record`, where that of a rank that has joined is all zeros."""
    if joining.sessions:
        joining.announce_layer(group, len(record))
    return gather(record, group)


def sum_over_ranks(record: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """The sum of every rank's `record`, differentiable to any order."""
    return record if group is None else _SumOverRanks.apply(record, group)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, record: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return gather_records(record.contiguous(), group).sum(0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return sum_over_ranks(grad, ctx.group), None
