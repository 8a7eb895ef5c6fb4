"""Makes `record_stream` reach a copy-on-write storage, which torch's allocator would ignore."""

import contextlib
import functools
from typing import Any

import torch

from .storage import is_copy_on_write, storage_address


@functools.cache  # which also keeps the library, and so its kernel, alive
def record_streams_of_lazy_clones() -> torch.library.Library:
    """Add a step before torch's own kernel, under a key for which the operator has none."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("record_stream", _on_ordinary_storage, "BackendSelect", with_keyset=True)
    return library


def _on_ordinary_storage(keys: Any, tensor: torch.Tensor, stream: torch.Stream) -> None:
    has_moved = False
    with contextlib.suppress(RuntimeError):  # it has no storage
        if is_copy_on_write(tensor):  # until something asks for a pointer to write with
            has_moved = storage_address(tensor) != tensor.untyped_storage().data_ptr()
    if has_moved and tensor.is_cuda:  # the stream may be reading the memory that it has left
        torch.cuda.synchronize(tensor.device)
    later_keys = keys.remove(keys.highestPriorityTypeId())
    torch.ops.aten.record_stream.default.redispatch(later_keys, tensor, stream)
