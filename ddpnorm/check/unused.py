"""Finds parameters whose gradients torch's DDP wrapper waits for in vain."""

from __future__ import annotations

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel as TorchDDP

from ..distributed.parallel import DistributedDataParallel
from .inspection import Call, Inspection
from .kinds import WRAP
from .names import users_line
from .replicas import replicated


class _Reduction:
    """The parameters that torch's wrapper waits for once a forward has armed it."""

    def __init__(self, wrapper: Any) -> None:
        named = replicated(wrapper.module, wrapper.parameters_to_ignore)
        self.wanted = {name: p for name, p in named.items() if p.requires_grad}
        self.line: str | None = None
        self.is_armed = False
        self.reached = reached = set[str]()  # a hook that held `self` would make a cycle
        with torch.enable_grad():  # an accumulator, and so its hook, lives only while it is held
            self._nodes = {name: get_gradient_edge(p).node for name, p in self.wanted.items()}
        for name, node in self._nodes.items():
            node.register_hook(lambda *_, name=name: reached.add(name))


class UnusedParameters(Inspection):
    subject = "unused parameters"

    def start(self) -> None:
        self._reductions = weakref.WeakKeyDictionary[Any, _Reduction]()

    def wrapped(self, wrapper: Any) -> None:
        if not isinstance(wrapper, DistributedDataParallel):
            self._reductions[wrapper] = _Reduction(wrapper)

    def before(self, call: Call) -> None:
        wrapper = call.module
        if isinstance(wrapper, TorchDDP) and wrapper in self._reductions:
            self._review(wrapper)

    def after(self, call: Call, output: object) -> None:
        wrapper = call.module
        if isinstance(wrapper, TorchDDP) and wrapper in self._reductions:
            is_armed = torch.is_grad_enabled() and wrapper.require_backward_grad_sync
            reduction = self._reductions[wrapper]
            reduction.is_armed, reduction.line = is_armed and output is not None, users_line()
            reduction.reached.clear()

    def stepped(self, parameters: list[Tensor]) -> None:
        stepped = set(map(id, parameters))
        for wrapper, reduction in list(self._reductions.items()):
            if any(id(reduction.wanted[name]) in stepped for name in reduction.reached):
                self._review(wrapper)

    def _review(self, wrapper: Any) -> None:
        reduction = self._reductions[wrapper]
        is_strict = not (wrapper.find_unused_parameters or wrapper.static_graph)
        if is_strict and reduction.is_armed and reduction.reached:
            reduction.is_armed = False
            for name in [name for name in reduction.wanted if name not in reduction.reached]:
                place = f"{name} in {self.findings.names.describe(wrapper.module)}"
                detail = f"on rank {dist.get_rank()}"
                self.findings.add("unused", place, detail, 1.0, WRAP, line=reduction.line)
