"""Questions for Dynamo about the graph that it is tracing, and ways to keep it out of code."""

import contextlib
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_compiling

from . import find, warn_missing
from .checkpoint import is_in_checkpoint, is_in_opaque_checkpoint

_Function = TypeVar("_Function", bound=Callable[..., Any])

INDUCTOR_KEEPS_ASSERTIONS = torch.__version__ >= "2.13"

_TRANSLATOR = "torch._dynamo.symbolic_convert.InstructionTranslator.current_tx"
# The public decorator imports the compiler, which takes seconds.
_disable = find("torch._disable_dynamo") or torch.compiler.disable
# Before 2.8 the getter drops a reference to what it returns, which in time crashes Python.
_HAS_GETTER = torch.__version__ >= "2.8"
_ACCESSOR = "get_eval_frame_callback" if _HAS_GETTER else "set_eval_frame"
FRAME_CALLBACK = f"torch._C._dynamo.eval_frame.{_ACCESSOR}"
_accessor = find(FRAME_CALLBACK)


def _callback_through_setter() -> object:
    callback = _accessor(None)
    _accessor(callback)
    return callback


_frame_callback = _accessor if _HAS_GETTER else _accessor and _callback_through_setter
_is_intercepting_frames = _frame_callback or (lambda: "torch._dynamo" in sys.modules)


# Dynamo guards on an attribute of a Python module by reading it before each call of the graph. So
# as attributes of this module, these functions can tell a graph what it has no way to compute.
guards: dict[str, Callable[[], bool | None]] = {
    "guard_in_checkpoint": is_in_checkpoint,
    "guard_in_opaque_checkpoint": is_in_opaque_checkpoint,
}


def __getattr__(name: str) -> bool:
    if not name.startswith("guard_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return bool(guards.get(name, bool)())


def not_compiled(function: _Function) -> _Function:
    """Keep Dynamo out of a function. Hooks need this, since a compiled step may call `backward`."""
    return cast(_Function, _disable(function))


def call_uncompiled(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function with Dynamo kept out of it, without importing the compiler for that."""
    if torch.compiler.is_dynamo_compiling() or _is_intercepting_frames():
        return _call_uncompiled(function, args, kwargs)
    return function(*args, **kwargs)


def _call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


_call_uncompiled = not_compiled(_call)


def is_in_compiled_call() -> bool:
    """Return whether a graph is being traced, or this is Python that runs between two graphs."""
    return is_compiling() or _is_intercepting_frames() is not None


def call_before_compiling(callback: Callable[..., None]) -> None:
    """Have Dynamo call this before it looks at a frame's arguments, until it is next reset."""
    if (module := sys.modules.get("torch._dynamo.callback")) is not None:
        handler = module.callback_handler
        if callback not in handler.start_callbacks:
            handler.register_start_callback(callback)


def eagerly() -> contextlib.AbstractContextManager[Any]:
    """Within this, compiled code runs as it was written."""
    if "torch._dynamo" not in sys.modules:  # then nothing is compiled
        return contextlib.nullcontext()
    return torch.compiler.set_stance("force_eager")


def run_while_tracing(function: _Function) -> _Function:
    """Do what torch.compiler.assume_constant_result() does, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def left_in_graph(function: _Function) -> _Function:
    """Do what torch.compiler.allow_in_graph() does, but import the compiler only once it runs."""

    @run_while_tracing
    def allow() -> None:
        torch.compiler.allow_in_graph(function)

    holder = [function]  # torch 2.6 would classify a closure's function before allow() has run

    def call(*args: Any) -> Any:
        allow()
        return holder[0](*args)

    return cast(_Function, call)


def is_compiling_to_run() -> bool:
    """Return True under torch.compile, and False under export, whose graphs run without us."""
    return torch.compiler.is_dynamo_compiling() and not _dynamo_is_exporting()


@run_while_tracing
def warn_while_tracing(message: str) -> None:
    """Warn as the graph is traced, since Dynamo can't trace `warnings.warn`."""
    warnings.warn(message, stacklevel=2)


@run_while_tracing
def _dynamo_is_exporting() -> bool:
    # torch.compiler.is_exporting() is missing from 2.6.
    try:
        return bool(find(_TRANSLATOR)().export)
    except (TypeError, AttributeError):
        warn_missing(_TRANSLATOR, "export needs strict=False, and compiled layers are slower")
        return False


@run_while_tracing
def will_be_run_again() -> bool:
    """Return whether the traced code is in a checkpoint that the backend will run as it stands.

    A backend built on AOTAutograd puts the recomputation in the backward's graph instead, without
    its side effects. But before torch 2.13 it may recompute what an inner checkpoint has saved.
    """
    try:
        in_checkpoint = "checkpoint" in str(
            find(_TRANSLATOR)().output.current_tracer.source_fn_stack
        )
    except (TypeError, AttributeError):
        return True
    is_rewritten = backend_name().startswith(("inductor", "aot_", "cudagraphs"))
    return in_checkpoint and not (is_rewritten and torch.__version__ >= "2.13")


@run_while_tracing
def is_compiling_only(function_name: str) -> bool:
    """Return whether the traced graph starts in a function of this name, and so ends with it."""
    try:
        return bool(find(_TRANSLATOR)().f_code.co_name == function_name)
    except (TypeError, AttributeError):
        return True


@run_while_tracing
def uses_cudnn() -> bool:
    return torch.backends.cudnn.enabled


@run_while_tracing
def backend_name() -> str:
    """Return the name of the backend that will get the traced graph, or "" if it has none."""
    try:
        backend = find(_TRANSLATOR)().output.compiler_fn
    except (TypeError, AttributeError):
        return ""
    # Under DDP, the backend belongs to an object that splits the graph first.
    splitter = getattr(getattr(backend, "__wrapped__", backend), "__self__", None)
    backend = getattr(splitter, "backend_compile_fn", backend)
    innermost = inspect.unwrap(backend)  # with fullgraph=True, torch 2.6 wraps it twice
    return getattr(backend, "_compiler_name", None) or getattr(innermost, "compiler_name", "")
