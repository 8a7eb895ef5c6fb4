"""Finds running statistics that are not finite, or that don't move when they should, or do."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._compat.module import TorchBatchNorm, is_instance_norm, own_buffers, own_parameters
from ..distributed.sync_layers import GUARD, is_synchronized
from ..modules.norm_base import NormBase
from ..modules.state import is_statistic
from .inspection import Call, Inspection
from .kinds import CONVERT, RECALIBRATE
from .names import is_rehearsal, users_line
from .report import how_far, percent
from .summary import Summary, difference, fingerprint, is_readable, summarize

_NARROW = (torch.bfloat16, torch.float16)
# Stalled is this many lost updates in a row, from batches that are on average this far away.
_LOST_UPDATES, _GAP = 5, 0.05
# How far other statistics must move a layer's output to be worth a word.
_LIMIT, _LIMIT_IF_FROZEN = 0.1, 0.01
_WIDEN = "layer.float()  # after casting the model. It still takes 16-bit inputs."
_SKIP = "Update them only from a batch that is finite."
_FREEZE = "layer.eval()  # after each model.train(). Or save the buffers with the parameters."


def mismatch(used: Tensor, right: Tensor) -> float:
    """Return the relative error of normalizing by `used` data whose statistics are `right`.

    Each is a variance and a mean, stacked.
    """
    scale = (used[0] + 1e-5).rsqrt()
    stretch, shift = (right[0] + 1e-5).sqrt() * scale - 1, (right[1] - used[1]) * scale
    return float((stretch.square() + shift.square()).mean().sqrt().nan_to_num(0, 0))


def batch_statistics(call: Call, width: int) -> Tensor | None:
    """Return the variance and the mean of a batch norm's input, if it counts every element."""
    has_mask = any(isinstance(x, Tensor) and x.dtype == torch.bool for x in call.args)
    input = call.args[0] if call.args and not has_mask else None
    if not is_readable(input) or input.shape[1:2] != (width,) or input.numel() <= width:
        return None
    dims = [0, *range(2, input.dim())]
    return torch.stack(torch.var_mean(input.detach().float(), dims, correction=0))


def _stored(layer: Any) -> Tensor:
    return torch.stack([layer.running_var, layer.running_mean]).detach().float()


def _has_statistics(layer: nn.Module) -> bool:
    is_batch_norm = isinstance(layer, TorchBatchNorm | NormBase)
    return is_batch_norm and is_readable(own_buffers(layer).get("running_var"))


class NotFinite(Inspection):
    subject = "running statistics"

    def start(self) -> None:
        self._names = weakref.WeakKeyDictionary[nn.Module, list[str]]()

    def before(self, call: Call) -> None:
        module = call.module
        if not (buffers := own_buffers(module)):
            return
        if module not in self._names:
            # Any other buffer that starts out infinite is a bound or a placeholder.
            self._names[module] = [
                name
                for name, buffer in buffers.items()
                if not {"mean", "var", "variance", "std"}.isdisjoint(name.split("_"))
                and (is_statistic(module, name) or not is_readable(buffer) or _is_finite(buffer))
            ]
        call.shared.setdefault("with buffers", set()).add(module)

    def after(self, call: Call, output: object) -> None:
        if call.outer is not None:
            return
        found = [
            (module, name, buffer)
            for module in call.shared.get("with buffers", ())
            for name in self._names[module]
            if is_readable(buffer := own_buffers(module).get(name))
        ]
        for device in {buffer.device for _, _, buffer in found}:
            here = [each for each in found if each[2].device == device]
            if _is_finite(torch.cat([b.detach().flatten() for _, _, b in here])) or is_rehearsal():
                continue
            for module, name, buffer in here:
                if share := float((~buffer.isfinite()).float().mean()):
                    detail = f"{percent(share)} of {name}"
                    self.findings.add("not finite", module, detail, 1 + share, _fix(module))


def _is_finite(tensor: Tensor) -> bool:
    return bool(tensor.isfinite().all())


def _fix(module: nn.Module) -> str:
    if isinstance(module, NormBase):  # it skips such a batch, so they were loaded like this
        return RECALIBRATE
    is_known = isinstance(module, TorchBatchNorm)
    return f"{CONVERT}  # its batch norms skip a batch that isn't finite" if is_known else _SKIP


class Stalls(Inspection):
    subject = "16-bit statistics"

    def start(self) -> None:
        # For each statistic: how many updates in a row it has lost, and the sum of their gaps.
        self._streaks = weakref.WeakKeyDictionary[nn.Module, Any]()

    def before(self, call: Call) -> None:
        layer, mean = call.module, own_buffers(call.module).get("running_mean")
        if not is_readable(mean) or mean.dtype not in _NARROW or not layer.training:
            return
        tracks = getattr(layer, "track_running_stats", True) and hasattr(layer, "running_var")
        dithers = isinstance(layer, NormBase) and GUARD not in vars(layer)  # as our forward does
        may_stall = tracks and getattr(layer, "momentum", 0) != 0 and not dithers
        # Otherwise the input's own statistics are not the ones that it tracks.
        is_plain = mean.dim() == 1 and not (is_synchronized(layer) or is_instance_norm(layer))
        if may_stall and is_plain and (batch := batch_statistics(call, len(mean))) is not None:
            count = call.args[0].numel() / len(mean)
            batch[0] *= count / (count - 1)
            call.notes["statistics"] = _stored(layer), batch

    def after(self, call: Call, output: object) -> None:
        if "statistics" not in call.notes or output is None:
            return
        layer, (before, batch) = call.module, call.notes["statistics"]
        variance = batch[0].maximum(before[0])
        scale = torch.stack([variance, variance.sqrt()])
        is_lost = _stored(layer) == before
        count, gaps = self._streaks.get(layer, (0, 0))
        count, gaps = (count + 1) * is_lost, (gaps + (batch - before) / scale) * is_lost
        self._streaks[layer] = count, gaps.nan_to_num()
        if (gap := float((gaps.abs() / count).where(count >= _LOST_UPDATES, 0).max())) > _GAP:
            detail = f"{layer.get_buffer('running_mean').dtype}, up to {how_far(gap)}"
            self.findings.add("stalled", layer, detail, gap, _WIDEN)


