"""Gives a plain layer its weight in a `cached` block without torch's code for hooks and the like.

That code costs a small layer more than its kernels do. Unless all is as it was on entry, a short
cut goes torch's way, on which CachedWeight tells a checkpoint of the use, or says what has changed.
"""

import inspect
import sys
from collections.abc import Callable, Iterable
from functools import partial
from operator import itemgetter
from threading import get_ident
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as every_module
from torch.nn.utils import parametrize

from .checkpoints import may_be_in_checkpoint
from .compiler import leave_frame_uncompiled
from .layers import CALL_SLOT, MODULE_GETATTR

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_hooks_of = itemgetter(*_HOOKS)


def _find_known_call() -> Any:
    """Torch's call of a module, unless it may run a kind of hook that a short cut would miss."""
    call = getattr(nn.Module, "_call_impl", None)
    names = call.__code__.co_names if hasattr(call, "__code__") else ()  # type: ignore[union-attr]
    known = {*_HOOKS, *(f"_global{name}" for name in _HOOKS)}
    return call if {name for name in names if name.endswith("_hooks")} == known else object()


KNOWN_CALL = _find_known_call()


class _ShortCut(partial[Any]):
    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the model is outside the block


def lend_calls(hooked: Iterable[tuple[nn.Module, Any]]) -> None:
    """Put a short cut where `module.compile()` puts its own call, given each layer and its hook."""
    thread = get_ident()
    for module, hook in hooked:
        module.__dict__[CALL_SLOT] = _ShortCut(_call_hooked, module, hook, thread)


def take_back_calls(hooked: Iterable[tuple[nn.Module, Any]]) -> None:
    for module, _ in hooked:
        own = module.__dict__
        if type(own.get(CALL_SLOT)) is _ShortCut:  # unless it has been compiled since
            del own[CALL_SLOT]


def shorten_reads(parametrized: Iterable[nn.Module]) -> None:
    """Put a short cut before torch's `weight` property, in the class that torch made for a layer.

    It stays after the block, since each change to a class drops Python's cached lookups in it.
    """
    if getattr(parametrize.ParametrizationList, "_call_impl", None) is KNOWN_CALL:
        for module in parametrized:
            _replace_getter(type(module), parametrize.__name__, _reader)


def restore_read(module: nn.Module) -> None:
    _replace_getter(type(module), __name__, inspect.unwrap)


def _replace_getter(kind: Any, author: str, replacement: Callable[[Any], Any]) -> None:
    """Only if the Python module called `author` defined the one that `weight` has."""
    weight = kind.__dict__.get("weight")
    if type(weight) is property and weight.fget.__module__ == author:
        kind.weight = weight.getter(replacement(weight.fget))


def _call_hooked(module: Any, hook: Any, thread: int, /, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling():
        return module._call_impl(*args, **kwargs)
    own = module.__dict__
    source = own["_parameters"].get("weight_orig")
    weight = _current_weight(hook.__dict__.get("_cached"), source, own["training"])
    if (
        weight is None
        or len(own["_forward_pre_hooks"]) != 1
        or own["_forward_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or get_ident() != thread
    ):
        return _as_called(module)._call_impl(*args, **kwargs)
    own["weight"] = weight
    return module.forward(*args, **kwargs)


def _reader(usual: Callable[[Any], Tensor]) -> Callable[[Any], Tensor]:
    @leave_frame_uncompiled
    def read(module: Any) -> Any:
        if is_dynamo_compiling():
            return usual(module)
        try:
            chains = module.__dict__["_modules"]["parametrizations"].__dict__["_modules"]
            chain = chains["weight"].__dict__
            link, source = chain["_modules"]["0"].__dict__, chain["_parameters"]["original"]
            weight = _current_weight(link.get("_cached"), source, link["training"])
            is_usual = weight is None or len(chain["_modules"]) > 1 or parametrize._cache_enabled
        except (KeyError, AttributeError):  # the layer has been rebuilt, or torch has changed
            is_usual = True
        return usual(module) if is_usual or any(_hooks_of(chain) + _hooks_of(link)) else weight

    read.__wrapped__ = usual  # type: ignore[attr-defined]
    return read


@leave_frame_uncompiled
def _current_weight(cached: Any, source: Any, training: bool) -> Tensor | None:
    """The block's weight, unless something has changed or needs to see the call."""
    if cached is None or (weight := cached.output) is None or source is not cached.source:
        return None
    try:
        is_in_doubt = (
            cached.was_stepped
            or training != cached.training
            or (source._version, source.data_ptr()) != cached.stamp
            or source.requires_grad != weight.requires_grad
            or every_module._global_forward_hooks
            or every_module._global_forward_pre_hooks
            or every_module._global_backward_hooks
            or every_module._global_backward_pre_hooks
            or nn.Module.__getattr__ is not MODULE_GETATTR
            or may_be_in_checkpoint()
        )
    except (RuntimeError, AttributeError):  # it keeps no version, or has no memory
        return None
    return None if is_in_doubt else weight


def _as_called(module: Any) -> Any:
    """`module`, or the replica that was called. DataParallel's have their originals' short cuts.

    They run on other threads, and so always come here.
    """
    caller = sys._getframe(2).f_locals.get("self")
    return caller if type(caller) is type(module) else module
