"""Finds buffers that change while a backward that has saved them is pending."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from .._compat.autograd import SavedTensors, may_ignore_statistics, next_node_number, nodes_since
from .._compat.module import all_modules, own_buffers
from .._compat.tensor import version
from ..distributed.reducer.outputs import find_tensors
from ..ops.memory import plain_address
from .inspection import Call, Inspection
from .layers import fix_for
from .names import users_line
from .report import Findings, how_far
from .store import Stores
from .summary import Summary, difference, is_readable, summarize


class _Saved(NamedTuple):
    version: int | None
    summary: Summary | None  # None if the backward doesn't read the buffer
    line: str | None


class PendingBackwards(Inspection):
    """Looks through each call's new nodes for saved buffers, and again just before those run."""

    subject = "saved buffers"

    def __init__(self, findings: Findings, stores: Stores, saved: SavedTensors) -> None:
        super().__init__(findings, stores)
        self._saved = saved

    def before(self, call: Call) -> None:
        if call.outer is None:
            self._saved.forget_earlier_nodes()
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
        for node in nodes_since(call.notes["first node"], find_tensors(output), seen):
            for saved in self._saved.of(node):
                if (owner := owners.get(plain_address(saved))) is not None:
                    self._watch(node, *owner)

    def _watch(self, node: Node, module: nn.Module, name: str, buffer: Tensor) -> None:
        is_statistic = not {"mean", "var"}.isdisjoint(name.split("_"))
        is_unread = may_ignore_statistics(node) and (is_statistic or "Norm" in node.name())
        then = _Saved(version(buffer), None if is_unread else summarize(buffer), users_line())
        node.register_prehook(self.safely(self._compare, module, name, buffer, then))

    def _compare(self, module: nn.Module, name: str, buffer: Tensor, then: _Saved) -> None:
        count, summary, line = then
        off = summary and difference(summarize(buffer), summary)
        if version(buffer) != count:
            detail, off = f"{name}, so torch raises", 1.0
        elif off:
            detail = f"{name} is {how_far(off)}"
        else:
            return
        self.findings.add("overwritten", module, detail, off, fix_for(module, [name]), line=line)


def _by_address(module: nn.Module) -> dict[int, tuple[nn.Module, str, Any]]:
    buffers = ((name, b) for name, b in own_buffers(module).items() if is_readable(b))
    return {address: (module, name, b) for name, b in buffers if (address := plain_address(b))}
