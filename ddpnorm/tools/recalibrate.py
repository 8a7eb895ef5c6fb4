"""Brings a model's normalization state up to date with its weights."""

from __future__ import annotations

import contextlib
import enum
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from .._compat.distributed import gathers_when_called
from .._compat.dynamo import eagerly
from .._compat.module import (
    TorchBatchNorm,
    TorchHook,
    hooked_tensors,
    parametrization_vectors,
    stored_buffers,
)
from .._compat.tensor import is_partitioned
from ..backends.interface import (
    BatchTensors,
    SpectralOptions,
    SpectralTensors,
    Unnamed,
    Variant,
    accumulation_dtype,
)
from ..backends.reference import formulas
from ..backends.reference.sharded import replicated_like, whole
from ..distributed.comm import gather, message_device
from ..distributed.reducer import reducers_of
from ..distributed.replicas import replica_group, require_module
from ..distributed.sync_layers import GUARD
from ..modules.conversion import describe_layer, warn_about
from ..modules.norm_base import NormBase
from ..modules.spectral_base import FoundNorm, find_spectral_norms
from ..ops.batch_norm import batch_moments_of, batch_norm
from ..ops.functional import BatchNormArguments, Redirect
from ..ops.spectral_norm import spectral_norm
from ..ops.traced import BatchNormOptions

_ITERATIONS_PER_ROUND = 25
_MAX_ROUNDS = 400


def recalibrate(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    process_group: ProcessGroup | None = None,
    progress: bool = False,
    forward: Callable[[Any, Any], object] | None = None,
) -> None:
    """Converge every spectral norm, then set every batch norm's running statistics exactly.

    The statistics are the mean and unbiased variance over all `batches` of all ranks, so every
    rank must call this. During the pass each batch norm uses its own batch, and all other modules
    are in eval mode. If any rank fails, all raise, and none changes its model. A warning names the
    modules with other state, which stays as it is.

    Args:
        model: Any module, with torch's layers or ours, wrapped in DDP or not.
        batches: This rank's. Each is the model's input, or a tuple or list that starts with it.
        process_group: The ranks. Defaults to the group of the model's wrapper, or else to all.
        progress: Count the batches on standard error.
        forward: `forward(model, batch)` runs one batch of any other form. It gets the model
            without its wrapper.

    Example:
        >>> model = ddpnorm.ConditionalBatchNorm2d(1, 3)
        >>> batches = [{"input": torch.full((4, 1, 2, 2), 5.0), "cond": torch.randn(4, 3)}]
        >>> ddpnorm.recalibrate(model, batches, forward=lambda model, batch: model(**batch))
        >>> model.running_mean
        tensor([5.])
    """
    require_module(model)
    if not (forward is None or callable(forward)):
        raise TypeError(f"expected forward to be callable, but got {type(forward).__name__}")
    if process_group is None and (reducers := reducers_of(model.parameters())):
        process_group = reducers[0].wrapper.process_group  # the model may be inside its wrapper
    group = replica_group(model, process_group)
    while isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        model = model.module  # torch's wrapper would broadcast buffers at each batch
    pools = [_Pool(layer) for layer in model.modules() if _has_statistics(layer)]
    with torch.no_grad(), _undone_on_error(model):
        with _failing_together(model, group):
            for found in find_spectral_norms(model):
                _converge(found)
            with _observing(model, pools):
                for batch in _counted(batches) if progress else batches:
                    (forward or _call)(model, batch)
        if pools:
            _settle(pools, group)
    warn_about("recalibrate can't bring the buffers of these up to date", _stale(model, pools))


def _call(model: nn.Module, batch: Any) -> None:
    model(batch[0] if isinstance(batch, tuple | list) else batch)


def _stale(model: nn.Module, pools: list[_Pool]) -> list[str]:
    """Describe the modules that store floating-point buffers which are neither frozen nor set."""
    known = [vector for found in find_spectral_norms(model) for vector in found.vectors()]
    for pool in pools:
        if pool.batches or GUARD not in vars(pool.layer):  # or it may have statistics by hand
            known += [pool.layer.running_mean, pool.layer.running_var]
    done = set(map(id, known))
    return [
        describe_layer(path, module)
        for path, module in model.named_modules()
        if not type(module).__name__.startswith("FrozenBatchNorm")
        and any(
            b.is_floating_point() and b.numel() and id(b) not in done
            for b in stored_buffers(module)
        )
    ]


class _Pool:
    """The moments of all that one layer has been given."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        like = layer.running_mean
        self.moments = like.new_zeros(2 * len(like) + 1, dtype=formulas.record_dtype(like))
        self.batches = 0

    def add(self, input: Tensor, mask: Tensor | None) -> None:
        self.merge(torch.stack([self.moments, batch_moments_of(input, mask)]))
        self.batches += 1

    def merge(self, rows: Tensor) -> None:
        self.moments = torch.cat(formulas.merge(rows))

    def normalize(self, fields: Unnamed, variant: Variant) -> Tensor:
        """Normalize by the batch and add it to the pool, in place of our layer's own method."""
        tensors = BatchTensors(*fields)
        options = BatchNormOptions(True, 0.0, float(self.layer.eps), variant)
        output = batch_norm(tensors._replace(running_mean=None, running_var=None), options, None)
        self.add(tensors.input, tensors.mask)
        return output


def _has_statistics(layer: nn.Module) -> bool:
    if not isinstance(layer, TorchBatchNorm | NormBase) or layer.running_mean is None:
        return False
    return layer.track_running_stats and layer.running_mean.numel() > 0


