"""Protects state that autograd has saved itself, where the mode had no chance to pass a copy.

No mode sees what an autograd Function, a custom operator or TorchScript saves. So afterwards, hooks
go on each such saved tensor.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ..._compat.autograd import function_slots, nodes_behind, saved_slots
from ..._compat.tensor import version
from ...ops.memory import plain_address, shared_copy, unseen, watch

# Gives the tensor of the state whose memory its argument shares, or None.
OwnerOf = Callable[[Tensor], Tensor | None]


def keep_saved_in_graph(outputs: Iterable[Tensor], first_node: int, owner_of: OwnerOf) -> None:
    """Protect the state that the nodes behind `outputs` have saved, back to this number."""
    for node in nodes_behind(outputs, first_node):
        slots = function_slots if isinstance(node, BackwardCFunction) else saved_slots
        keep_saved(slots(node), owner_of)


def keep_saved(slots: Iterable[tuple[Tensor, Any]], owner_of: OwnerOf) -> None:
    for tensor, slot in slots:
        if (owner := owner_of(tensor)) is not None:
            _keep(tensor, owner, slot)


@unseen()
def _keep(tensor: Tensor, owner: Tensor, slot: Any) -> None:
    """Make a SavedTensor unpack as it is now. While unchanged, it is the tensor itself."""

    def marks() -> tuple[int | None, ...]:
        return version(tensor), version(owner), plain_address(tensor)  # `.data` counts by itself

    def unpack(kept: tuple[Tensor, Tensor]) -> Tensor:
        return kept[memory.copy is not None or marks() != old]

    memory, copy, old = watch(tensor), shared_copy(tensor), marks()
    with contextlib.suppress(RuntimeError):  # it has hooks already
        slot.register_hooks(lambda _: (tensor, copy), unpack)
