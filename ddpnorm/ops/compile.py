"""A layer's state in a compiled graph.

The compiler would rather read a buffer again in the backward than save what came from it, and by
then the buffer has changed. So the graph computes from copies that it is told to save.

A checkpoint around the graph runs all of it again. Dynamo makes a second graph for such calls, in
which Python operators take the copies from the checkpoint's tape, publish only once, and gather a
synchronized layer's moments only once.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from .._compat import dynamo
from .._compat.distributed import group_named
from .._compat.dynamo import will_be_run_again
from ..distributed.records import TAG_SIZE
from ..distributed.sync_batch_norm import SyncGroup, renumbered
from .checkpoint import Buffers, TapeEntry, gather_once, is_recomputing, record_or_replay


def run_on_copies(
    run: Callable[[Buffers], Tensor], buffers: Buffers, key: Tensor, training: bool, needed: int
) -> Tensor:
    """Return `run(buffers)`, with copies for those that it reads, which are then published."""
    replayable = is_replayable()
    to_copy = buffers if replayable else buffers[:needed]
    sources = [buffer for buffer in to_copy if buffer is not None]
    if not sources:
        return run(buffers)

    if replayable:  # the tape lists them as eager code does
        copies = list(_never_recomputed(_traced_read, key, needed, training, *to_copy))
    else:
        copies = opaque_copies(sources)
    unused = list(copies)
    output = run([unused.pop(0) if unused and b is not None else b for b in buffers])
    for index in range(len(sources) if training else 0):
        if replayable:
            _never_recomputed(_traced_write, sources[index], copies[index])
        else:
            sources[index].copy_(copies[index])
    return output


def is_replayable() -> bool:
    return dynamo.guard_in_checkpoint or will_be_run_again()


def opaque_copies(buffers: list[Tensor]) -> list[Tensor]:
    """Return copies that the backward can't make again from the buffers."""
    return list(_never_recomputed(_copy, *buffers))


def gather_in_graph(group: SyncGroup, record: Tensor) -> Tensor:
    """Return every rank's `record`, by a collective that no recomputation repeats.

    The layer's count of calls, or else an operator, gives each call a number of its own.
    """
    if group.calls is not None and not is_replayable():
        record = torch.cat([record[:-1], record[-1:] + group.calls.add_(1).to(record)])
        return _never_recomputed(lambda record: group.gather(record), record)
    ranks = group.process_group
    return _never_recomputed(
        _traced_gather, _TURN, group.key, record, ranks.size(), ranks.group_name
    )


def define_in_order(name: str, arguments: str, function: Callable[..., None]) -> Any:
    """Return a traceable function that has the graph call `function`, for its side effects."""
    _library.define(f"{name}(Tensor(a!) turn, {arguments}) -> ()", tags=_TAGS)
    _library.impl(name, lambda turn, *args: function(*args), "CompositeExplicitAutograd")
    torch.library.register_fake(f"ddpnorm::{name}", lambda *_: None, lib=_library)
    operator = getattr(torch.ops.ddpnorm, name)
    return lambda *args: operator(_TURN, *args)


def _copy(*buffers: Tensor) -> tuple[Tensor, ...]:
    """Copy buffers in a way that can't be optimized away, as a clone would be.

    Copies that all read the first buffer are made in one launch.
    """
    first = buffers[0]
    return tuple(
        [torch.where((first if b.shape == first.shape else b) == 0, b, b) for b in buffers]
    )


def _read(key: Tensor, buffers: Buffers, needed: int, training: bool) -> list[Tensor]:
    present = TapeEntry(training, buffers, is_compiled=True)
    first = record_or_replay(key, present, needed) or present
    pairs = zip(first.buffers, buffers, strict=True)
    return [(now if old is None else old).clone() for old, now in pairs if now is not None]


def _gather(turn: Tensor, key: Tensor, record: Tensor, ranks: int, group_name: str) -> Tensor:
    group = SyncGroup(group_named(group_name), key=key)
    return gather_once(group, (len(record) - TAG_SIZE) // 2, lambda: renumbered(record)).clone()


def _write(buffer: Tensor, value: Tensor) -> None:
    if not is_recomputing():
        buffer.copy_(value)


# Registered by hand: torch.library.custom_op() costs several times as much per call. A torch that
# lacks the tag keeps any graph with a CPU input, which `key` is, out of CUDA graphs.
_TAGS = (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else ()
_library = torch.library.Library("ddpnorm", "DEF")
_library.define(
    "read(Tensor key, Tensor?[] buffers, int needed, bool training) -> Tensor[]", tags=_TAGS
)
_library.define("write(Tensor(a!) buffer, Tensor value) -> ()", tags=_TAGS)
_library.define(
    "gather(Tensor(a!) turn, Tensor key, Tensor record, int ranks, str group_name) -> Tensor",
    tags=_TAGS,
)
_library.impl("gather", _gather, "CompositeExplicitAutograd")
_library.impl("read", _read, "CompositeExplicitAutograd")
_library.impl("write", _write, "CompositeExplicitAutograd")
# As Meta kernels these would get torch's rule that all arguments are on one device.
torch.library.register_fake(
    "ddpnorm::read",
    lambda key, buffers, *_: [torch.empty_like(b) for b in buffers if b is not None],
    lib=_library,
)
torch.library.register_fake(
    "ddpnorm::gather",
    lambda turn, key, record, ranks, _: record.new_empty(ranks, *record.shape),
    lib=_library,
)
_library.impl("write", lambda buffer, value: None, "Meta")


# Each `gather` claims to write this tensor, so that no compiler changes the order of two.
_TURN = torch.zeros(1, device="cpu")


def _traced_gather(*args: Any) -> Tensor:
    return torch.ops.ddpnorm.gather(*args)


def _traced_read(key: Tensor, needed: int, training: bool, *buffers: Any) -> tuple[Tensor, ...]:
    return tuple(torch.ops.ddpnorm.read(key, list(buffers), needed, training))


def _traced_write(buffer: Tensor, value: Tensor) -> tuple[()]:
    torch.ops.ddpnorm.write(buffer, value)
    return ()


def _never_recomputed(function: Any, *args: Any) -> Any:
    """Call `function` in an inner checkpoint, whose policy overrides any around it in the graph."""
    return checkpoint(function, *args, use_reentrant=False, context_fn=_save_everything)


def _save_everything() -> Any:
    return create_selective_checkpoint_contexts(_must_save, allow_cache_entry_mutation=True)


# AOTAutograd caches no graph with a policy unless the policy names itself.
_save_everything.cache_hash = "ddpnorm: save everything"  # type: ignore[attr-defined]


def _must_save(*args: Any, **kwargs: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE
