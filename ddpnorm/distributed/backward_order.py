"""Keeps a backward's collectives in one order on every rank: the reverse of their forwards'.

Of the nodes that are ready, the autograd engine runs the one with the highest sequence number. In
a graph that one thread made, that is the newest. But each thread counts those numbers by itself,
and on a GPU `create_graph=True` makes its nodes on the device's thread. Two rules put that right.

1. The device's count is kept ahead of the nodes that make collectives. Whatever the device adds to
   the graph then runs before those, and so can't hold a newer one back while an older one runs.
2. After a backward that has itself made such nodes, all of them are renumbered 0, 1, 2... from the
   oldest on, and no node that leads to them has a number that low. One of them then runs only when
   no other kind is ready. By then the newest of them is ready, and so it goes first.

The second rule would do for any graph, but the engine's own order needs less memory: it finishes
one checkpoint before it recomputes the next.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections import deque
from typing import Any

import torch
from torch import Tensor

from .._compat.autograd import (
    NO_TASK,
    current_task,
    next_node_number,
    renumber_when_task_ends,
    skip_node_numbers,
)
from .._compat.modes import unobserved, without_function_modes
from .._compat.tensor import has_values, is_capturing

# Sequence numbers below this are kept free. It is also how many of the latest nodes are renumbered.
_RESERVED = 4096
_LEAD = 4096  # how far a device's count is moved ahead, so that this is seldom needed

_nodes: deque[weakref.ref[Any]] = deque(maxlen=_RESERVED)
_renumbering_task = NO_TASK
# By device, and whether autograd is multithreaded: a number that its thread has reached.
_reached: dict[tuple[torch.device, bool], float] = {}


def register(node: Any, tensor: Tensor) -> None:
    """Note a new node whose backward makes a collective, on the device of `tensor`."""
    if not has_values(tensor):  # a compiler's node, which will never run on a device
        return
    _nodes.append(weakref.ref(node))
    skip_node_numbers(_RESERVED)
    keep_device_ahead(tensor)


def keep_device_ahead(tensor: Tensor) -> None:
    """In a forward, see that the count of this tensor's device is ahead of every node so far."""
    if current_task() == NO_TASK and has_values(tensor):
        key, own = (tensor.device, torch.autograd.is_multithreading_enabled()), next_node_number()
        if own > _reached.get(key, 0) and not is_capturing(tensor):
            _reached[key] = _advance_backward_thread(tensor.device, own + _LEAD)


def restore_after_this_backward() -> None:
    """Call this within a backward that makes such a node, as it does with `create_graph=True`."""
    global _renumbering_task
    task = current_task()
    if task != _renumbering_task:
        _renumbering_task = task
        renumber_when_task_ends(_nodes)


def _advance_backward_thread(device: torch.device, number: int) -> float:
    """Move a device's count up to `number`, and return that, or infinity if it has no thread."""
    caller, reached = threading.get_ident(), math.inf

    def advance(_: Tensor) -> None:
        nonlocal reached
        if threading.get_ident() != caller:
            skip_node_numbers(reached := number)

    with without_function_modes(), unobserved(), torch.inference_mode(False):
        leaf = torch.empty(0, device=device, requires_grad=True)
        leaf.register_hook(advance)  # only a backward can reach that thread
        leaf.backward(torch.empty_like(leaf))
    return reached
