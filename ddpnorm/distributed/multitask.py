"""Gradient surgery across ranks, and PCGrad, which is one way to combine the tasks' gradients."""

from __future__ import annotations

import contextlib
import random
import sys
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as TorchDDP

from .._compat.autograd import is_reentrant_checkpoint, nodes_behind
from .._compat.dynamo import not_compiled
from .._compat.tensor import is_dtensor
from .comm import count_ranks, gather
from .reducer import reducers_of
from .replicas import rank_local_ids, replica_group, require_module

Aggregator = Callable[[Tensor], Tensor]

_calls: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()


# The arithmetic is in float64, on this many elements at a time so as not to triple the memory.
_CHUNK = 1 << 22


def pcgrad(gradients: Tensor) -> Tensor:
    """PCGrad, from "Gradient Surgery for Multi-Task Learning" (Yu et al., 2020).

    Each task's gradient meets the other tasks' in a random order, and loses its component along
    each one that it conflicts with. The orders come from torch's default CPU generator.

    Args:
        gradients: A matrix with a row for each task and a column for each parameter element.

    Returns:
        The sum of the projected gradients. It is non-finite if any gradient is.

    Example:
        >>> ddpnorm.pcgrad(torch.tensor([[1.0, 0.0], [-1.0, 1.0]]))
        tensor([0.5000, 1.5000])
    """
    if not isinstance(gradients, Tensor) or not gradients.is_floating_point():
        found = getattr(gradients, "dtype", type(gradients).__name__)
        raise TypeError(f"expected a floating-point tensor, got {found}")
    if gradients.dim() != 2 or 0 in gradients.shape:
        raise ValueError(
            f"expected a non-empty tasks x parameters matrix, got shape {list(gradients.shape)}"
        )
    tasks = len(gradients)
    chunks = gradients.split(max(1, _CHUNK // tasks), dim=1)
    # With each row scaled to a largest entry of 1, no inner product overflows or vanishes.
    lowest, highest = gradients.aminmax(dim=1, keepdim=True)
    scales = torch.maximum(-lowest, highest).double()
    scales = torch.where(scales == 0, 1.0, scales)
    gram = gradients.new_zeros((tasks, tasks), dtype=torch.float64)
    for chunk in chunks:
        rows = chunk / scales
        gram += rows @ rows.T

    # A projected gradient is a combination of the rows, so only its coefficients need to change.
    coefficients = torch.diag(scales.squeeze(1))
    for others in _random_orders(tasks).to(gram.device).T:
        inner = (coefficients * gram[others]).sum(1)
        component = torch.where(inner < 0, inner / gram[others, others], 0.0)
        coefficients = coefficients.scatter_add(1, others[:, None], -component[:, None])
    total = coefficients.sum(0)
    return torch.cat([(total @ (chunk / scales)).to(gradients.dtype) for chunk in chunks])


def _random_orders(tasks: int) -> Tensor:
    """Return a matrix whose row `i` is a random permutation of every task but `i`."""
    orders = torch.stack([torch.randperm(tasks - 1, device="cpu") for _ in range(tasks)])
    return orders + (orders >= torch.arange(tasks, device="cpu")[:, None])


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
    if any(map(is_reentrant_checkpoint, nodes_behind(tasks))):  # `grad` may skip those in silence
        raise RuntimeError(
            "multitask_backward can't reach the parameters inside a reentrant checkpoint. "
            "Pass use_reentrant=False to checkpoint()."
        )

    # Under Lightning, the model is inside its wrapper.
    reducers = reducers_of(parameters)
    wrappers: list[Any] = [reducer.wrapper for reducer in reducers]
    wrappers += [m for m in model.modules() if isinstance(m, TorchDDP)]
    group = replica_group(model, reducers[0].wrapper.process_group if reducers else None)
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
        for reducer in reducers:
            reducer.buffers.sync_without_a_backward()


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
        if id(parameter) in local or is_dtensor(parameter):
            raise ValueError(f"expected replicated parameters, but each rank has its own {name}")
    return list(trainable.values())


def _agree(
    names: list[Any],
    parameters: list[nn.Parameter],
    seed: int,
    carry: bool,
    group: dist.ProcessGroup,
) -> tuple[int, bool]:
    """Return the first rank's seed, and whether any rank carries gradients."""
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
    """Return the mean over ranks, and the parameters of its columns: those that some rank used."""
    device = parameters[0].device
    flags = [any(grad is not None for grad in column) for column in zip(*rows, strict=True)]
    if group is not None:
        flags = [count > 0 for count in count_ranks(flags, group, device)]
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


@contextlib.contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators that an aggregator might use, and put them back afterwards."""
    with contextlib.ExitStack() as restore:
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
