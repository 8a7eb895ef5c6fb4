"""Finds state that each rank keeps to itself: where nothing syncs it, or DDP throws it away."""

from __future__ import annotations

import math
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as TorchDDP

from .._compat.module import (
    TorchBatchNorm,
    TorchParametrization,
    all_modules,
    is_scripted,
    is_sharded,
    own_buffers,
    own_parameters,
    spectral_hooks,
)
from .._compat.watching import broadcasts_buffers
from ..backends.reference.formulas import merge
from ..distributed.buffer_rules import rules_of
from ..distributed.parallel import DistributedDataParallel
from ..distributed.replicas import rank_local_ids
from ..distributed.sync_layers import is_synchronized
from ..modules.norm_base import NormBase
from ..modules.state import is_norms_state, spectral_norm_of
from .inspection import Call, Inspection
from .kinds import SYNC, WRAP
from .names import is_running, users_line
from .report import STEPS, how_far, percent
from .statistics import batch_statistics, mismatch
from .summary import Summary, difference, distance, listed, summarize

_SAME, _DIFFERENT = 1e-5, 1e-3
_FEW_SAMPLES, _LIMIT = 8, 0.1
_SYNC_VECTORS = f"{SYNC}  # on every rank, once, after sharding or wrapping"
_SYNC_STATISTICS = f"{SYNC}  # on every rank, before evaluating or saving"
_JOIN_BATCHES = "model = ddpnorm.convert(model, sync=True)"


def _advise_rule(name: str, buffer: Tensor) -> str:
    words = name.split("_")
    usual = "mean" if buffer.is_floating_point() else "sum"
    rule = next((word for word in ("min", "max") if word in words), usual)
    return f'ddpnorm.register_buffer_sync(layer, "{name}", "{rule}")  # or another rule'


class DiscardedState(Inspection):
    """Finds a buffer that this rank has changed, and that the wrapper's next forward replaces."""

    subject = "buffers under DDP"

    def start(self) -> None:
        # By model: its buffers when its latest forward began.
        self._starts = weakref.WeakKeyDictionary[nn.Module, Any]()

    def before(self, call: Call) -> None:
        if isinstance(call.module, TorchDDP) and broadcasts_buffers(call.module):
            call.notes["own buffers"] = _hand_written(call.module.module)
        if call.outer is None or not (own := call.outer.notes.pop("own buffers", None)):
            return
        wrapper, now = call.outer.module, _hand_written(call.module)
        earlier, self._starts[call.module] = self._starts.get(call.module, {}), now
        for (path, name), mine in own.items():
            is_updated = difference(mine, earlier.get((path, name)))
            if is_updated and (off := difference(now.get((path, name)), mine)) > mine.tolerance:
                layer = call.module.get_submodule(path)
                fixes = [] if isinstance(wrapper, DistributedDataParallel) else [WRAP]
                if name not in rules_of(layer):
                    fixes.insert(0, _advise_rule(name, layer.get_buffer(name)))
                if fixes:
                    self.findings.add("discarded", layer, f"{name} is {how_far(off)}", off, *fixes)


def _hand_written(model: nn.Module) -> dict[tuple[str, str], Summary]:
    return {
        (path, name): summary
        for path, module in model.named_modules()
        if not is_scripted(module)
        for name, buffer in own_buffers(module).items()
        if not is_norms_state(module, name) and (summary := summarize(buffer))
    }


class _Layer(NamedTuple):
    """What a layer had at its latest call. The buffers must outlive the model."""

    parameters: list[list[float]]
    buffers: dict[str, Any]
    unruled: list[str]  # the buffers that `sync_buffers` would take from rank 0
    line: str | None


