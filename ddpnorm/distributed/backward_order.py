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
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._compat import dynamo
from .._compat.autograd import (
    NO_TASK,
    current_task,
    next_node_number,
    renumber_when_task_ends,
    skip_node_numbers,
)
from .._compat.modes import unobserved, without_function_modes
from .._compat.tensor import is_fake

# Sequence numbers below this are kept free. It is also how many of the latest nodes are renumbered.
_RESERVED = 4096
_LEAD = 4096  # how far a device's count is moved ahead, so that this is seldom needed

_nodes: deque[weakref.ref[Any]] = deque(maxlen=_RESERVED)
_renumbering_task = NO_TASK
_reached: dict[torch.device, float] = {}  # a number that each device's thread has reached


def register(node: Any, tensor: Tensor) -> None:
    """Note a new node whose backward makes a collective, on the device of `tensor`."""
    if is_fake(tensor):  # a compiler's node, which will never run on a device
        return
    _nodes.append(weakref.ref(node))
    skip_node_numbers(_RESERVED)
    _keep_ahead(tensor.device)


def register_graph(device: torch.device) -> None:
    """Note that the graph being traced makes a collective in its backward.

    No Python runs inside a graph, so one of its guards follows the first rule before each call.
    """
    if getattr(dynamo, _guard_that_keeps_ahead(device)):
        pass  # Dynamo guards a value only if a branch depends on it


@dynamo.run_while_tracing
def _guard_that_keeps_ahead(device: torch.device) -> str:
    name = f"guard_order_on_{device.type}_{device.index}"
    dynamo.guards[name] = partial(_keep_ahead, device)
    return name


def _keep_ahead(device: torch.device) -> None:
    """In a forward, see that a device's count is ahead of the nodes so far, and the next few."""
    own = next_node_number()
    if own + _LEAD // 2 < _reached.get(device, 0) or current_task() != NO_TASK:
        return
    is_capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    if torch.autograd.is_multithreading_enabled() and not is_capturing:
        _reached[device] = _advance_backward_thread(device, own + _LEAD)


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
