"""Finds running statistics that are not finite, or that 16 bits keep from moving."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from .._compat.module import TorchBatchNorm, is_instance_norm, own_buffers
from ..distributed.sync_layers import GUARD, is_synchronized
from ..modules.derived import is_ours
from ..modules.norm_base import NormBase
from .report import CONVERT, PROTECT, RECALIBRATE, Call, Findings, Inspection, users_line

_NARROW = (torch.bfloat16, torch.float16)
# Stalled is this many lost updates in a row, from batches that are on average this far away.
_LOST_UPDATES, _GAP = 5, 0.05
_WIDEN = "layer.float()  # after casting the model. It still takes 16-bit inputs."


class NotFinite(Inspection):
    def __init__(self, findings: Findings) -> None:
        super().__init__(findings)
        self._called: dict[int, nn.Module] = {}  # since the last look

    def after(self, call: Call, output: object) -> None:
        if own_buffers(call.module):
            self._called[id(call.module)] = call.module
        if call.is_outermost and self._called:
            called, self._called = list(self._called.values()), {}
            self._look([(module, *named) for module in called for named in _statistics(module)])

    @torch.no_grad()
    def _look(self, found: list[tuple[nn.Module, str, Tensor]]) -> None:
        for device in {buffer.device for _, _, buffer in found}:
            here = [each for each in found if each[2].device == device]
            if torch.cat([buffer.flatten() for _, _, buffer in here]).isfinite().all():
                continue
            for module, name, buffer in here:
                if not buffer.isfinite().all():
                    self.findings.add("not finite", _fix(module), module, name)


def _statistics(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [
        (name, buffer)
        for name, buffer in own_buffers(module).items()
        if not {"mean", "var", "variance", "std"}.isdisjoint(name.split("_"))
        and type(buffer) is Tensor
        and buffer.is_floating_point()
        and not buffer.is_meta
    ]


def _fix(module: nn.Module) -> str:
    if is_ours(module):
        return RECALIBRATE
    is_known = isinstance(module, TorchBatchNorm)
    return f"{CONVERT if is_known else PROTECT}  # its batch norms skip a batch that isn't finite"


class Stalls(Inspection):
    def __init__(self, findings: Findings) -> None:
        super().__init__(findings)
        # For each statistic: how many updates in a row it has lost, and the sum of their gaps.
        self._streaks: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()

    def before(self, call: Call) -> None:
        layer, mean = call.module, own_buffers(call.module).get("running_mean")
        if type(mean) is not Tensor or mean.dtype not in _NARROW or not layer.training:
            return
        tracks = getattr(layer, "track_running_stats", True) and hasattr(layer, "running_var")
        # Our layers dither their updates, so only some of those are lost.
        may_stall = tracks and getattr(layer, "momentum", 0) != 0 and not _is_our_own(layer)
        # Otherwise the input's own statistics are not the ones that it tracks.
        is_plain = not (is_synchronized(layer) or is_instance_norm(layer))
        has_mask = any(isinstance(x, Tensor) and x.dtype == torch.bool for x in call.args)
        input = call.args[0] if call.args and not has_mask else None
        if not (may_stall and is_plain and type(input) is Tensor):
            return
        if input.shape[1:2] == mean.shape and input.numel() > len(mean):
            batch = torch.var_mean(input.detach().float(), [0, *range(2, input.dim())])
            call.notes["statistics"] = _stored(layer), torch.stack(batch)

    def after(self, call: Call, output: object) -> None:
        if "statistics" not in call.notes or output is None:
            return
        layer, (before, batch) = call.module, call.notes["statistics"]
        scale = torch.stack([batch[0].maximum(before[0]), batch[0].maximum(before[0]).sqrt()])
        is_lost, (count, gaps) = _stored(layer) == before, self._streaks.get(layer, (0, 0))
        count, gaps = (count + 1) * is_lost, (gaps + (batch - before) / scale) * is_lost
        self._streaks[layer] = count, gaps.nan_to_num()
        if ((count >= _LOST_UPDATES) & (gaps.abs() > _GAP * count)).any():
            dtype = layer.get_buffer("running_mean").dtype
            self.findings.add("stalled", _WIDEN, layer, str(dtype), users_line())


def _is_our_own(layer: nn.Module) -> bool:
    return isinstance(layer, NormBase) and GUARD not in vars(layer)


def _stored(layer: Any) -> Tensor:
    return torch.stack([layer.running_var, layer.running_mean]).detach().float()
