"""Which ranks hold a model's replicas, which tensors those share, and what differs between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as TorchDDP

from .._compat.distributed import ignored_names
from .._compat.dynamo import not_compiled
from .._compat.tensor import is_dtensor
from . import held_buffers, join
from .buffer_rules import ruled_buffers
from .comm import gather_json, group_to_sync, message_device


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected model to be an nn.Module, got {type(model).__name__}")


def replica_group(
    model: nn.Module, process_group: dist.ProcessGroup | None
) -> dist.ProcessGroup | None:
    """Return the given group, or that of the model's wrappers, or the default. None if alone.

    It is for a function that all of its ranks are calling, so inside `join` it checks that.
    """
    require_module(model)
    if process_group is None:
        groups = {m.process_group for m in model.modules() if isinstance(m, TorchDDP)}
        if len(groups) > 1:
            raise ValueError(
                f"expected the model's DDP wrappers to share one process group, got {len(groups)}"
            )
        process_group = next(iter(groups), None)
    group = group_to_sync(process_group)
    join.require_every_rank(group)
    return group


def rank_local_ids(model: nn.Module) -> set[int]:
    """Return the `id`s of the tensors that each rank keeps for itself."""
    ruled = ruled_buffers(model.modules())
    return _ignored_ids(model) | {id(buffer) for *_, buffer, rule in ruled if rule == "local"}


def _ignored_ids(model: nn.Module) -> set[int]:
    """Return the `id`s of the tensors that DDP leaves alone, or would as their wrapper."""
    if isinstance(model, TorchDDP):  # It reads only the list of what it wraps.
        return ids_of(model.module, model.parameters_to_ignore)
    return ids_of(model, set(ignored_names(model))).union(*map(_ignored_ids, model.children()))


def ids_of(module: nn.Module, names: set[str]) -> set[int]:
    tensors = (*module.named_parameters(), *module.named_buffers()) if names else ()
    return {id(tensor) for name, tensor in tensors if name in names}


_LINES_PER_SECTION = 12
_CAUSES = {
    "structure": "the ranks built different models, or froze different parts of them.",
    "parameter": (
        "the ranks started from different values, or stepped on different gradients, or with "
        "different learning rates or optimizer states."
    ),
    "gradient": (
        "the last backward was not averaged. It ran under no_sync or without DDP, or it was a "
        "second backward or had unused parameters under torch's DDP, which "
        "ddpnorm.DistributedDataParallel handles."
    ),
    "buffer": (
        "each rank updated its own copy after the last sync. Call ddpnorm.sync_buffers(model), "
        "or use ddpnorm.DistributedDataParallel, which does so after every backward."
    ),
}


@not_compiled
def check_replicas(model: nn.Module, process_group: dist.ProcessGroup | None = None) -> None:
    """Raise on every rank unless all ranks hold equal parameters, gradients and buffers.

    It sends the whole model and changes nothing. Without a process group it does nothing.

    Args:
        model: The module to check, wrapped in DDP or not.
        process_group: The ranks, all of which must call this. Defaults to the group of the
            model's DDP wrapper, or else to the default group.

    Raises:
        RuntimeError: Naming what differs, on which ranks, by how much, and the likely cause.

    Example:
        >>> ddpnorm.check_replicas(ddpnorm.DistributedDataParallel(nn.Linear(4, 2)))
    """
    group = replica_group(model, process_group)
    if group is None:
        return
    tensors = _replicated_tensors(model)
    device = message_device(tensors.values(), group)
    ranks = dist.get_process_group_ranks(group)

    # The group's threads can't write to tensors that were made in inference mode.
    with torch.inference_mode(False), torch.no_grad():
        mine = {label: _describe(tensor) for label, tensor in tensors.items()}
        descriptions = dict(zip(ranks, gather_json(mine, group, device), strict=True))
        findings, comparable = _compare_descriptions(descriptions)
        distances = {
            label: _distance_from_first(tensors[label], group, device)
            for label in comparable
            if _has_values(tensors[label])
        }
        unequal = {label: distance for label, distance in distances.items() if distance}
        by_rank = dict(zip(ranks, gather_json(unequal, group, device), strict=True))

    for label in distances:
        found = {rank: own[label] for rank, own in by_rank.items() if label in own}
        if found:
            kind, name = label.split(" ", 1)
            amounts = "; ".join(f"rank {rank} {amount}" for rank, amount in found.items())
            findings[kind].append(f"{name}: {amounts}")
    if findings:
        raise RuntimeError(_report(findings, ranks[0]))


def _replicated_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the tensors that ranks should share, by labels such as "gradient conv.weight"."""
    local = rank_local_ids(model)
    if isinstance(model, TorchDDP):
        model = model.module
    parameters = [(name, p) for name, p in model.named_parameters() if id(p) not in local]
    tensors: dict[str, Tensor] = {f"parameter {name}": p for name, p in parameters}
    tensors |= {f"gradient {name}": p.grad for name, p in parameters if p.grad is not None}
    held = {id(b): value for module in model.modules() for b, value in held_buffers.pending(module)}
    buffers = [(name, b) for name, b in model.named_buffers() if id(b) not in local]
    tensors |= {f"buffer {name}": held.get(id(b), b) for name, b in buffers}
    for label, tensor in tensors.items():
        if is_dtensor(tensor):
            raise TypeError(f"expected a replicated model, but {label} is a DTensor")
    return tensors


