"""Gradient surgery across ranks."""

from __future__ import annotations

import random
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._compat.compiler import not_compiled
from .._compat.engine import is_reentrant_checkpoint
from .aggregators import pcgrad
from .averaging import averagers_of
from .collectives import gather
from .groups import rank_local_ids, replica_group, require_module

Aggregator = Callable[[Tensor], Tensor]

_calls: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()


@not_compiled
def multitask_backward(
    losses: Iterable[Tensor] | Mapping[str, Tensor],
    model: nn.Module,
    aggregator: Aggregator = pcgrad,
) -> None:
    """Average each loss's gradient over ranks, combine them, and add the result to `.grad`.

    Use it in place of `sum(losses).backward()`. Averaging comes first, so the result is what one
    process would get from the joined batch. Every rank must call it, under `no_sync` too.

    Args:
        losses: One scalar for each task, in the same order on every rank. A loss that is a
            constant on this rank counts as a zero gradient.
        model: The module whose trainable parameters get gradients. The ranks are those of its
            DDP wrapper, or else those of the default group, if there is one.
        aggregator: Maps a tasks x parameters matrix to a vector. Its random choices are the same
            on every rank, and leave the caller's random state as it was.

    Example:
        >>> model = nn.Linear(4, 2)
        >>> first, second = model(torch.randn(8, 4)).unbind(1)
        >>> ddpnorm.multitask_backward([first.mean(), second.square().mean()], model)
    """
    require_module(model)
    if not callable(aggregator):
        raise TypeError(f"expected a callable aggregator, got {type(aggregator).__name__}")
    tasks = _scalar_losses(losses)
    parameters = _trainable_parameters(model)
    _refuse_reentrant_checkpoints(tasks)

    # Under Lightning, the model is inside its wrapper.
    averagers = averagers_of(parameters)
    wrappers: list[Any] = [averager.wrapper for averager in averagers]
    wrappers += [m for m in model.modules() if isinstance(m, DistributedDataParallel)]
    group = replica_group(model, averagers[0].wrapper.process_group if averagers else None)
    syncing = bool(wrappers) and all(wrapper.require_backward_grad_sync for wrapper in wrappers)

    _calls[model] = _calls.get(model, 0) + 1
    seed = hash((torch.initial_seed(), _calls[model])) % 2**32
    # What `no_sync` has left in `.grad` is averaged now, as by any other backward.
    carry = group is not None and syncing and any(p.grad is not None for p in parameters)
    if group is not None:
        names = list(losses if isinstance(losses, Mapping) else range(len(tasks)))
        seed, carry = _agree(names, parameters, seed, carry, group)

    rows = _gradient_rows(tasks, parameters, carry)
    matrix, used = _averaged_matrix(rows, parameters, group)
    if not used:
        raise RuntimeError("expected a loss that depends on the model's parameters, got none")
    with torch.no_grad():
        combined = _aggregate(aggregator, matrix[: len(tasks)], seed)
        if group is not None:  # An aggregator may have its own generator, or an inexact solver.
            dist.broadcast(combined, group=group, group_src=0)
        _add_to_grads(used, combined + matrix[-1] if carry else combined, replace=carry)
    if syncing:
        for averager in averagers:
            averager.sync_buffers_alone()


def _scalar_losses(losses: Iterable[Tensor] | Mapping[str, Tensor]) -> list[Tensor]:
    if not isinstance(losses, Iterable) or (isinstance(losses, Tensor) and losses.dim() == 0):
        raise TypeError(f"expected one loss for each task, got a single {type(losses).__name__}")
    tasks = list(losses.values() if isinstance(losses, Mapping) else losses)
    if not tasks:
        raise ValueError("expected at least one loss, got none")
    for index, loss in enumerate(tasks):
        if not isinstance(loss, Tensor):
            raise TypeError(f"expected loss {index} to be a tensor, got {type(loss).__name__}")
        if loss.numel() != 1:
            raise ValueError(f"expected loss {index} to be a scalar, got shape {list(loss.shape)}")
    return tasks


def _trainable_parameters(model: nn.Module) -> list[nn.Parameter]:
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if not trainable:
        raise ValueError("expected a model with trainable parameters, got none")
    local = rank_local_ids(model)
    for name, parameter in trainable.items():
        if parameter.is_complex():
            raise TypeError(f"expected real parameters, but {name} is {parameter.dtype}")
        if id(parameter) in local or hasattr(parameter, "device_mesh"):
            raise ValueError(f"expected replicated parameters, but each rank has its own {name}")
    return list(trainable.values())


