"""Finds buffers that change while a backward that has saved them is pending."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, saved_tensors_hooks

from .._compat.autograd import (
    may_ignore_statistics,
    next_node_number,
    nodes_behind,
    number_of,
    running_node,
    saved_tensors_of,
)
from .._compat.module import all_modules, own_buffers
from .._compat.tensor import version
from ..distributed.reducer.outputs import find_tensors
from ..ops.memory import plain_address
from .inspection import Call, Inspection
from .module_state import fix_for
from .names import users_line
from .report import how_far
from .summary import Summary, difference, is_readable, summarize


class _HookedNodes(threading.local):
    """The nodes that were made under saved-tensor hooks, which older torch can't tell apart.

    Reading what they have saved would run the user's code.
    """

    def __init__(self) -> None:
        self.open: list[int] = []  # the first node's number, for each pair of hooks now installed
        self.closed: list[range] = []

    def __contains__(self, node: Node) -> bool:
        number = number_of(node)
        if self.open and number >= self.open[0]:
            return True
        return any(number in numbers for numbers in self.closed)


_hooked = _HookedNodes()


@contextlib.contextmanager
def following_saved_tensors_hooks() -> Iterator[None]:
    enter, leave = saved_tensors_hooks.__enter__, saved_tensors_hooks.__exit__

    def note_entry(hooks: Any) -> None:
        enter(hooks)
        _hooked.open.append(next_node_number())

    def note_exit(hooks: Any, *error: Any) -> None:
        if _hooked.open:
            _hooked.closed.append(range(_hooked.open.pop(), next_node_number()))
        leave(hooks, *error)

    with mock.patch.multiple(saved_tensors_hooks, __enter__=note_entry, __exit__=note_exit):
        yield


class _Saved(NamedTuple):
    """A buffer as it was when a node saved it."""

    version: int | None
    summary: Summary | None  # None if the backward doesn't read the buffer
    line: str | None
    saved_count: int  # of all the node's saved tensors


class PendingBackwards(Inspection):
    """Looks through each call's new nodes for saved buffers, and again just before those run."""

    subject = "saved buffers"

    def before(self, call: Call) -> None:
        if call.outer is None:
            _hooked.closed.clear()
        if (call.outer is None or own_buffers(call.module)) and torch.is_grad_enabled():
            owners = call.shared.setdefault("owners", {})
            for module in all_modules(call.module) if call.outer is None else [call.module]:
                owners.update(_by_address(module))
            if owners:
                call.notes["first node"] = next_node_number()

    def after(self, call: Call, output: object) -> None:
        if "first node" not in call.notes:
            return
        owners, seen = call.shared["owners"], call.shared.setdefault("nodes", set())
        owners.update(_by_address(call.module))
        new = nodes_behind(find_tensors(output), call.notes["first node"]) - seen
        seen |= new
        for node in new:
            addresses = [] if node in _hooked else _saved_addresses(node)
            for owner in filter(None, map(owners.get, addresses)):
                self._watch(node, len(addresses), *owner)

    def _watch(self, node: Node, count: int, module: nn.Module, name: str, buffer: Tensor) -> None:
        is_statistic = not {"mean", "var"}.isdisjoint(name.split("_"))
        is_unread = may_ignore_statistics(node) and (is_statistic or "Norm" in node.name())
        summary = None if is_unread else summarize(buffer)
        then = _Saved(version(buffer), summary, users_line(), count)
        node.register_prehook(lambda _: self.safely(self._compare, module, name, buffer, then))

    def _compare(self, module: nn.Module, name: str, buffer: Tensor, then: _Saved) -> None:
        old_version, summary, line, saved_count = then
        off = summary and difference(summarize(buffer), summary)
        if version(buffer) != old_version:
            detail, off = f"{name}, so torch raises", 1.0
        elif off:
            detail = f"{name} is {how_far(off)}"
        else:
            return
        addresses = _saved_addresses(running_node())
        if len(addresses) == saved_count and plain_address(buffer) not in addresses:
            return  # the node gets a copy of the old values, as it does under `protect`
        self.findings.add("overwritten", module, detail, off, fix_for(module, [name]), line=line)


def _saved_addresses(node: Node) -> list[int]:
    """Return the addresses of a node's saved tensors, but for any that torch refuses to unpack."""
    return list(map(plain_address, saved_tensors_of(node)))


def _by_address(module: nn.Module) -> dict[int, tuple[nn.Module, str, Any]]:
    buffers = ((name, b) for name, b in own_buffers(module).items() if is_readable(b))
    return {address: (module, name, b) for name, b in buffers if (address := plain_address(b))}
