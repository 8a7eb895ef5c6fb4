"""What kind of tensor this is, and who is watching it. Torch has no public way to ask either."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.autograd import forward_ad

__all__ = [
    "active_tracer",
    "bare_apply",
    "current_stream",
    "first_unusual",
    "is_compiling_to_run",
    "is_transforming",
    "mark_written",
    "metadata_matcher",
    "overwrite",
    "suggest_memory_format",
]

is_transforming = torch._C._are_functorch_transforms_active  # under torch.func

_dispatch_keys = torch._C._dispatch_keys
_PLAIN_KEY = re.compile(r"ADInplaceOrView|(Autograd|Autocast)?(CPU|CUDA|MPS|XPU)")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_plain_key_sets: set[int] = set()


def first_unusual(tensors: Iterable[Tensor | None]) -> str | None:
    """Describe the first tensor whose memory isn't simply its values, if there is one.

    The dispatch keys tell of everything at once: sparse, meta, batched, negated, zero and so on.
    """
    for tensor in tensors:
        if tensor is None:
            continue
        if type(tensor) not in _PLAIN_TYPES:
            return f"a {type(tensor).__name__}"
        keys = _dispatch_keys(tensor)
        if keys.raw_repr() not in _plain_key_sets:
            names = re.findall(r"\w+", str(keys))[1:]
            if unusual := [name for name in names if not _PLAIN_KEY.fullmatch(name)]:
                return f"a {unusual[0]} tensor"
            _plain_key_sets.add(keys.raw_repr())
    return None


def metadata_matcher(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test that its arguments match `tensors` in all but their values and addresses.

    This is Dynamo's guard, which takes a tenth of the time that reading the attributes does.
    """
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(
        *tensors,
        dynamic_dims_sizes=[list(tensor.shape) for tensor in tensors],
        dynamic_dims_strides=[list(tensor.stride()) for tensor in tensors],
    ).check


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """`function.apply` for plain tensors, without the Python that prepares for torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def active_tracer() -> str | None:
    """Name whatever needs to see each operator as it runs, and so can't see a kernel."""
    if torch.compiler.is_compiling():
        return "torch.compile or torch.export"
    if is_transforming():
        return "a torch.func transform"
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation"
    if torch._C._len_torch_dispatch_stack() or torch._C._dispatch_tls_is_dispatch_key_included(
        torch._C.DispatchKey.PreDispatch
    ):
        return "a dispatch mode"
    return "torch.jit.trace" if torch._C._is_tracing() else None


# The public increment_version() is a Python wrapper round this.
mark_written = torch._C._increment_version


def overwrite(buffer: Tensor, value: Tensor) -> None:
    """`buffer.copy_(value)`, also where torch.func forbids writing to a tensor that it captured."""
    if not torch.compiler.is_compiling() and is_transforming():
        functorch = torch._C._functorch
        target, source = buffer, value
        while functorch.is_gradtrackingtensor(target):
            target = functorch.get_unwrapped(target)
        while functorch.is_gradtrackingtensor(source) or functorch.is_functionaltensor(source):
            source = functorch.get_unwrapped(source)
        if not any(map(functorch.is_functorch_wrapped_tensor, (target, source))):
            with torch._C._DisableFuncTorch():
                target.copy_(source)
            return
    buffer.copy_(value)


def current_stream(device: int) -> int:
    """The raw handle. torch.cuda.current_stream() builds an object, which takes microseconds."""
    return torch._C._cuda_getCurrentRawStream(device)


def is_compiling_to_run() -> bool:
    """True under torch.compile, and False under export, whose graphs must run without us."""
    return torch.compiler.is_dynamo_compiling() and not _dynamo_is_exporting()


def _dynamo_is_exporting() -> bool:
    # torch.compiler.is_exporting() is missing from 2.6.
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().export


# What torch.compiler.assume_constant_result() does, without its slow import of Dynamo.
_dynamo_is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]
