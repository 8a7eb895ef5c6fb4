"""Finds buffers that change under a backward: in its recomputation, or while it is pending."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from .._compat.autograd import SavedTensors, may_ignore_statistics, next_node_number, nodes_since
from .._compat.checkpoint import find_regions, may_be_in_checkpoint
from .._compat.module import (
    TorchNormBase,
    TorchParametrization,
    all_modules,
    own_buffers,
    spectral_hooks,
)
from .._compat.tensor import first_unusual, version
from ..distributed.reducer.outputs import find_tensors
from ..modules.derived import is_ours
from ..modules.spectral_base import PowerIteration
from ..modules.variants import FrozenBatchNorm2d
from .report import CONVERT, PROTECT, Call, Findings, Inspection, users_line


class _FirstRun(NamedTuple):
    """What a module's buffers were, and which it wrote, in a checkpoint's first run."""

    buffers: dict[str, Tensor]
    written: list[str]
    line: str | None


class Recomputations(Inspection):
    def before(self, call: Call) -> None:
        if own_buffers(call.module) and may_be_in_checkpoint():
            regions = find_regions()
            if regions.recording or regions.replaying is not None:
                copies = {name: b.detach().clone() for name, b in _state(call.module).items()}
                call.notes["checkpointed"] = regions, copies

    def after(self, call: Call, output: object) -> None:
        if "checkpointed" not in call.notes:
            return
        module, ((recording, replaying, _), before) = call.module, call.notes["checkpointed"]
        written = _differences(before, _state(module))
        if isinstance(module, TorchNormBase) and module.momentum is not None:
            written = [name for name in written if name != "num_batches_tracked"]
        for region in recording:
            if id(module) not in (runs := _first_runs(region)):
                runs[id(module)] = _FirstRun(before, written, users_line())
            runs[id(module)].written.extend(set(written) - set(runs[id(module)].written))
        if replaying is None or (first := _first_runs(replaying).get(id(module))) is None:
            return

        if again := [name for name in written if name in first.written]:
            self.findings.add(
                "rewritten", _fix(module, again), module, ", ".join(again), first.line
            )
        elif not (first.written or written):
            moved = _differences(first.buffers, before)
            read = [n for n in moved if before[n].is_floating_point() and not _is_safe(module, n)]
            if read:
                detail = ", ".join(read)
                self.findings.add("overwritten", _fix(module, read), module, detail, first.line)


class PendingBackwards(Inspection):
    """Looks through each call's new nodes for saved buffers, and again just before those run."""

    def __init__(self, findings: Findings, saved: SavedTensors) -> None:
        super().__init__(findings)
        self._saved = saved

    def before(self, call: Call) -> None:
        if call.is_outermost:
            self._saved.forget_earlier_nodes()
        if (call.is_outermost or own_buffers(call.module)) and torch.is_grad_enabled():
            owners = call.shared.setdefault("owners", {})
            for module in all_modules(call.module) if call.is_outermost else [call.module]:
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
                if (owner := owners.get(_address(saved))) is not None:
                    self._watch(node, *owner)

    def _watch(self, node: Node, module: nn.Module, name: str, buffer: Tensor) -> None:
        is_statistic = not {"mean", "var"}.isdisjoint(name.split("_"))
        is_unread = may_ignore_statistics(node) and (is_statistic or "Norm" in node.name())
        value = None if is_unread else buffer.detach().clone()
        then = version(buffer), value, users_line()
        node.register_prehook(partial(self._compare, module, name, buffer, then))

    def _compare(self, module: nn.Module, name: str, buffer: Tensor, then: Any, _: object) -> None:
        count, value, line = then
        if version(buffer) != count or (value is not None and not _is_same(buffer, value)):
            self.findings.add("overwritten", _fix(module, [name]), module, name, line)


def _first_runs(region: object) -> dict[int, _FirstRun]:
    return vars(region).setdefault("_ddpnorm_check", {})


def _state(module: nn.Module) -> dict[str, Tensor]:
    return {
        name: buffer
        for name, buffer in own_buffers(module).items()
        if type(buffer) is Tensor and buffer.layout == torch.strided and not buffer.is_meta
    }


def _address(tensor: Tensor) -> int | None:
    try:
        return tensor.untyped_storage().data_ptr() or None if type(tensor) is Tensor else None
    except RuntimeError:  # it has no storage
        return None


def _by_address(module: nn.Module) -> dict[int, tuple[nn.Module, str, Tensor]]:
    found = {_address(buffer): (module, name, buffer) for name, buffer in _state(module).items()}
    return {address: owner for address, owner in found.items() if address is not None}


def _is_same(a: Tensor, b: Tensor) -> bool:
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return False
    return bool(first_unusual([a, b])) or bool(((a == b) | ((a != a) & (b != b))).all())


def _differences(old: dict[str, Tensor], new: dict[str, Tensor]) -> list[str]:
    return [name for name in old if name in new and not _is_same(old[name], new[name])]


def _hook_of(module: nn.Module, buffer: str) -> Any:
    return next((hook for hook in spectral_hooks(module) if buffer[:-2] == hook.name), None)


def _is_safe(module: nn.Module, buffer: str) -> bool:
    """Return whether a recomputation will use its first run's value."""
    owner = _hook_of(module, buffer) or module
    return isinstance(owner, PowerIteration | FrozenBatchNorm2d) or (
        owner is module and is_ours(module)
    )


def _fix(module: nn.Module, buffers: list[str]) -> str:
    is_known = isinstance(module, TorchNormBase | TorchParametrization)
    return CONVERT if is_known or all(_hook_of(module, name) for name in buffers) else PROTECT