@contextlib.contextmanager
def _observing(model: nn.Module, pools: list[_Pool]) -> Iterator[None]:
    """Watch the batch norm itself, since a subclass may give it something else than its input."""

    def observed(arguments: BatchNormArguments) -> Tensor:
        pool = next((p for p in pools if p.layer.running_mean is arguments.running_mean), None)
        if pool is None:
            return F.batch_norm(*arguments)
        output = F.batch_norm(
            *arguments._replace(running_mean=None, running_var=None, training=True)
        )
        pool.add(arguments.input, None)
        return output

    with contextlib.ExitStack() as stack:

        def change(owner: object, name: str, value: object) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        for module in model.modules():
            change(module, "training", False)
            if GUARD in vars(module):
                change(vars(module)[GUARD], "redirects", False)
        for pool in pools:
            if isinstance(pool.layer, NormBase):
                vars(pool.layer)["_normalize"] = pool.normalize
                stack.callback(vars(pool.layer).pop, "_normalize")
        with eagerly(), Redirect(observed):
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


class _Step(enum.IntEnum):
    GATHERING = 0  # a sharded module's weights
    DONE = 1
    FAILED = 2


@contextlib.contextmanager
def _failing_together(model: nn.Module, group: ProcessGroup | None) -> Iterator[None]:
    """Raise on every rank if the block does on any, and before FSDP waits for such a rank."""
    if group is None:
        yield
        return
    device = message_device(itertools.chain(model.buffers(), model.parameters()), group)
    have_all_heard = False

    def meet(own: _Step) -> None:
        nonlocal have_all_heard
        steps = gather(torch.tensor([own], device=device), group).flatten().tolist()
        have_all_heard = len(set(steps)) > 1
        if have_all_heard and own is not _Step.FAILED:
            if culprits := [rank for rank, step in enumerate(steps) if step == _Step.FAILED]:
                raise RuntimeError(f"recalibrate failed on ranks {culprits} of the group")
            raise RuntimeError("under FSDP, recalibrate needs as many batches on every rank")

    with contextlib.ExitStack() as hooks:
        for module in filter(gathers_when_called, model.modules()):
            hook = module.register_forward_pre_hook(lambda *_: meet(_Step.GATHERING), prepend=True)
            hooks.enter_context(hook)
        try:
            yield
        except Exception:
            if not have_all_heard:
                meet(_Step.FAILED)
            raise
    meet(_Step.DONE)


def _pool_over_ranks(pools: list[_Pool], group: ProcessGroup) -> None:
    """Pool all layers of all ranks, in one collective."""
    parts = [pool.moments for pool in pools]
    parts.append(parts[0].new_tensor([pool.batches for pool in pools]))
    record = torch.cat([part.to(parts[0].device) for part in parts])
    *rows, counts = gather(record, group).split([len(part) for part in parts], dim=1)
    for pool, ranks, batches in zip(pools, rows, counts.sum(0).tolist(), strict=True):
        pool.merge(ranks)
        pool.batches = int(batches)


def _settle(pools: list[_Pool], group: ProcessGroup | None) -> None:
    if group is not None:
        _pool_over_ranks(pools, group)
    reached = [pool for pool in pools if pool.moments[-1] >= 2]
    if not reached:
        raise ValueError("expected batches that reach a batch norm, but got none")
    for pool in reached:
        layer, (mean, squares, count) = pool.layer, formulas.unpack(pool.moments)
        layer.running_mean.copy_(mean)
        layer.running_var.copy_(squares / (count - 1))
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


def _converge(found: FoundNorm) -> None:
    """Iterate until sigma stops growing. Call it under no_grad."""
    path, module, name, norm = found
    if isinstance(norm, TorchHook):
        weight, u, v = hooked_tensors(module, name)
    elif vectors := parametrization_vectors(norm):
        weight, (u, v) = _input_of(norm, module, name), vectors
    else:
        return  # a 1-D weight

    if is_partitioned(weight) and not weight.numel():
        raise NotImplementedError(
            f"recalibrate can't reach the weight of {describe_layer(path, module)}, which ZeRO-3 "
            "has partitioned. Call it inside deepspeed.zero.GatheredParameters."
        )
    wide = whole(weight).to(accumulation_dtype(weight.dtype))
    left, right = _restartable(whole(u), wide.dtype), _restartable(whole(v), wide.dtype)
    convolution = getattr(norm, "convolution", None)
    options = SpectralOptions(_ITERATIONS_PER_ROUND, norm.dim, False, 0.0, operator=convolution)
    tolerance, previous = max(8 * torch.finfo(wide.dtype).eps, 1e-12), torch.inf
    for _ in range(_MAX_ROUNDS):
        size = float(spectral_norm(SpectralTensors(wide, left, right), options, None).abs().max())
        if not size < previous * (1 - tolerance):
            break
        previous = size
    u.copy_(replicated_like(u, left))
    v.copy_(replicated_like(v, right))


def _restartable(vector: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a copy of `vector`, or if it isn't finite zeros, from which the iteration restarts."""
    return torch.where(vector.isfinite().all(), vector, 0).to(dtype)


def _input_of(norm: nn.Module, module: Any, name: str) -> Tensor:
    """Return the weight that `norm` is given, after any parametrizations that come before it."""
    seen: list[Tensor] = []

    def keep(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        seen.append(whole(inputs[0]).detach())  # ZeRO-3 empties the parameter after the call
        return seen[0]

    with norm.register_forward_pre_hook(keep):
        module.parametrizations[name]()
    return seen[0]
