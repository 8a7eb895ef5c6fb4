"""Keeps the values that a tensor has now, with as few copies as will do."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Container, Iterator

import torch
from torch import Tensor

from .._compat.checkpoint import is_in_checkpoint
from .._compat.modes import is_watched, without_dispatch_modes, without_function_modes
from .._compat.storage import is_copy_on_write, lazy_clone, storage_address, unmark
from .._compat.tensor import are_plain, from_weak_reference, is_capturing, version

# Up to this many bytes, a new copy is cheaper than a comparison, for which a GPU's host must wait.
SMALL = 16 * 1024

_copies: weakref.WeakValueDictionary[object, Tensor] = weakref.WeakValueDictionary()
# By address: memory that is to be copied before a protected call writes to it.
watched: weakref.WeakValueDictionary[int, Memory] = weakref.WeakValueDictionary()


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Hide work from modes. Selective checkpointing expects the same operators in both runs."""
    with (
        without_function_modes(),
        without_dispatch_modes() if is_watched() else contextlib.nullcontext(),
    ):
        yield


def plain_address(tensor: Tensor) -> int:
    """Return the address that a tensor shares with its views, or 0 if it has no plain memory."""
    try:
        return storage_address(tensor) if are_plain((tensor,)) else 0
    except RuntimeError:  # it is sparse, or a transform's stand-in
        return 0


def bytes_of(tensor: Tensor) -> Tensor:
    """Return a view of the tensor's whole storage."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def view_like(memory: Tensor, example: Tensor) -> Tensor:
    """Return the part of `memory` that `example` is of its own storage."""
    view = torch.empty(0, dtype=example.dtype, device=example.device)
    place = example.storage_offset(), example.shape, example.stride()
    return view.set_(memory.untyped_storage(), *place)


def shared_copy(tensor: Tensor) -> Tensor:
    """Return a copy that nothing may write. All who ask for the same large value get one copy."""
    if 0 in tensor.stride():  # it is expanded, so a clone would be larger than its memory
        for dim, stride in enumerate(tensor.stride()):
            if stride == 0 and tensor.shape[dim] > 1:
                return shared_copy(tensor.narrow(dim, 0, 1)).expand_as(tensor)
    if tensor.nbytes <= SMALL or is_capturing(tensor):
        return tensor.clone()
    key = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
    copy = from_weak_reference(_copies.get(key))
    # No version counter sees a write through `.data`, or one by a kernel.
    if copy is None or not torch.equal(copy, tensor):
        copy = _copies[key] = tensor.clone()
    return copy


class Memory:
    """A tensor's whole storage as bytes: `live`, and once it has been kept, its old `copy`."""

    def __init__(self, tensor: Tensor, is_trainable: bool = False) -> None:
        self.live = bytes_of(tensor)
        self.copy: Tensor | None = None
        self.is_trainable = is_trainable
        self._alias, self._version = tensor.detach(), version(tensor)

    def is_lost(self) -> bool:
        """Return whether frozen values were written before anything had kept them."""
        return not self.is_trainable and version(self._alias) != self._version

    def keep(self) -> None:
        if self.copy is None:
            self.copy = shared_copy(self.live)
            if watched.get(self.live.data_ptr()) is self:
                del watched[self.live.data_ptr()]

    def restore(self) -> bool:
        """Write the old bytes back if they differ, and return whether they did."""
        if self.copy is None or torch.equal(self.live, self.copy):
            return False
        keep_before_write(self.live)  # a later snapshot may be watching it
        self.live.copy_(self.copy)
        return True


def keep_before_write(tensor: Tensor) -> None:
    memory = _watching(plain_address(tensor)) if watched else None
    # Outside a checkpoint, a write to a trained parameter is an optimizer's step.
    if memory is not None and (not memory.is_trainable or is_in_checkpoint()):
        with unseen():
            memory.keep()


def watch(tensor: Tensor) -> Memory:
    """Return the tensor's memory, which is kept only if a protected call is about to write it."""
    address, is_trainable = plain_address(tensor), tensor.requires_grad and tensor.is_leaf
    return _watching(address) or watched.setdefault(address, Memory(tensor, is_trainable))


def _watching(address: int) -> Memory | None:
    memory = watched.get(address)
    if memory is not None and memory.is_lost():  # a copy made now would pass for the old values
        watched.pop(address, None)
        return None
    return memory


class LazyCopy:
    """A tensor's present values. They are copied only if something writes to it in the meantime."""

    __slots__ = ("_marked", "values")

    def __init__(self, tensor: Tensor, given: Container[int]) -> None:
        """`given` has the addresses of the storages that came from the model's caller."""
        self._marked: Tensor | None = None
        detached, values = tensor.detach(), None
        # A write would move the tensor, and others may be reading the caller's, on any thread.
        if storage_address(tensor) not in given:
            self._marked = None if is_copy_on_write(tensor) else detached
            values = lazy_clone(detached)
        self.values = detached.clone() if values is None else values

    def __del__(self) -> None:
        if self._marked is not None:
            del self.values
            unmark(self._marked)
