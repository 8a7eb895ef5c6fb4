"""Keeps the first rank's values of buffers from the end of a backward until they are needed.

In between, a script may read each rank's own values and write others, as under torch's wrapper.
Hooks are on a module only while something is held for it, and never on the first rank.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .._compat.autograd import NO_TASK, current_task
from .._compat.module import all_modules, own_buffers
from .._compat.storage import is_copy_on_write, mark, unmark
from .._compat.tensor import are_equal, version
from . import comm
from .buffer_packs import Pack


class _Held(NamedTuple):
    buffer: Tensor
    version: int | None
    own: Tensor  # what the buffer held. A collective or `.data` can write without a new version.
    first: Tensor
    is_marked: bool

    def was_written(self) -> bool:
        """The mark shows a write of the same values, as by `ReduceOp.MAX` on the largest rank."""
        buffer = self.buffer
        if version(buffer) != self.version or not are_equal(buffer, self.own):
            return True
        # numpy() clears the mark too, but makes the storage unresizable.
        is_cleared = self.is_marked and not is_copy_on_write(buffer)
        return is_cleared and buffer.untyped_storage().resizable()


@dataclass
class _Holdings:
    by_name: dict[str, _Held] = field(default_factory=dict)
    hooks: list[RemovableHandle] = field(default_factory=list)


_holdings: weakref.WeakKeyDictionary[nn.Module, _Holdings] = weakref.WeakKeyDictionary()


def hold(model: nn.Module, pack: Pack, own: Tensor, first: Tensor) -> None:
    """Give the pack `first` in place of `own` when `model` is next called, saved or copied."""
    if comm.is_free_to_read(own.device) and torch.equal(own, first):
        return
    values = zip(pack.unflatten(own), pack.unflatten(first), strict=True)
    for (module, name), buffer, both in zip(pack.places, pack.buffers, values, strict=True):
        holdings = _holdings.setdefault(module, _Holdings())
        if not holdings.by_name:
            holdings.hooks.append(module.register_state_dict_pre_hook(_before_saving))
            _hook_pickling(module)
        holdings.by_name[name] = _Held(buffer, version(buffer), *both, mark(buffer))
    hook = model.register_forward_pre_hook(_before_forward, prepend=True)
    _holdings.setdefault(model, _Holdings()).hooks.append(hook)
    _hook_pickling(model)


def pending(module: nn.Module) -> list[tuple[Tensor, Tensor]]:
    """Return the module's own buffers that await another value, each with that value."""
    return [
        (held.buffer, held.first)
        for name, held in _holdings.get(module, _Holdings()).by_name.items()
        if own_buffers(module).get(name) is held.buffer
        and not held.was_written()
        and not are_equal(held.own, held.first)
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
            for held in holdings.by_name.values():
                unmark(held.buffer)
            vars(module).pop("__reduce_ex__", None)


@torch.inference_mode()  # A buffer that was made during validation can only be written so.
def _write(module: nn.Module) -> None:
    for buffer, value in pending(module):
        buffer.copy_(value)


def _before_forward(model: nn.Module, _: object) -> None:
    if not torch.compiler.is_compiling():
        release(model)


def _before_saving(module: nn.Module, *_: object) -> None:
    _write(module)  # The hook stays, since torch is iterating over the hooks.


def _hook_pickling(module: nn.Module) -> None:
    """Pickling a buffer would clear its mark. `pickle` and `copy` ask the instance for this."""
    vars(module)["__reduce_ex__"] = partial(_release_and_reduce, module)


def _release_and_reduce(module: nn.Module, protocol: int) -> Any:
    release(module)
    vars(module).pop("__reduce_ex__", None)
    return module.__reduce_ex__(protocol)
