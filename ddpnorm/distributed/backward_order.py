"""Keeps a backward's collectives in one order on every rank: the reverse of their forwards'.

Of the nodes that are ready, the autograd engine runs the one with the highest sequence number. In
a graph that one thread made, that is the newest. But each thread counts those numbers by itself,
and on a GPU `create_graph=True` makes its nodes on the device's thread. That thread's count may be
ahead of the main thread's on one rank, and behind it on the next.

So after such a backward, the nodes that make collectives are renumbered 0, 1, 2... from the oldest
on, and no node that leads to them has a number that low. One of them then runs only when no other
kind of node is ready. By then the newest of them is ready, and so it goes first.

Other graphs keep their numbers. The engine's own order needs less memory: it finishes one
checkpoint before it recomputes the next.
"""

from __future__ import annotations

import functools
import weakref
from collections import deque
from typing import Any

import torch
from torch import Tensor

from .._compat.autograd import NO_TASK, current_task, next_node_number, renumber_when_task_ends
from .._compat.modes import without_dispatch_modes, without_function_modes
from .._compat.tensor import has_values

# Sequence numbers below this are kept free. It is also how many of the latest nodes are renumbered.
_RESERVED = 4096

_nodes: deque[weakref.ref[Any]] = deque(maxlen=_RESERVED)
_renumbering_task = NO_TASK


def register(node: Any, tensor: Tensor) -> None:
    """Note a new node whose backward makes a collective, on the device of `tensor`."""
    if not has_values(tensor):  # a compiler's node, which will never run on a device
        return
    _nodes.append(weakref.ref(node))
    _skip_reserved_numbers()
    if current_task() == NO_TASK:
        _skip_on_backward_thread(tensor.device, torch.autograd.is_multithreading_enabled())


def restore_after_this_backward() -> None:
    """Call this within a backward that has `create_graph=True`."""
    global _renumbering_task
    task = current_task()
    if _nodes and task != _renumbering_task:
        _renumbering_task = task
        renumber_when_task_ends(_nodes)


def _skip_reserved_numbers() -> None:
    for _ in range(next_node_number(), _RESERVED):
        _TakeANumber.apply()


@functools.cache
def _skip_on_backward_thread(device: torch.device, _is_multithreading: bool) -> None:
    """Skip the reserved numbers on a device's thread, which only a backward can reach."""
    with without_function_modes(), without_dispatch_modes(), torch.inference_mode(False):
        leaf = torch.empty(0, device=device, requires_grad=True)
        leaf.register_hook(lambda _: _skip_reserved_numbers())
        leaf.backward(torch.empty_like(leaf))


class _TakeANumber(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any) -> None:
        pass
