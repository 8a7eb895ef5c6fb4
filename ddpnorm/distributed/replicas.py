"""Finds what differs between the ranks' copies of a model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._compat.compiler import not_compiled
from .groups import gather_json, message_device, rank_local_ids, replica_group

_LINES_PER_SECTION = 12
_CAUSES = {
    "structure": "the ranks built different models, or froze different parts of them.",
    "parameter": (
        "the ranks started from different values, or stepped on different gradients, or with "
        "different learning rates or optimiser states."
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
    """By labels such as "gradient conv.weight"."""
    local = rank_local_ids(model)
    if isinstance(model, DistributedDataParallel):
        model = model.module
    parameters = [(name, p) for name, p in model.named_parameters() if id(p) not in local]
    tensors: dict[str, Tensor] = {f"parameter {name}": p for name, p in parameters}
    tensors |= {f"gradient {name}": p.grad for name, p in parameters if p.grad is not None}
    tensors |= {f"buffer {name}": b for name, b in model.named_buffers() if id(b) not in local}
    for label, tensor in tensors.items():
        if hasattr(tensor, "device_mesh"):
            raise TypeError(f"expected a replicated model, but {label} is a DTensor")
    return tensors


def _has_values(tensor: Tensor) -> bool:
    return not (nn.parameter.is_lazy(tensor) or tensor.is_meta) and tensor.numel() > 0


def _describe(tensor: Tensor) -> str:
    if nn.parameter.is_lazy(tensor):
        return "uninitialised"
    frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
    description = f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
    return description + " frozen" * frozen + " on the meta device" * tensor.is_meta


def _compare_descriptions(
    descriptions: dict[int, dict[str, str]],
) -> tuple[defaultdict[str, list[str]], list[str]]:
    """The findings by section, and the labels of the tensors that are alike on every rank."""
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
    """How this rank's values differ from the first rank's, or "" if they don't."""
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
