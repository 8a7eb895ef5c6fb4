"""Runs the methods of a protected module, which someone else wrote.

A method runs as it was written, on the module's real state. Around it:

- `methods` intercepts each call.
- `mode` gives autograd a copy of any state that an operator may save.
  `saved_state` makes up for what it can't see.
- `replay` takes a snapshot in a checkpoint's first run, and recomputes on copies of that.
  `opaque` does so for each call, in a hand-written checkpoint.
  `attributes` adds what a checkpoint could read unnoticed.
- `late_writes`, `lost_gradients` and `stale_reads` raise where that can't be exact.
- `compiled` does the work of `mode` and `replay` for a compiled graph, in which no mode runs.
"""

from __future__ import annotations

import copy
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from ...distributed.sync_layers import UNKNOWN
from ...ops.checkpoint import new_key


class Guard:
    """A protected module's settings. A converted batch norm has its own `sync` and group."""

    sync = False
    process_group: ProcessGroup | None = None
    warned_of: frozenset[str] = frozenset()  # state that stays local in spite of `sync`
    _identity = UNKNOWN
    _layer_number: Tensor | None = None

    def __init__(self, redirects: bool) -> None:
        """`redirects` says whether the module's `F.batch_norm` runs on our kernels."""
        self.redirects = redirects
        self._buffers_key, self._calls_key = new_key(), new_key()

    def __deepcopy__(self, memo: dict[int, Any]) -> Guard:
        clone = copy.copy(self)  # a group can be shared, but not copied
        clone._buffers_key, clone._calls_key = new_key(), new_key()
        return clone
