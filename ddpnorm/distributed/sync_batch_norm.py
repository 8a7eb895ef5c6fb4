"""The collectives of a synchronized layer, and the errors for ranks that are out of step."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .._compat.distributed import assert_on_device
from .._compat.dynamo import is_compiling_to_run
from .._compat.tensor import is_readable
from . import backward_order, comm, join
from .comm import gather, group_to_sync
from .records import BACKWARD, FORWARD, TAG_SIZE, UNRELATED, Tag, compare_tags, tagged
from .sync_layers import UNKNOWN, identify_running_layers

# What a difference in each field of a Tag means.
_MISMATCHES = (
    "the ranks were at different points of a step, such as a forward and a backward",
    "another rank was in a different layer of the model",
    "the input requires grad on only some ranks, so only those would run its backward. Call "
    "requires_grad_() on the others' inputs",
    "another rank was in the backward of a different call",
)
_ADVICE = (
    "All ranks must run the same synchronized layers in the same order, forward and backward. To "
    "skip a layer on one rank, call it on an empty batch that stays in the graph: "
    "x + layer(x[:0]).sum(). If the graph spans devices, call backward() and autograd.grad() "
    "inside `with torch.autograd.set_multithreading_enabled(False):`"
)
_UNREAD_MISMATCH = f"the ranks are out of step in a synchronized layer. {_ADVICE}"

_proposals = itertools.cycle(range(1, UNRELATED))


class SyncGroup(NamedTuple):
    """The ranks that share a layer's batch, and what the layer is known by."""

    process_group: dist.ProcessGroup
    layer: int | Tensor = 0  # its number, or 0 if it has none
    path: str | None = None
    # These two tell the layer from others in a checkpoint. See ops/checkpoint.py.
    key: Tensor | None = None
    running_mean: Tensor | None = None
    checks_by_operator: bool = False  # in a graph whose compiler can't be given an assertion
    calls: Tensor | None = None  # in a compiled graph, the layer's count of them

    def forward_tag(self, input: Tensor, proposal: Tensor | None = None) -> Tag:
        requires_grad = 1 + int(input.requires_grad) if torch.is_grad_enabled() else 0
        call = next(_proposals) if proposal is None else proposal
        return Tag(FORWARD, self.layer, requires_grad, call)

    def gather(self, record: Tensor) -> Tensor:
        """Return every rank's `record`. That of a rank that has joined is all zeros."""
        if join.sessions:
            join.announce_layer(self.process_group, len(record))
        return gather(record, self.process_group)

    def check(self, verdict: Tensor) -> None:
        """Raise if the ranks' tags differed: at once on the CPU, and later on a GPU."""
        describe = partial(_describe, self.path)
        comm.raise_if_any(verdict[:TAG_SIZE], describe, self.process_group)

    def compare_and_check(self, records: Tensor, is_forward: bool) -> tuple[Tensor, Tensor]:
        """Do compare_tags() and check() in torch's operators, which a compiler can trace."""
        values, verdict = compare_tags(records, is_forward)
        if is_readable(verdict):
            self.check(verdict)
        elif self.checks_by_operator:
            values = torch.ops.ddpnorm.checked(values, verdict)
        else:
            assert_on_device(verdict[:TAG_SIZE].sum() == 0, _UNREAD_MISMATCH)
        return values, verdict


def renumbered(record: Tensor) -> Tensor:
    """Return a forward's record with this rank's next proposal for the call's number."""
    return F.pad(record[:-1], (0, 1), value=next(_proposals))


def sync_group_of(settings: Any, key: Tensor) -> SyncGroup | None:
    """Return the group of a layer or its guard, or None if this process is on its own."""
    ranks = group_to_sync(settings.process_group)
    if ranks is None:
        return None
    if is_compiling_to_run() or settings._identity == UNKNOWN:
        identify_running_layers()
    if is_compiling_to_run() and settings._layer_number is not None:
        return SyncGroup(ranks, settings._layer_number, None, key, calls=settings._compiled_calls)
    number, path = settings._identity
    return SyncGroup(ranks, number, path or None, key)


class SyncCall:
    """One call of a synchronized layer, as its backward knows it."""

    def __init__(self, group: SyncGroup, verdict: Tensor) -> None:
        """Take the call's number from the `verdict` of its forward."""
        self.group = group
        self._number = verdict[TAG_SIZE:]
        self._further_phases = itertools.count(BACKWARD + 1)

    def tag(self, phase: int = BACKWARD) -> Tag:
        return Tag(phase, self.group.layer, call=self._number)

    def gather(self, record: Tensor) -> Tensor:
        """Return every rank's `record`. Only the sum of the rows may be differentiated."""
        if torch.is_grad_enabled():
            return _GatherSums.apply(record, self, next(self._further_phases))
        return self.group.gather(record)

    def sum_over_ranks(self, sums: Tensor, phase: int = BACKWARD) -> Tensor:
        """Add up two values for each channel. The result is differentiable to any order."""
        records = self.gather(tagged(F.pad(sums, (0, 1)), self.tag(phase)))
        values, _ = self.group.compare_and_check(records, is_forward=False)
        return values[:, :-1].sum(0)


class _GatherSums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, record: Tensor, call: SyncCall, phase: int) -> Tensor:
        ctx.call, ctx.phase = call, phase
        backward_order.register(ctx, record)
        backward_order.restore_after_this_backward()
        return call.group.gather(record)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        sums = ctx.call.sum_over_ranks(grad[0, : -1 - TAG_SIZE], ctx.phase)  # all rows are equal
        return F.pad(sums, (0, 1 + TAG_SIZE)), None, None


def _checked(values: Tensor, verdict: Tensor) -> Tensor:
    if not verdict.is_cpu:
        assert_on_device(verdict[:TAG_SIZE].sum() == 0, _UNREAD_MISMATCH)
    elif verdict[:TAG_SIZE].any():
        raise RuntimeError(_UNREAD_MISMATCH)
    return values.clone(memory_format=torch.contiguous_format)


_library = torch.library.Library("ddpnorm", "FRAGMENT")
_library.define("checked(Tensor values, Tensor verdict) -> Tensor")
_library.impl("checked", _checked, "CompositeExplicitAutograd")
_library.impl("checked", lambda values, verdict: values.new_empty(values.shape), "Meta")


def _describe(path: str | None, field: int) -> str:
    layer = "a synchronized layer" if path is None else f"the synchronized layer {path!r}"
    return f"this rank was in {layer}, and {_MISMATCHES[field]}. {_ADVICE}"
