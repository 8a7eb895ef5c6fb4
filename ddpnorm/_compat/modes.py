"""What is watching the operators that run, how to work unwatched, and what an operator writes."""

import contextlib
import functools
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling

from . import find, find_or_warn, warn_missing
from .dynamo import is_compiling_to_run
from .tensor import tensors_in

_NEEDED = {
    name: find(name)
    for name in (
        "torch._C._are_functorch_transforms_active",
        "torch._C._len_torch_dispatch_stack",
        "torch._C._dispatch_tls_is_dispatch_key_included",
        "torch._C.DispatchKey.PreDispatch",
        "torch._C._is_torch_function_mode_enabled",
        "torch._C.DisableTorchFunction",
        "torch.autograd.forward_ad._current_level",
    )
}
(
    _transforms_active,
    _dispatch_modes,
    _key_included,
    _PRE_DISPATCH,
    _function_modes_are_on,
    _NoFunctionModes,
    _,
) = _NEEDED.values()
_missing = next((name for name, value in _NEEDED.items() if value is None), None)

is_profiling = find("torch.autograd._profiler_enabled") or bool

# A TorchFunctionMode may change any allocation, so none may be on around a kernel.
without_function_modes = _NoFunctionModes or contextlib.nullcontext
without_dispatch_modes = find_or_warn(
    "torch.utils._python_dispatch._disable_current_modes",
    contextlib.nullcontext,
    "a dispatch mode around one of a checkpoint's two runs may make it fail",
)
_without_transforms = find_or_warn(
    "torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack",
    contextlib.nullcontext,
    "a torch.func transform around a checkpoint's backward may make it fail",
)

_UNWRAPPING = {
    name: find(name)
    for name in (
        "torch._C._functorch.is_gradtrackingtensor",
        "torch._C._functorch.is_functionaltensor",
        "torch._C._functorch.is_functorch_wrapped_tensor",
        "torch._C._functorch.get_unwrapped",
        "torch._C._DisableFuncTorch",
    )
}


class _Thread(threading.local):
    unobserved = False


_thread = _Thread()


def is_watched() -> bool:
    """Return whether a TorchFunctionMode is on, or any tracer but the JIT's. This test is cheap."""
    return (
        is_dynamo_compiling()
        or _missing is not None
        or _function_modes_are_on()  # as under every tracer that comes before the dispatcher
        or _dispatch_modes() > 0
        or _transforms_active()
        or (forward_ad._current_level >= 0 and not _thread.unobserved)
    )


def active_tracer() -> str | None:
    """Name whatever needs to see each operator as it runs, and so can't see a kernel."""
    if is_compiling():
        return "torch.compile or torch.export"
    if _missing:
        warn_missing(_missing, "its layers run on torch's operators, more slowly")
        return f"a torch without {_missing}"
    if _transforms_active():
        return "a torch.func transform"
    if forward_ad._current_level >= 0 and not _thread.unobserved:
        return "forward-mode differentiation"
    if _dispatch_modes() or _key_included(_PRE_DISPATCH):
        return "a dispatch mode"
    return None


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide work from every active tracer. None of its tensors may belong to one."""
    previous, _thread.unobserved = _thread.unobserved, True
    try:
        with without_dispatch_modes(), _without_transforms():
            yield
    finally:
        _thread.unobserved = previous


def is_transforming() -> bool:
    """Return whether this is under torch.func."""
    return _transforms_active is not None and _transforms_active()


def is_jit_tracing(tensor: Tensor) -> bool:
    """Return whether the JIT is tracing, which makes sizes tensors. torch.jit is going away."""
    return isinstance(tensor.numel(), Tensor)


def is_exporting(tensor: Tensor) -> bool:
    """Return whether export, make_fx or the JIT's tracer is recording a graph for other tools."""
    if is_compiling():
        return not is_compiling_to_run()
    if _dispatch_modes is None or _dispatch_modes() or _missing or _key_included(_PRE_DISPATCH):
        from torch.fx.experimental.proxy_tensor import get_proxy_mode  # slow to import

        if get_proxy_mode() is not None:
            return True
    return is_jit_tracing(tensor)


def overwrite(buffer: Tensor, value: Tensor) -> None:
    """Copy `value` into `buffer`, even where torch.func forbids writes to what it has captured."""
    if is_compiling() or not is_transforming() or not _overwrite_captured(buffer, value):
        buffer.copy_(value)


def _overwrite_captured(buffer: Tensor, value: Tensor) -> bool:
    for name, function in _UNWRAPPING.items():
        if function is None:
            warn_missing(name, "under torch.func a layer in training needs its buffers passed in")
            return False
    tracks_grad, is_functional, is_wrapped, unwrap, outside_transforms = _UNWRAPPING.values()
    while tracks_grad(buffer):
        buffer = unwrap(buffer)
    while tracks_grad(value) or is_functional(value):
        value = unwrap(value)
    if is_wrapped(buffer) or is_wrapped(value):
        return False
    with outside_transforms():
        buffer.copy_(value)
    return True


function_modes: Callable[[], list[Any]] = find_or_warn(
    "torch.overrides._get_current_function_mode_stack",
    list,
    "protect misses a checkpoint of a function that isn't a module's method",
)

_OPERATORS = "add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|lshift|rshift"
_is_in_place = functools.cache(re.compile(f".*[^_]_|__(set|setitem|i({_OPERATORS}))__").fullmatch)
# These write to arguments without saying so in their names.
_updates_statistics = functools.cache(
    re.compile("batch_norm|instance_norm|moving_avg_obs|rrelu_with_noise").search
)


def name_of(function: Any) -> str:
    return getattr(function, "__name__", "call").partition(".")[0]


def written_tensors(function: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the arguments that one of torch's functions may write."""
    name = name_of(function)
    if _is_in_place(name) or kwargs.get("inplace"):
        return tensors_in(args[:1] or list(kwargs.values())[:1])
    if "out" in kwargs:
        return tensors_in(kwargs["out"])
    if name in ("embedding", "embedding_bag") and kwargs.get("max_norm") is not None:
        return tensors_in(args[1:2])
    if function is F.batch_norm:  # which passes only these two and the input by position
        return tensors_in(args[1:3] if kwargs.get("training") else ())
    return tensors_in((args[1:], kwargs)) if _updates_statistics(name) else []


def is_torchs_function(function: Any) -> bool:
    """Return False for an operator or another library's function, which may write anything."""
    module = getattr(function, "__module__", None) or "torch"  # a tensor's methods have none
    return module.partition(".")[0] == "torch" and not module.startswith("torch._ops")
