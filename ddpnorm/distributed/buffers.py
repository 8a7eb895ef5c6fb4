"""Makes all ranks' buffers equal."""

from __future__ import annotations

import zlib
from collections.abc import Container
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._compat import compiler
from .._compat import ddp as compat
from .collectives import gather
from .groups import message_device, rank_local_ids, replica_group


@compiler.not_compiled
def sync_buffers(model: nn.Module, process_group: dist.ProcessGroup | None = None) -> None:
    """Make every rank's buffers equal, in at most three collectives.

    Running means and variances become the mean over ranks. Every other buffer comes from the
    group's first rank, spectral norm's `u` and `v` included: their signs can differ, so a mean
    could cancel. Values that already agree keep their bits, and buffers keep their identity.
    Without a process group this does nothing.

    Args:
        model: The module to sync, wrapped in DDP or not.
        process_group: The ranks, all of which must call this. Defaults to the group of the
            model's DDP wrapper, or else to the default group.
    """
    group = replica_group(model, process_group)
    if group is None:
        return
    buffers = Buffers(model)
    device = message_device(model.buffers(), group)
    # A broadcast of unequal sizes aborts the process or hangs, so find out first.
    layouts = gather(torch.tensor([buffers.layout_checksum()], device=device), group)
    if (layouts != layouts[0]).any():
        raise RuntimeError(
            "sync_buffers expected buffers of the same number, shapes and dtypes on every rank. "
            "ddpnorm.check_replicas(model) names the ones that differ."
        )
    buffers.sync(group, device)


def is_running_statistic(module: nn.Module, name: str) -> bool:
    # A frozen batch norm has the same names but no momentum. Its statistics belong with its
    # weight and bias, which come from the first rank.
    return name in ("running_mean", "running_var") and hasattr(module, "momentum")


@dataclass
class _Pack:
    """Buffers of one dtype and device that are treated alike."""

    dtype: torch.dtype
    averaged: bool
    buffers: list[Tensor] = field(default_factory=list)


class Buffers:
    """A model's buffers, packed to travel together.

    `were_in_eval` holds the `id`s of layers that may have run in eval mode, whatever they are now.
    """

    def __init__(self, model: nn.Module, were_in_eval: Container[int] = ()) -> None:
        modules = compat.all_modules(model)
        skipped = rank_local_ids(modules)
        packs: dict[tuple[torch.dtype, torch.device, bool], _Pack] = {}
        self._unread_by_backward: set[int] = set()
        for module in modules:
            for name, buffer in compat.own_buffers(module).items():
                if buffer is None or id(buffer) in skipped:
                    continue
                skipped.add(id(buffer))
                _require_dense(module, name, buffer)
                if buffer.numel() == 0:
                    continue
                averaged = is_running_statistic(module, name) and buffer.is_floating_point()
                # Stock batch norm saves its statistics in both modes, but only eval reads them.
                if averaged and module.training and id(module) not in were_in_eval:
                    self._unread_by_backward.add(id(buffer))
                key = (buffer.dtype, buffer.device, averaged)
                if key not in packs:
                    packs[key] = _Pack(buffer.dtype, averaged)
                packs[key].buffers.append(buffer)
        # Widest first, so that each pack is aligned within one message of bytes.
        self._packs = sorted(packs.values(), key=lambda pack: -pack.dtype.itemsize)

    def layout_checksum(self) -> int:
        layout = [(p.dtype, p.averaged, [b.shape for b in p.buffers]) for p in self._packs]
        return zlib.crc32(repr(layout).encode())

    def sync(
        self, group: dist.ProcessGroup, device: torch.device, counts: Tensor | None = None
    ) -> None:
        """One broadcast and one all-reduce, whose sizes don't grow with the number of ranks.

        The float64 `counts` ride along, and are summed over ranks in place.
        """
        # The group's threads can't write to tensors that were made in inference mode.
        with torch.inference_mode(False), torch.no_grad():
            owns = [compat.flatten(pack.buffers).to(device) for pack in self._packs]
            values = _from_first_rank(owns, group)
            averaged = [i for i, pack in enumerate(self._packs) if pack.averaged]
            offsets = [_offset(owns[i], values[i]) for i in averaged]
            _sum_over_ranks(offsets if counts is None else [*offsets, counts], group)
            # A plain mean would not do: three equal numbers, added and divided by 3, may round.
            for i, offset in zip(averaged, offsets, strict=True):
                mean = torch.add(values[i], offset, alpha=1 / group.size()).to(values[i].dtype)
                values[i] = torch.where(offset == 0, values[i], mean)
        del owns  # A view of a buffer would make it look saved.
        for pack, flat in zip(self._packs, values, strict=True):
            self._write(pack.buffers, flat.to(pack.buffers[0].device))

    @torch.inference_mode()  # A buffer that was made during validation can only be written so.
    def _write(self, buffers: list[Tensor], flat: Tensor) -> None:
        """Bump a saved buffer's version only if a pending backward would read a changed value.

        That backward then raises instead of being silently wrong, and every other one goes on.
        """
        targets, sources = [], []
        for buffer, value in zip(buffers, compat.unflatten(flat, buffers), strict=True):
            if compat.may_be_saved(buffer):
                if id(buffer) in self._unread_by_backward:
                    buffer = buffer.data
                elif torch.equal(buffer, value):
                    continue
            targets.append(buffer)
            sources.append(value)
        compat.copy_all(targets, sources)


def _from_first_rank(flats: list[Tensor], group: dist.ProcessGroup) -> list[Tensor]:
    if not flats:
        return []
    # A lone element counts as contiguous with any stride, but only stride 1 can change dtype.
    message = torch.cat([flat.as_strided(flat.shape, (1,)).view(torch.uint8) for flat in flats])
    dist.broadcast(message, group=group, group_src=0)
    pieces = message.split([flat.nbytes for flat in flats])
    return [piece.view(flat.dtype) for piece, flat in zip(pieces, flats, strict=True)]


def _offset(own: Tensor, first: Tensor) -> Tensor:
    """Zero where the first rank's value isn't finite, since nothing can move it."""
    return torch.where(first.abs() < torch.inf, own.double() - first, 0.0)


def _sum_over_ranks(flats: list[Tensor], group: dist.ProcessGroup) -> None:
    if len(flats) > 1:
        message = torch.cat(flats)
        dist.all_reduce(message, group=group)
        compat.copy_all(flats, list(compat.unflatten(message, flats)))
    elif flats:
        dist.all_reduce(flats[0], group=group)


def _require_dense(module: nn.Module, name: str, buffer: Tensor) -> None:
    if nn.parameter.is_lazy(buffer):
        found = "an uninitialised one; run a forward first"
    elif buffer.is_meta:
        found = "one on the meta device"
    elif buffer.layout != torch.strided:
        found = f"layout {buffer.layout}"
    else:
        return
    raise ValueError(f"expected {type(module).__name__}.{name} to be a dense buffer, got {found}")