class _Start(NamedTuple):
    """A batch norm at its first call."""

    statistics: int  # their fingerprint
    parameter: weakref.ref[Tensor]  # one of its own, or else of the nearest module around it
    value: Summary | None  # of that parameter


class LeftBehind(Inspection):
    """Finds a batch norm whose parameters follow those of one in training, but not its buffers."""

    subject = "copies of the model"

    def start(self) -> None:
        self._trained = weakref.WeakKeyDictionary[nn.Module, _Start]()
        self._copies = weakref.WeakKeyDictionary[nn.Module, _Start]()
        self._stepped: set[int] = set()  # the ids of the parameters that an optimizer has
        # A copy is looked at again only after more training.
        self._training_calls = 0
        self._looked = weakref.WeakKeyDictionary[nn.Module, int]()

    def before(self, call: Call) -> None:
        layer = call.module
        if not _has_statistics(layer):
            return
        self._training_calls += layer.training
        if layer in self._trained or self._looked.get(layer) == self._training_calls:
            return
        owners = (list(each.module.parameters()) for each in call.outward())
        if not (parameters := next(filter(None, owners), None)):
            return
        parameter = parameters[-1]
        statistics = fingerprint([summarize(_stored(layer))])
        now = _Start(statistics, weakref.ref(parameter), summarize(parameter))
        if layer.training:
            self._trained[layer] = now
        elif id(parameter) not in self._stepped and not is_rehearsal():
            self._looked[layer] = self._training_calls
            self._compare(layer, now, self._copies.setdefault(layer, now))

    def stepped(self, parameters: list[Tensor]) -> None:
        self._stepped.update(map(id, parameters))

    def _compare(self, copy: nn.Module, now: _Start, first: _Start) -> None:
        # An origin is where the parameter stood when the statistics were what they still are.
        has_moved = first.statistics == now.statistics and difference(now.value, first.value)
        offs, used = [], _stored(copy)
        for layer, start in list(self._trained.items()):
            origin = first if has_moved else start
            fits = origin.statistics == now.statistics and layer.num_features == copy.num_features
            if fits and _is_between(origin.value, now.value, start.parameter()):
                offs.append(mismatch(used, _stored(layer).to(used)))
        if (off := min(offs, default=0)) > _LIMIT:
            fix = f"{RECALIBRATE}  # on the copy, before eval"
            self.findings.add("left behind", copy, f"its output is {how_far(off)}", off, fix)


def _is_between(origin: Summary | None, now: Summary | None, parameter: Tensor | None) -> bool:
    """Return whether a value has left its origin, and headed for that of `parameter`."""
    if not (origin and now and difference(now, origin) and (goal := summarize(parameter))):
        return False
    if not origin.shape == now.shape == goal.shape:
        return False
    start, here, end = (each.sample.cpu().double() for each in (origin, now, goal))
    gone, way = here - start, end - start
    return bool(gone @ way > 0.7 * gone.norm() * way.norm() and (way - gone).norm() < way.norm())


class _Frozen(NamedTuple):
    """A frozen batch norm at its first call."""

    parameters: int  # their fingerprint
    statistics: Tensor
    line: str | None


class FrozenLayers(Inspection):
    """Finds a batch norm whose statistics move in training, though its parameters never do."""

    subject = "frozen batch norms"

    def start(self) -> None:
        # None for one that has turned out not to be frozen, such as a GAN's critic.
        self._starts = weakref.WeakKeyDictionary[nn.Module, Any]()
        self._called = weakref.WeakSet[nn.Module]()  # since the last step

    def before(self, call: Call) -> None:
        layer = call.module
        if not (layer.training and _has_statistics(layer)) or self._starts.get(layer, 1) is None:
            return
        parameters = [p for p in own_parameters(layer).values() if p is not None]
        if parameters and not any(parameter.requires_grad for parameter in parameters):
            values = fingerprint(map(summarize, parameters))
            if layer not in self._starts:
                self._starts[layer] = _Frozen(values, _stored(layer), users_line())
            if values == self._starts[layer].parameters:
                return self._called.add(layer)
        self._starts[layer] = None
        self._called.discard(layer)
        self.findings.withdraw("frozen", layer)

    def stepped(self, parameters: list[Tensor]) -> None:
        called, self._called = self._called, weakref.WeakSet()
        for layer in called:
            (_, first, line), now = self._starts[layer], _stored(layer)
            if (off := mismatch(first.to(now), now)) > _LIMIT_IF_FROZEN:
                detail = f"its first statistics are now {how_far(off)}"
                self.findings.add("frozen", layer, detail, off, _FREEZE, line=line)