class UnsyncedState(Inspection):
    """Finds layers that have the same parameters on all ranks, but not the same buffers."""

    subject = "buffers that nothing syncs"

    def start(self) -> None:
        self._wrappers = weakref.WeakKeyDictionary[nn.Module, Any]()
        self._rank_local: set[int] = set()
        # By spectral norm and step: its weight, its normalized weight and a line.
        self._weights: dict[str, dict[str, Any]] = {}
        self._layers: dict[str, _Layer] = {}

    def wrapped(self, wrapper: Any) -> None:
        self._rank_local |= rank_local_ids(wrapper)
        for module in all_modules(wrapper.module):
            self._wrappers[module] = weakref.ref(wrapper)
            if own_buffers(module) and (self._weights or self._layers):  # wrapping synced them
                self._weights.pop(place := self.findings.names.describe(module), None)
                self._layers.pop(place, None)

    def after(self, call: Call, output: object) -> None:
        """Look at a layer now, since FSDP has yet to shard its parameters again."""
        layer = call.module
        if self.stores.latest is None or output is None or not own_buffers(layer):
            return
        wrapper = self._wrappers.get(layer, lambda: None)()
        is_synced = wrapper is not None and broadcasts_buffers(wrapper)
        if is_synced or not (layer.training and torch.is_grad_enabled()):
            return
        if isinstance(layer, TorchParametrization) and not is_running("register_parametrization"):
            self._see_weight(layer, call.args[0], output)
        for hook in spectral_hooks(layer):
            self._see_weight(layer, getattr(layer, f"{hook.name}_orig"), getattr(layer, hook.name))
        self._see_buffers(layer)

    def _see_weight(self, layer: nn.Module, weight: Tensor, normalized: Any) -> None:
        steps = self.findings.seen.get(STEPS, 0)
        if steps.bit_count() <= 1:  # the vectors converge, so the first steps matter most
            seen = self._weights.setdefault(self.findings.names.describe(layer), {})
            seen[str(steps)] = listed(weight), listed(normalized), users_line()

    def _see_buffers(self, layer: nn.Module) -> None:
        rules = rules_of(layer)
        buffers = {
            name: buffer
            for name, buffer in own_buffers(layer).items()
            if rules.get(name) != "local" and id(buffer) not in self._rank_local
            if not spectral_norm_of(layer, name)
        }
        parameters = [listed(p) for p in own_parameters(layer).values() if p is not None]
        if buffers and (any(parameters) or is_sharded(layer) or layer in self._wrappers):
            place = self.findings.names.describe(layer)
            line = self._layers[place].line if place in self._layers else users_line()
            unruled = [
                name for name in buffers if not (name in rules or is_norms_state(layer, name))
            ]
            self._layers[place] = _Layer(parameters, buffers, unruled, line)

    def message(self) -> Any:
        layers = {
            place: (layer.parameters, {name: listed(b) for name, b in layer.buffers.items()})
            for place, layer in self._layers.items()
        }
        return self._weights, layers

    def compare(self, messages: dict[int, Any]) -> None:
        for weights, layers in messages.values():
            for place in filter(weights.__contains__, self._weights):
                self._compare_weights(place, weights[place])
            for place in filter(layers.__contains__, self._layers):
                self._compare_buffers(place, *layers[place])

    def _compare_weights(self, place: str, theirs: dict[str, Any]) -> None:
        for step in filter(theirs.__contains__, self._weights[place]):
            weight, normalized, line = self._weights[place][step]
            off = distance(theirs[step][1], normalized)
            if weight and distance(theirs[step][0], weight) < _SAME and off > _DIFFERENT:
                detail = f"the normalized weights are {percent(off)} apart"
                self.findings.add("vectors", place, detail, off, _SYNC_VECTORS, line=line)

    def _compare_buffers(self, place: str, parameters: Any, theirs: dict[str, Any]) -> None:
        own = self._layers[place]
        if max(map(distance, parameters, own.parameters), default=0) > _SAME:
            return  # these ranks train different models
        for name, buffer in own.buffers.items():
            if _DIFFERENT < (off := distance(theirs.get(name, []), listed(buffer))) < math.inf:
                rule = [_advise_rule(name, buffer)] if name in own.unruled else []
                detail = f"{name} is {percent(off)} apart"
                self.findings.add(
                    "local", place, detail, off, *rule, _SYNC_STATISTICS, line=own.line
                )


class FewSamples(Inspection):
    """Compares the first batch of each local batch norm with the joined batch of all ranks."""

    subject = "small batches"

    def start(self) -> None:
        # By layer: its first batch's `moments` record, with samples for the count, and a line.
        self._batches: dict[str, Any] = {}
        self._seen = weakref.WeakSet[nn.Module]()

    def before(self, call: Call) -> None:
        layer = call.module
        if not (self.stores.latest and isinstance(layer, TorchBatchNorm | NormBase)):
            return
        if layer in self._seen or not (layer.training and torch.is_grad_enabled()):
            return
        self._seen.add(layer)
        batch = None if is_synchronized(layer) else batch_statistics(call, layer.num_features)
        if batch is not None and (samples := len(call.args[0])) < _FEW_SAMPLES:
            variance, mean = batch
            record = [*mean.tolist(), *(variance * samples).tolist(), samples]
            self._batches[self.findings.names.describe(layer)] = record, users_line()

    def message(self) -> Any:
        return self._batches

    def compare(self, messages: dict[int, Any]) -> None:
        for place, (own, line) in self._batches.items():
            others = [batches[place][0] for batches in messages.values() if place in batches]
            alike = [record for record in others if len(record) == len(own)]
            if (off := mismatch(_joined([own, *alike]), _joined([own]))) > _LIMIT:
                detail = f"on {own[-1]} samples, its output is {how_far(off)} the joined batch's"
                self.findings.add("few samples", place, detail, off, _JOIN_BATCHES, line=line)


def _joined(records: list[list[float]]) -> Tensor:
    """Return the variance and the mean of several batches together, stacked."""
    mean, squares, count = merge(torch.tensor(records, dtype=torch.float64, device="cpu"))
    return torch.stack([squares / count, mean])
