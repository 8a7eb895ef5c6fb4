"""Brings a model's normalisation state up to date with its weights."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import torch
from torch import nn
from torch.distributed import ProcessGroup

from .._compat.layers import StockBatchNorm, StockNormBase
from ..backends.selection import settings
from ..distributed.averaging import averagers_of
from ..distributed.collectives import gather
from ..distributed.groups import replica_group, require_module
from ..modules.batch_norm import DropIn
from ..modules.norm_base import NormBase
from ..ops.checks import checked_mask
from ..ops.moments import joined, mean_and_variance, moments, no_moments
from .spectral_search import converge, spectral_norms


def recalibrate(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    process_group: ProcessGroup | None = None,
    progress: bool = False,
) -> None:
    """Converge every spectral norm, then set every batch norm's running statistics exactly.

    The statistics are the mean and unbiased variance over all `batches` of all ranks, so every
    rank must call this. A batch is the model's input, or a tuple or list that starts with it.
    During the pass each batch norm uses its own batch, and all other modules are in eval mode.
    If any rank fails, all raise, and none changes its model.
    """
    require_module(model)
    if process_group is None and (averagers := averagers_of(list(model.parameters()))):
        process_group = averagers[0].wrapper.process_group  # the model may be inside its wrapper
    group = replica_group(model, process_group)
    while isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        model = model.module  # torch's wrapper would broadcast buffers at each batch
    pools = [_Pool(layer) for layer in model.modules() if _has_statistics(layer)]
    with torch.no_grad(), _undone_on_error(model):
        try:
            for _, module, name, norm in spectral_norms(model):
                converge(module, name, norm)
            with _observing(model, pools):
                for batch in _counted(batches) if progress else batches:
                    model(batch[0] if isinstance(batch, tuple | list) else batch)
        except Exception:
            if pools and group is not None:
                _join(pools, group, failed=True)  # the other ranks are waiting
            raise
        if pools:
            _settle(pools, group)


class _Pool:
    """The moments of all that one layer has been given."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self.moments = no_moments(layer.running_mean)
        self.batches = 0

    def __call__(self, layer: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        input, mask = args[0] if args else kwargs["input"], None
        if isinstance(layer, DropIn):
            mask = args[1] if len(args) > 1 else kwargs.get("mask")
        batch = moments(input, mask if mask is None else checked_mask(mask, input), settings.mode)
        self.moments = joined(torch.stack([self.moments, batch]))
        self.batches += 1


def _has_statistics(layer: nn.Module) -> bool:
    if not isinstance(layer, StockBatchNorm | NormBase) or layer.running_mean is None:
        return False
    return layer.track_running_stats and layer.running_mean.numel() > 0


@contextlib.contextmanager
def _observing(model: nn.Module, pools: list[_Pool]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:

        def change(module: nn.Module, name: str, value: object) -> None:
            stack.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)

        for module in model.modules():
            change(module, "training", False)
        for pool in pools:
            # In eval mode and with no statistics, a layer uses its batch and doesn't synchronise.
            layer: StockNormBase = pool.layer
            change(layer, "running_mean", None)
            change(layer, "running_var", None)
            stack.enter_context(layer.register_forward_hook(pool, with_kwargs=True))
        yield


@contextlib.contextmanager
def _undone_on_error(model: nn.Module) -> Iterator[None]:
    before = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        yield
    except BaseException:
        for buffer, value in before:
            buffer.copy_(value)
        raise


def _join(pools: list[_Pool], group: ProcessGroup, failed: bool) -> None:
    """Pool all layers of all ranks, in one collective."""
    parts = [pool.moments for pool in pools]
    parts.append(parts[0].new_tensor([failed, *(pool.batches for pool in pools)]))
    record = torch.cat([part.to(parts[0].device) for part in parts])
    *rows, counts = gather(record, group).split([len(part) for part in parts], dim=1)
    if not failed and (culprits := counts[:, 0].nonzero().flatten().tolist()):
        raise RuntimeError(f"recalibrate failed on ranks {culprits} of the group")
    for pool, ranks, batches in zip(pools, rows, counts.sum(0)[1:].tolist(), strict=True):
        pool.moments, pool.batches = joined(ranks), int(batches)


def _settle(pools: list[_Pool], group: ProcessGroup | None) -> None:
    if group is not None:
        _join(pools, group, failed=False)
    reached = [pool for pool in pools if pool.moments[-1] >= 2]
    if not reached:
        raise ValueError("expected batches that reach a batch norm, but got none")
    for pool in reached:
        layer, (mean, var) = pool.layer, mean_and_variance(pool.moments)
        layer.running_mean.copy_(mean)
        layer.running_var.copy_(var)
        if not (layer.running_mean.isfinite().all() and layer.running_var.isfinite().all()):
            raise ValueError(f"the batches give statistics that are not finite, in {layer}")
        if layer.num_batches_tracked is not None:
            layer.num_batches_tracked.fill_(pool.batches)


def _counted(batches: Iterable[Any]) -> Iterator[Any]:
    total = f"/{len(batches)}" if isinstance(batches, Sized) else ""
    for done, batch in enumerate(batches, 1):
        yield batch
        print(f"\rrecalibrate: {done}{total} batches", end="", file=sys.stderr, flush=True)
    print(file=sys.stderr)
