"""Keeps the first rank's values of buffers from the end of a backward until they are needed.

In between, a script may read each rank's own values and write others, as under torch's wrapper.
Hooks are on a module only while something is held for it, and never on the first rank.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .._compat.autograd import NO_TASK, current_task
from .._compat.module import all_modules, own_buffers
from .._compat.tensor import version
from . import comm
from .buffer_packs import Pack


class _Held(NamedTuple):
    buffer: Tensor
    version: int | None
    own: Tensor  # what the buffer held. A collective or `.data` can write without a new version.
    first: Tensor


@dataclass
class _Holdings:
    by_name: dict[str, _Held] = field(default_factory=dict)
    hooks: list[RemovableHandle] = field(default_factory=list)


_holdings: weakref.WeakKeyDictionary[nn.Module, _Holdings] = weakref.WeakKeyDictionary()


def hold(model: nn.Module, pack: Pack, own: Tensor, first: Tensor) -> None:
    """Give the pack `first` in place of `own` when `model` is next called or saved."""
    if comm.is_free_to_read(own.device) and torch.equal(own, first):
        return
    values = zip(pack.unflatten(own), pack.unflatten(first), strict=True)
    for (module, name), buffer, both in zip(pack.places, pack.buffers, values, strict=True):
        holdings = _holdings.setdefault(module, _Holdings())
        if not holdings.by_name:
            holdings.hooks.append(module.register_state_dict_pre_hook(_before_saving))
        holdings.by_name[name] = _Held(buffer, version(buffer), *both)
    hook = model.register_forward_pre_hook(_before_forward, prepend=True)
    _holdings.setdefault(model, _Holdings()).hooks.append(hook)


def pending(module: nn.Module) -> list[tuple[Tensor, Tensor]]:
    """Return the module's own buffers that await another value, each with that value."""
    return [
        (held.buffer, held.first)
        for name, held in _holdings.get(module, _Holdings()).by_name.items()
        if own_buffers(module).get(name) is held.buffer
        and version(held.buffer) == held.version
        and _are_equal(held.buffer, held.own)
        and not _are_equal(held.own, held.first)
    ]


def release(model: nn.Module) -> None:
    """Write what is held for the model, unless this is a checkpoint's recomputation."""
    if _holdings and current_task() == NO_TASK:
        modules = [module for module in all_modules(model) if module in _holdings]
        for module in modules:
            _write(module)
        drop(modules)


def drop(modules: Iterable[nn.Module]) -> None:
    for module in modules if _holdings else ():
        if holdings := _holdings.pop(module, None):
            for hook in holdings.hooks:
                hook.remove()


@torch.inference_mode()  # A buffer that was made during validation can only be written so.
def _write(module: nn.Module) -> None:
    for buffer, value in pending(module):
        buffer.copy_(value)


def _before_forward(model: nn.Module, _: object) -> None:
    if not torch.compiler.is_compiling():
        release(model)


def _before_saving(module: nn.Module, *_: object) -> None:
    _write(module)  # The hook stays, since torch is iterating over the hooks.


def _are_equal(one: Tensor, other: Tensor) -> bool:
    if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
        return False
    return bool(((one == other) | (one.isnan() & other.isnan())).all())