def _refuse_reentrant_checkpoints(losses: list[Tensor]) -> None:
    """torch only objects if it must pass through one, and otherwise skips what is inside."""
    pending = [loss.grad_fn for loss in losses]
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        if is_reentrant_checkpoint(node):
            raise RuntimeError(
                "multitask_backward can't reach the parameters inside a reentrant checkpoint. "
                "Pass use_reentrant=False to checkpoint()."
            )
        seen.add(node)
        pending += [following for following, _ in node.next_functions]


def _agree(
    names: list[Any],
    parameters: list[nn.Parameter],
    seed: int,
    carry: bool,
    group: dist.ProcessGroup,
) -> tuple[int, bool]:
    """The first rank's seed, and whether any rank carries gradients."""
    size = sum(parameter.numel() for parameter in parameters)
    mine = [len(names), len(parameters), size, zlib.crc32(repr(names).encode()), seed, carry]
    everyone = gather(torch.tensor(mine, device=parameters[0].device), group)
    *counts, checksums, seeds, carries = everyone.T.tolist()
    for what, count in zip(("losses", "parameters", "parameter elements"), counts, strict=True):
        if len(set(count)) > 1:
            raise RuntimeError(f"expected the same number of {what} on every rank, got {count}")
    if len(set(checksums)) > 1:
        raise RuntimeError(f"expected the same losses in the same order on every rank, got {names}")
    return seeds[0], any(carries)


def _gradient_rows(
    losses: list[Tensor], parameters: list[nn.Parameter], carry: bool
) -> list[list[Tensor | None]]:
    rows: list[list[Tensor | None]] = []
    for index, loss in enumerate(losses):
        if loss.requires_grad:
            retain = any(later.requires_grad for later in losses[index + 1 :])
            grads = torch.autograd.grad(loss, parameters, retain_graph=retain, allow_unused=True)
            rows.append(list(grads))
        else:
            rows.append([None] * len(parameters))
    if carry:
        rows.append([parameter.grad for parameter in parameters])
    return rows


@torch.no_grad()
def _averaged_matrix(
    rows: list[list[Tensor | None]], parameters: list[nn.Parameter], group: dist.ProcessGroup | None
) -> tuple[Tensor, list[nn.Parameter]]:
    """The mean over ranks, and the parameters that it has columns for: those some rank used."""
    device = parameters[0].device
    flags = [any(grad is not None for grad in column) for column in zip(*rows, strict=True)]
    if group is not None:
        counts = torch.tensor(flags, dtype=torch.int32, device=device)
        dist.all_reduce(counts, group=group)
        flags = counts.tolist()
    indices = [index for index, flag in enumerate(flags) if flag]
    used = [parameters[index] for index in indices]

    dtype = torch.float64 if any(p.dtype == torch.float64 for p in used) else torch.float32
    sizes = [parameter.numel() for parameter in used]
    matrix = torch.zeros(len(rows), sum(sizes), dtype=dtype, device=device)
    for target, row in zip(matrix, rows, strict=True):
        for index, piece in zip(indices, target.split(sizes), strict=True):
            if (grad := row[index]) is not None:
                piece.view(grad.shape).copy_(grad.to_dense())
        row.clear()
    if group is not None:
        dist.all_reduce(matrix.div_(group.size()), group=group)
    return matrix, used


def _aggregate(aggregator: Aggregator, matrix: Tensor, seed: int) -> Tensor:
    if not matrix.isfinite().all():
        return matrix.sum(0)  # A loss scaler must see the overflow, and solvers choke on it.
    with _seeded(seed, matrix.device), torch.autocast(matrix.device.type, enabled=False):
        combined = aggregator(matrix)
    if not isinstance(combined, Tensor) or combined.shape != matrix.shape[1:]:
        found = list(combined.shape) if isinstance(combined, Tensor) else type(combined).__name__
        raise ValueError(
            f"expected the aggregator to return a tensor of shape [{matrix.shape[1]}], got {found}"
        )
    return combined.to(matrix, copy=True, memory_format=torch.contiguous_format)


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators that an aggregator might use, and put them back afterwards."""
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        random.seed(seed)
        if numpy_random := sys.modules.get("numpy.random"):
            restore.callback(numpy_random.set_state, numpy_random.get_state())
            numpy_random.seed(seed)
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(seed)
        if device.type != "cpu":  # `torch.manual_seed` would reseed every other device too.
            backend = torch.get_device_module(device)
            restore.callback(backend.set_rng_state, backend.get_rng_state(device), device)
            backend.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield


def _add_to_grads(parameters: list[nn.Parameter], flat: Tensor, *, replace: bool) -> None:
    pieces = flat.split([parameter.numel() for parameter in parameters])
    for parameter, piece in zip(parameters, pieces, strict=True):
        update = piece.view(parameter.shape).to(parameter.device)
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        elif parameter.grad.is_sparse:
            parameter.grad = parameter.grad.to_dense()
        if replace:
            parameter.grad.zero_()
        parameter.grad.add_(update)
