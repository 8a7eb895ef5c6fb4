"""Which ranks a model's replicas are on, which of its tensors they share, and how to reach them."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._compat.ddp import ignored_names
from . import joining
from .collectives import gather, group_to_sync


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected model to be an nn.Module, got {type(model).__name__}")


def replica_group(
    model: nn.Module, process_group: dist.ProcessGroup | None
) -> dist.ProcessGroup | None:
    """The given group, else that of the model's DDP wrappers, else the default; None if alone.

    It is for a function that all of its ranks are calling, so inside `join` it checks that.
    """
    require_module(model)
    if process_group is None:
        groups = {
            m.process_group for m in model.modules() if isinstance(m, DistributedDataParallel)
        }
        if len(groups) > 1:
            raise ValueError(
                f"expected the model's DDP wrappers to share one process group, got {len(groups)}"
            )
        process_group = next(iter(groups), None)
    group = group_to_sync(process_group)
    joining.require_every_rank(group)
    return group


def rank_local_ids(model: nn.Module) -> set[int]:
    """The `id`s of the parameters and buffers that DDP leaves alone, or would as their wrapper."""
    if isinstance(model, DistributedDataParallel):  # It reads only the list of what it wraps.
        return ids_of(model.module, model.parameters_to_ignore)
    return ids_of(model, set(ignored_names(model))).union(*map(rank_local_ids, model.children()))


def ids_of(module: nn.Module, names: set[str]) -> set[int]:
    tensors = (*module.named_parameters(), *module.named_buffers()) if names else ()
    return {id(tensor) for name, tensor in tensors if name in names}


def message_device(tensors: Iterable[Tensor], group: dist.ProcessGroup) -> torch.device:
    """Return a device from which `group` can send messages about these tensors."""
    # Such as "cpu:gloo,cuda:nccl". get_backend() only repeats what init_process_group was given.
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    for tensor in tensors:
        if not tensor.is_cpu and tensor.device.type in kinds:
            return tensor.device
    if "cpu" in kinds:
        return torch.device("cpu")
    if group.bound_device_id is not None:  # the `device_id` of init_process_group
        return group.bound_device_id
    return torch.device(kinds[0], torch.get_device_module(kinds[0]).current_device())


def gather_json(message: Any, group: dist.ProcessGroup, device: torch.device) -> list[Any]:
    """Every rank's `message`. torch's `all_gather_object` needs NumPy and ignores `device`."""
    text = json.dumps(message).encode()
    longest = int(gather(torch.tensor([len(text)], device=device), group).max())
    padded = torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8)
    return [json.loads(bytes(row)) for row in gather(padded.to(device), group).tolist()]
