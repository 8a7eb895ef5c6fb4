"""Finds gradients that DDP leaves unaveraged, or waits for in vain."""

from __future__ import annotations

import collections
import math
import weakref
import zlib
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel as TorchDDP

from .._compat.distributed import collectives_so_far, comm_hook_names
from ..distributed.parallel import DistributedDataParallel
from .report import WRAP, Call, Findings, Inspection, users_line
from .store import Store, Stores

_MOST_UNANSWERED = 32
_TOLERANCE = 1e-5  # of a tensor's norm, since ranks may add it up in different orders
_OURS_FIX = "Call backward() on every rank, and outside no_sync(), before each step."


def replicated(wrapper: Any) -> dict[str, Tensor]:
    named = wrapper.module.named_parameters()
    return {name: p for name, p in named if name not in wrapper.parameters_to_ignore}


class Replicas(Inspection):
    """Finds ranks that differ. At each step one posts a digest for the next, and never waits."""

    def __init__(self, findings: Findings, stores: Stores) -> None:
        super().__init__(findings)
        self._stores = stores
        self._wrappers: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        self._steps: dict[int, tuple[int, int]] = {}
        self._unanswered: collections.deque[tuple[Any, ...]] = collections.deque()

    def wrapped(self, wrapper: nn.Module) -> None:
        self._wrappers[wrapper] = None

    def stepped(self, parameters: list[Tensor]) -> None:
        if (store := self._stores.current()) is None:
            return
        stepped = set(map(id, parameters))
        for wrapper in list(self._wrappers):
            if not _is_meant_to_differ(wrapper):
                named = {n: p for n, p in replicated(wrapper).items() if id(p) in stepped}
                if named and wrapper.process_group.size() > 1:
                    self._post(store, wrapper, named)
        self.finish()

    def finish(self) -> None:
        for entry in list(self._unanswered):
            store, topic, peer, *own = entry
            if (theirs := store.get(topic, peer)) is not None:
                self._compare(theirs, *own)
                self._unanswered.remove(entry)
                store.drop(topic, peer)
        while len(self._unanswered) > _MOST_UNANSWERED:
            store, topic, *_ = self._unanswered.popleft()
            store.drop(topic, store.rank)

    def _post(self, store: Store, wrapper: Any, named: dict[str, Tensor]) -> None:
        # Ranks may take different numbers of steps, as in `join`, but not of collectives.
        ranks = dist.get_process_group_ranks(wrapper.process_group)
        shapes = [(name, tuple(p.shape)) for name, p in named.items()]
        which = zlib.crc32(repr((ranks, shapes)).encode())
        when = collectives_so_far(wrapper.process_group)
        last, since = self._steps.get(which, (when, -1))
        self._steps[which] = when, since + 1 if last == when else 0
        topic = f"step {which} {self._steps[which]}"

        parameters = list(named.values())
        digests = _digests([p.grad for p in parameters] + parameters, wrapper.device)
        store.put(topic, digests)
        model = self.findings.names.describe(wrapper.module)
        fix = _OURS_FIX if isinstance(wrapper, DistributedDataParallel) else WRAP
        peer = ranks[ranks.index(store.rank) - 1]
        self._unanswered.append(
            (store, topic, peer, digests, list(named), model, fix, users_line())
        )

    def _compare(
        self, theirs: Any, own: Any, names: list[str], model: str, fix: str, line: str | None
    ) -> None:
        differ = list(map(_differ, own, theirs))
        has_gradients = any(differ[: len(names)])
        for name, differs in zip(
            names, differ if has_gradients else differ[len(names) :], strict=False
        ):
            if differs:
                what = "its gradient" if has_gradients else "its value"
                self.findings.add_place("diverged", fix, f"{name} in {model}", what, line)


def _is_meant_to_differ(wrapper: Any) -> bool:
    return any("localSGD" in name for name in comm_hook_names(wrapper))


@torch.no_grad()
def _digests(tensors: list[Tensor | None], device: torch.device) -> list[list[float]]:
    """Return each tensor's norm and sum."""
    numbers = []
    for tensor in tensors:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor is None:
            tensor = torch.zeros(1, device=device)
        values = tensor.coalesce().values() if tensor.is_sparse else tensor
        values = torch.view_as_real(values) if values.is_complex() else values
        dtype = torch.promote_types(values.dtype, torch.float32)
        pair = torch.linalg.vector_norm(values, dtype=dtype), values.sum(dtype=dtype)
        numbers.append(torch.stack(pair).to(device))
    return torch.stack(numbers).tolist()


def _differ(own: list[float], theirs: list[float]) -> bool:
    if not math.isfinite(own[0]) or not math.isfinite(theirs[0]):
        return math.isfinite(own[0]) != math.isfinite(theirs[0])
    limit = _TOLERANCE * max(own[0], theirs[0])
    return any(abs(a - b) > limit for a, b in zip(own, theirs, strict=True))


class _Reduction:
    """The parameters that torch's wrapper waits for once a forward has armed it."""

    def __init__(self, wrapper: Any) -> None:
        self.wanted = {name: p for name, p in replicated(wrapper).items() if p.requires_grad}
        self.reached: set[str] = set()
        self.line: str | None = None
        self.is_armed = False

    def watch(self) -> None:
        self._nodes = {
            n: get_gradient_edge(p).node for n, p in self.wanted.items() if p.requires_grad
        }
        for name, node in self._nodes.items():
            node.register_hook(partial(_note, self.reached, name))


def _note(reached: set[str], name: str, *_: object) -> None:
    reached.add(name)


class UnusedParameters(Inspection):
    def __init__(self, findings: Findings) -> None:
        super().__init__(findings)
        self._reductions: weakref.WeakKeyDictionary[Any, _Reduction] = weakref.WeakKeyDictionary()

    def wrapped(self, wrapper: nn.Module) -> None:
        if not isinstance(wrapper, DistributedDataParallel):
            with torch.enable_grad():
                self._reductions[wrapper] = _Reduction(wrapper)
                self._reductions[wrapper].watch()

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
                self.findings.add_place("unused", WRAP, place, detail, reduction.line)
