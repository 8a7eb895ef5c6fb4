"""Copy-on-write storages. Two can share memory, and whichever is first written gets a copy then."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import find

NAMES = ("torch._lazy_clone", "torch._C._is_cow_tensor", "torch._C._data_address")
_lazy_clone, _is_cow, _data_address = map(find, NAMES)

# Whether nothing has asked for a pointer to write with, since the tensor was lazily cloned.
is_copy_on_write: Callable[[Tensor], bool] = _is_cow or (lambda tensor: False)
# Where a tensor's storage starts. Unlike data_ptr(), this doesn't count as a write.
storage_address: Callable[[Tensor], int] = _data_address or (
    lambda tensor: tensor.untyped_storage().data_ptr()
)


def lazy_clone(tensor: Tensor) -> Tensor | None:
    """Return a copy that shares the tensor's memory for now, or None if that memory can't move."""
    try:  # NumPy's memory and shared memory aren't resizable
        return _lazy_clone(tensor) if _lazy_clone and tensor.untyped_storage().resizable() else None
    except RuntimeError:  # some allocators can't share a block
        return None


def mark(tensor: Tensor) -> bool:
    """Try to leave a mark that any write clears, even one that torch doesn't count."""
    return _is_cow is not None and lazy_clone(tensor.detach()) is not None


def unmark(tensor: Tensor) -> None:
    """Make a storage an ordinary one again. Some releases of torch can't resize any other."""
    if is_copy_on_write(tensor):
        tensor.untyped_storage().data_ptr()


def for_reading(tensor: Tensor) -> Tensor | int:
    """Return what to give a kernel that only reads `tensor`, so that it isn't copied for that."""
    if type(tensor) is not Tensor or not _is_cow(tensor):
        return tensor
    return _data_address(tensor) + tensor.storage_offset() * tensor.element_size()


@functools.cache  # which also keeps the library, and so its kernel, alive
def record_streams_of_lazy_clones() -> torch.library.Library:
    """Make `record_stream` reach a copy-on-write storage, which torch's allocator would ignore.

    This adds a step before torch's own kernel, under a key for which the operator has none.
    """
    library = torch.library.Library("aten", "IMPL")
    library.impl("record_stream", _on_ordinary_storage, "BackendSelect", with_keyset=True)
    return library


def _on_ordinary_storage(keys: Any, tensor: Tensor, stream: torch.Stream) -> None:
    has_moved = False
    with contextlib.suppress(RuntimeError):  # it has no storage
        if is_copy_on_write(tensor):  # until something asks for a pointer to write with
            has_moved = storage_address(tensor) != tensor.untyped_storage().data_ptr()
    if has_moved and tensor.is_cuda:  # the stream may be reading the memory that it has left
        torch.cuda.synchronize(tensor.device)
    later_keys = keys.remove(keys.highestPriorityTypeId())
    torch.ops.aten.record_stream.default.redispatch(later_keys, tensor, stream)
