"""Tensors that have no memory yet, and how one becomes a plain tensor in place."""

import contextlib
import re
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from . import find
from .checkpoint import allowing_saved_tensor_hooks
from .modes import is_profiling, without_function_modes

NAMES = (
    "torch.Tensor._make_wrapper_subclass",
    "torch._C._swap_tensor_impl",
    "torch._C._DisableTorchDispatch",
    "torch._C.DisableTorchFunctionSubclass",
    "torch._C._set_throw_on_mutable_data_ptr",
    "torch._C._storage_address",
    "torch.Tensor._use_count",
    "torch._C._is_fwd_grad_enabled",
    "torch.autograd._enable_record_function",
)
(
    _make_wrapper,
    _swap,
    without_subclass_dispatch,
    without_subclass_functions,
    _forbid_pointers,
    _storage_of,
    _count_users,
    _,  # for is_in_function()
    _record_operators,
) = map(find, NAMES)
_forbid_pointers_with = find("torch._C._set_storage_data_ptr_access_error_msg")  # CUDA builds
_thread = threading.local()

_LAYOUT_QUERIES = {
    "stride",
    "is_contiguous",
    "is_strides_like_format",
    "is_non_overlapping_and_dense",
}


def without_memory(cls: type, like: Tensor, message: str) -> Any:
    """Return a tensor of a subclass. Native code that asks for its address gets an error.

    A question about its layout goes to `__torch_dispatch__`, even from native code.
    """
    tensor = _make_wrapper(
        cls,
        like.shape,
        like.stride(),
        dtype=like.dtype,
        device=like.device,
        dispatch_sizes_strides_policy="strides",
    )
    if _forbid_pointers_with and not is_profiling():  # a profiler reads the address
        _forbid_pointers_with(_storage_of(tensor), message)
    else:
        _forbid_pointers(tensor)
    return tensor


def ordinary_to_native_code(cls: type, like: Tensor) -> Any:
    """Return a tensor of a subclass whose `__torch_dispatch__` never runs. Set its `.data`."""
    tensor = torch.empty_strided(like.shape, [0] * like.dim(), dtype=like.dtype, device=like.device)
    tensor.__class__ = cls
    return tensor


def is_dispatched(tensor: Any) -> bool:
    """Return whether operators on this tensor go to its `__torch_dispatch__`."""
    return tensor._python_dispatch


def is_layout_query(func: Any) -> bool:
    """Return whether an operator asks about strides. To an answer of None, torch gives its own."""
    return func.overloadpacket.__name__.removeprefix("sym_") in _LAYOUT_QUERIES


def explain_missing_memory(message: str) -> None:
    """If torch is raising an error of its own for such a tensor, put `message` before its text."""
    error = sys.exc_info()[1]
    symptoms = "data pointer|data is not allocated|raw Tensor object|has weakref"
    if isinstance(error, RuntimeError) and re.search(symptoms, str(error)):
        error.args = (f"{message}\n{error}",)


def exchange(first: Tensor, second: Tensor) -> None:
    """Make each of two Python objects the other's tensor. Their attributes stay where they are."""
    _swap(first, second)
    first.__class__, second.__class__ = second.__class__, first.__class__


def can_exchange(tensor: Tensor) -> bool:
    """Return False if a profiler that records shapes has seen it, and keeps a weak reference."""
    if is_profiling():
        other = torch.empty(0)
        try:
            _swap(tensor, other)
        except RuntimeError:
            return False
        _swap(tensor, other)
    return True


def as_plain_tensors(is_shown: bool = True) -> contextlib.AbstractContextManager[Any]:
    """Within this, no `__torch_function__` runs, and no profiler takes a reference to a tensor.

    If `is_shown`, a profiler gets one event for all of it.
    """
    is_recorded = is_profiling() and not getattr(_thread, "is_hidden", False)
    return _unrecorded(is_shown) if is_recorded else without_function_modes()


@contextlib.contextmanager
def _unrecorded(is_shown: bool) -> Iterator[None]:
    event = torch.profiler.record_function("ddpnorm::batch_norm_output")
    with without_function_modes(), event if is_shown else contextlib.nullcontext():
        _thread.is_hidden = True
        _record_operators(False)
        try:
            yield
        finally:
            _record_operators(True)
            _thread.is_hidden = False


def is_held(tensor: Tensor) -> bool:
    """Return whether torch's C++ holds the tensor too, as a graph or a running call may."""
    return _count_users(tensor) > 1


def in_graph_as(tensor: Tensor, values: Tensor) -> Tensor:
    """Return `values` as the very same output of the same node as `tensor`, with none between.

    That is what unpacking a saved tensor does, so this saves one and unpacks the other.
    """
    if not tensor.requires_grad:
        return values
    hooks = saved_tensors_hooks(lambda _: None, lambda _: values)
    with torch.enable_grad(), allowing_saved_tensor_hooks(), hooks:
        holder = _Save.apply(tensor)
    return holder.grad_fn.saved_tensors[0]


class _Save(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.save_for_backward(tensor)
        return torch.empty(0, dtype=torch.float32, device="cpu")