def _has_values(tensor: Tensor) -> bool:
    return not (nn.parameter.is_lazy(tensor) or tensor.is_meta) and tensor.numel() > 0


def _describe(tensor: Tensor) -> str:
    if nn.parameter.is_lazy(tensor):
        return "uninitialized"
    frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
    description = f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
    return description + " frozen" * frozen + " on the meta device" * tensor.is_meta


def _compare_descriptions(
    descriptions: dict[int, dict[str, str]],
) -> tuple[defaultdict[str, list[str]], list[str]]:
    """Return the findings by section, and the labels of the tensors that all ranks have alike."""
    findings, comparable = defaultdict(list), []
    for label in dict.fromkeys(label for own in descriptions.values() for label in own):
        variants = defaultdict(list)
        for rank, own in descriptions.items():
            variants[own.get(label, "missing")].append(rank)
        if len(variants) == 1:
            comparable.append(label)
            continue
        listing = "; ".join(f"{text} on {_name_ranks(ranks)}" for text, ranks in variants.items())
        kind, name = label.split(" ", 1)
        if kind != "gradient":
            findings["structure"].append(f"{label}: {listing}")
        elif f"parameter {name}" in comparable:
            findings[kind].append(f"{name}: {listing}")

    # DDP and `sync_buffers` pair tensors by position, not by name.
    shared = set(comparable)
    orders = {rank: [x for x in own if x in shared] for rank, own in descriptions.items()}
    if shuffled := [rank for rank, order in orders.items() if order != comparable]:
        findings["structure"].append(f"registered in another order on {_name_ranks(shuffled)}")
    return findings, comparable


def _distance_from_first(tensor: Tensor, group: dist.ProcessGroup, device: torch.device) -> str:
    """Describe how this rank's values differ from the first rank's, or return ""."""
    mine = tensor.detach().to_dense().to(device).flatten()
    first = mine.clone(memory_format=torch.contiguous_format)
    dist.broadcast(first.view(torch.uint8), group=group, group_src=0)
    unequal = (mine != first) & ~(mine.isnan() & first.isnan())
    if not unequal.any():
        return ""
    wide = torch.complex128 if mine.is_complex() else torch.float64
    gap = (mine[unequal].to(wide) - first[unequal].to(wide)).abs()
    where = f"in {len(gap)} of {len(mine)} values"
    if not gap.isfinite().all():
        return f"{where}, some of them non-finite"
    size = first.to(wide).abs().nan_to_num(posinf=0.0).norm()
    relative = f" (relative L2 {gap.norm() / size:.2g})" if size > 0 else ""
    return f"by up to {gap.max():.3g} {where}{relative}"


def _name_ranks(ranks: Iterable[int]) -> str:
    names = [str(rank) for rank in ranks]
    return f"rank{'s' * (len(names) > 1)} {', '.join(names)}"


def _report(findings: dict[str, list[str]], first_rank: int) -> str:
    lines = ["The ranks' copies of the model differ."]
    for section, cause in _CAUSES.items():
        if section not in findings:
            continue
        found = findings[section]
        differing = f"{section.capitalize()}s that differ from rank {first_rank}'s"
        lines.append("Structure:" if section == "structure" else f"{differing}:")
        lines += [f"  {line}" for line in found[:_LINES_PER_SECTION]]
        if rest := found[_LINES_PER_SECTION:]:
            names = ", ".join(line.split(": ")[0] for line in rest)
            lines.append(f"  and {len(rest)} more: {names}")
        lines.append(f"  Likely cause: {cause}")
    return "\n".join(lines)
