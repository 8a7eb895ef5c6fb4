"""Sorts a model's buffers by how they are synced, packs them to travel together, and averages."""

from __future__ import annotations

import enum
import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from .._compat.module import TorchParametrization, own_buffers, own_parameters, spectral_hooks
from . import comm

# A frozen batch norm's weight and bias are buffers too.
_STATE_NAMES = ("running_mean", "running_var", "num_batches_tracked", "weight", "bias", "_u", "_v")


class Role(enum.IntEnum):
    COPIED = 0  # From the first rank.
    AVERAGED = 1  # Over the ranks that ran the layer.
    FOLLOWED = 2  # From the first rank if it ran the layer, or else like AVERAGED.


@dataclass
class Pack:
    """Buffers of one dtype, device and role."""

    dtype: torch.dtype
    role: Role
    buffers: list[Tensor] = field(default_factory=list)
    places: list[tuple[nn.Module, str]] = field(default_factory=list)
    shapes: list[torch.Size] = field(default_factory=list)

    # Statistics are vectors and counts are scalars. A view of each would show in every step.

    def flatten(self) -> Tensor:
        if not any(self.shapes):
            return torch.stack(self.buffers)
        return torch.cat([b if b.dim() == 1 else b.flatten() for b in self.buffers])

    def unflatten(self, flat: Tensor) -> Sequence[Tensor]:
        flat = flat.to(self.buffers[0].device)
        if not any(self.shapes):
            return flat.unbind()
        pieces = zip(flat.split([s.numel() for s in self.shapes]), self.shapes, strict=True)
        return [piece if len(shape) == 1 else piece.view(shape) for piece, shape in pieces]


# For each pack: its dtype, its role, and its buffers' shapes.
Layout = list[tuple[torch.dtype, Role, list[torch.Size]]]


def is_running_statistic(module: nn.Module, name: str) -> bool:
    # A frozen batch norm has the same names but no momentum. Its statistics belong with its
    # weight and bias, which come from the first rank.
    return name in ("running_mean", "running_var") and hasattr(module, "momentum")


def is_our_state(module: nn.Module, name: str) -> bool:
    """Return whether a buffer is the state of one of ddpnorm's layers, which all have a `_key`."""
    if "_key" in vars(module):
        return name in _STATE_NAMES
    hooks = (hook for hook in spectral_hooks(module) if hasattr(hook, "_key"))
    return any(name in (f"{hook.name}_u", f"{hook.name}_v") for hook in hooks)


def find_packs(modules: list[nn.Module], ignored: Container[int]) -> list[Pack]:
    packs: dict[tuple[torch.dtype, torch.device, Role], Pack] = {}
    seen = set()
    for module in modules:
        for name, buffer in own_buffers(module).items():
            if buffer is None or id(buffer) in seen or id(buffer) in ignored:
                continue
            seen.add(id(buffer))
            _require_dense(module, name, buffer)
            if 0 in (shape := buffer.shape):
                continue
            role = _role(module, name, buffer)
            key = (buffer.dtype, buffer.device, role)
            pack = packs.get(key) or packs.setdefault(key, Pack(buffer.dtype, role))
            pack.buffers.append(buffer)
            pack.places.append((module, name))
            pack.shapes.append(shape)
    # Widest first, so that each pack is aligned within one message of bytes.
    return sorted(packs.values(), key=lambda pack: -pack.dtype.itemsize)


def layout_of(packs: list[Pack]) -> Layout:
    return [(pack.dtype, pack.role, pack.shapes) for pack in packs]


def describe_buffers(model: nn.Module, packs: list[Pack]) -> dict[str, str]:
    """Return each buffer's type and shape, by its name."""
    names = {id(buffer): name for name, buffer in model.named_buffers()}
    return {names[id(b)]: f"{b.dtype} {list(b.shape)}" for pack in packs for b in pack.buffers}


def _role(module: nn.Module, name: str, buffer: Tensor) -> Role:
    if name == "num_batches_tracked":
        return Role.FOLLOWED
    if not buffer.is_floating_point():
        return Role.COPIED
    if is_running_statistic(module, name):
        return Role.AVERAGED
    is_hooks = f"{name[:-2]}_orig" in own_parameters(module)
    is_vector = name.endswith(("_u", "_v")) and (
        is_hooks or isinstance(module, TorchParametrization)
    )
    return Role.FOLLOWED if is_vector else Role.COPIED


def _require_dense(module: nn.Module, name: str, buffer: Tensor) -> None:
    if nn.parameter.is_lazy(buffer):
        found = "an uninitialized one; run a forward first"
    elif buffer.is_meta:
        found = "one on the meta device"
    elif buffer.layout != torch.strided:
        found = f"layout {buffer.layout}"
    else:
        return
    raise ValueError(f"expected {type(module).__name__}.{name} to be a dense buffer, got {found}")


class WeightedMean:
    """A mean over ranks, of offsets from the first rank's values, so that equal ones stay exact.

    `owns` and `firsts` are this rank's flat buffers and the first's. An element counts only if its
    partner is finite too. Sum `shares` over the ranks, in place, and then ask for the results.
    """

    def __init__(
        self, owns: list[Tensor], firsts: list[Tensor], weights: Tensor, partners: Tensor
    ) -> None:
        both = torch.cat([flat.double() for flat in (*owns, *firsts)]).view(2, -1)
        (own, self._first), self._firsts = both.unbind(), firsts
        self._base, self._first_is_sound = self._first, None
        if comm.is_free_to_read(both.device) and math.isfinite(both.sum()):
            self.shares = [(own - self._base) * weights, weights.clone()]  # the same, but sooner
            return
        finite = both.abs() < math.inf
        is_sound, self._first_is_sound = (finite & finite.index_select(1, partners)).unbind()
        self._base = torch.where(self._first_is_sound, self._first, 0.0)
        weights = weights * is_sound
        self.shares = [torch.where(is_sound, own - self._base, 0.0) * weights, weights]

    def results(self) -> Iterator[Tensor]:
        offsets, weights = self.shares
        stays = offsets == 0
        if self._first_is_sound is not None:
            stays = (weights == 0) | (self._first_is_sound & stays)
        means = torch.where(stays, self._first, self._base + offsets / weights)
        pieces = means.split([len(first) for first in self._firsts])
        for first, mean in zip(self._firsts, pieces, strict=True):
            if first.is_floating_point():  # A cast may change a NaN's bits.
                yield torch.where(mean.isnan(), first, mean.to(first.dtype))
            else:
                yield mean.round().to(first.dtype)


def partners_of(places: list[tuple[nn.Module, str]], sizes: list[int]) -> Tensor:
    """Return the index of each mean's variance, and the reverse. Other elements get their own."""
    spans = dict(zip(places, torch.arange(sum(sizes), device="cpu").split(sizes), strict=True))
    swap = {"running_mean": "running_var", "running_var": "running_mean"}
    pairs = [
        (own, spans.get((module, swap.get(name, name)), own))
        for (module, name), own in spans.items()
    ]
    return torch.cat([other if len(other) == len(own) else own for own, other in pairs])
