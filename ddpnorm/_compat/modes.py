"""What is watching the operators that run, and how to work unwatched. Torch has no way to ask."""

import contextlib
import threading
from collections.abc import Iterator

from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling

from . import find, find_or_warn, warn_missing
from .dynamo import is_compiling_to_run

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
