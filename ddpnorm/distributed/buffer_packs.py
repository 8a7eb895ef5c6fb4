"""Sorts a model's buffers by how they are synced, and packs them to travel together."""

from __future__ import annotations

import enum
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from .._compat.module import TorchParametrization, own_buffers, own_parameters, spectral_hooks
from .._compat.tensor import is_dtensor
from .buffer_rules import ruled_buffers
from .sync_layers import is_our_layer

# A frozen batch norm's weight and bias are buffers too.
_STATE_NAMES = ("running_mean", "running_var", "num_batches_tracked", "weight", "bias", "_u", "_v")


class Role(enum.IntEnum):
    COPIED = 0  # A frozen norm's, from the first rank.
    AVERAGED = 1  # Over the ranks that ran the layer.
    FOLLOWED = 2  # From the first rank if it ran the layer, or else like AVERAGED.
    OTHER = 3  # Not a norm's, and without a rule. From the first rank, but on torch's schedule.
    # The rules of `register_buffer_sync`.
    MEAN = 4
    MIN = 5
    MAX = 6
    SUM = 7
    MOMENTS = 8


WEIGHTED = frozenset({Role.AVERAGED, Role.FOLLOWED})  # These get a weighted mean.
RULED = frozenset({Role.MEAN, Role.MIN, Role.MAX, Role.SUM, Role.MOMENTS})
CUMULATIVE = frozenset({Role.SUM, Role.MOMENTS})  # These need their values at the last sync.
EVERY_ROLE = frozenset(Role)


@dataclass(eq=False)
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

    def split(self, rows: Tensor) -> list[Tensor]:
        """Return a view for each buffer, of a tensor whose last dimension is the flat pack."""
        pieces = zip(rows.split([s.numel() for s in self.shapes], -1), self.shapes, strict=True)
        return [piece.view((*rows.shape[:-1], *shape)) for piece, shape in pieces]


# The values of each pack's buffers, end to end.
Flats = dict[Pack, Tensor]
# For each pack: its dtype, its role, and its buffers' shapes.
Layout = list[tuple[torch.dtype, Role, list[torch.Size]]]


def is_our_state(module: nn.Module, name: str) -> bool:
    """Return whether a buffer is the state of one of ddpnorm's layers."""
    if is_our_layer(module):
        return name in _STATE_NAMES
    hooks = (hook for hook in spectral_hooks(module) if is_our_layer(hook))
    return any(name in (f"{hook.name}_u", f"{hook.name}_v") for hook in hooks)


def find_packs(
    modules: list[nn.Module], ignored: Container[int], roles: Container[Role]
) -> list[Pack]:
    packs: dict[tuple[torch.dtype, torch.device, Role], Pack] = {}
    seen = set()

    def add(module: nn.Module, name: str, buffer: Tensor, role: Role | None) -> None:
        seen.add(id(buffer))
        if role is None or role not in roles or id(buffer) in ignored:
            return
        _require_dense(module, name, buffer)
        if 0 not in (shape := buffer.shape):
            key = (buffer.dtype, buffer.device, role)
            pack = packs.get(key) or packs.setdefault(key, Pack(buffer.dtype, role))
            pack.buffers.append(buffer)
            pack.places.append((module, name))
            pack.shapes.append(shape)

    owners = list(filter(own_buffers, modules))
    # Rules come first, since a tensor may also be registered under a name that has none.
    for module, name, ruled, rule in ruled_buffers(owners):
        if id(ruled) not in seen:
            add(module, name, ruled, None if rule == "local" else Role[rule.upper()])
    for module in owners:
        for name, buffer in own_buffers(module).items():
            if buffer is not None and id(buffer) not in seen:
                add(module, name, buffer, _role_of(module, name, buffer))
    # Widest first, so that each pack is aligned within one message of bytes.
    return sorted(packs.values(), key=lambda pack: -pack.dtype.itemsize)


def describe_buffers(model: nn.Module, packs: list[Pack]) -> dict[str, str]:
    """Return each buffer's type and shape, by its name."""
    names = {id(buffer): name for name, buffer in model.named_buffers()}
    entries = ((pack.dtype, pack.role, buffer) for pack in packs for buffer in pack.buffers)
    return {names[id(b)]: describe(dtype, role, b.shape) for dtype, role, b in entries}


def describe(dtype: torch.dtype, role: Role, shape: torch.Size) -> str:
    return f"{dtype} {list(shape)}" + f" with the rule {role.name.lower()}" * (role in RULED)


def _role_of(module: nn.Module, name: str, buffer: Tensor) -> Role:
    """Return the role of a buffer that has no rule."""
    if name == "num_batches_tracked":
        return Role.FOLLOWED
    if not buffer.is_floating_point():
        return Role.OTHER
    # A frozen batch norm has these names but no momentum. Its statistics belong with its weight and
    # bias, which come from the first rank.
    if name in ("running_mean", "running_var") and hasattr(module, "momentum"):
        return Role.AVERAGED
    is_hooks = f"{name[:-2]}_orig" in own_parameters(module)
    if name.endswith(("_u", "_v")) and (is_hooks or isinstance(module, TorchParametrization)):
        return Role.FOLLOWED
    is_frozen_norms = name in _STATE_NAMES and "running_var" in own_buffers(module)
    return Role.COPIED if is_frozen_norms else Role.OTHER


def _require_dense(module: nn.Module, name: str, buffer: Tensor) -> None:
    if nn.parameter.is_lazy(buffer):
        found = "an uninitialized one; run a forward first"
    elif buffer.is_meta:
        found = "one on the meta device"
    elif is_dtensor(buffer):
        found = "a DTensor"
    elif buffer.layout != torch.strided:
        found = f"layout {buffer.layout}"
    else:
        return
    raise ValueError(f"expected {type(module).__name__}.{name} to be a dense buffer, got {found}")
