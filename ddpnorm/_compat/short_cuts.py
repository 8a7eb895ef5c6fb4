"""Calls a plain layer in a `cached` block without torch's code for hooks or parametrizations.

That code costs a small layer more than its kernels do. A short cut goes where `module.compile()`
puts its own call. Unless all is as it was on entry it makes torch's call, in which CachedWeight
tells a checkpoint of the use, or says what has changed.
"""

import sys
from collections.abc import Sequence
from functools import partial
from threading import get_ident
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as every_module
from torch.nn.utils.parametrize import ParametrizationList

from .checkpoints import may_be_in_checkpoint
from .layers import CALL_SLOT, MODULE_GETATTR

HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def _find_known_call() -> Any:
    """Torch's call of a module, unless it may run a kind of hook that a short cut would miss."""
    call = getattr(nn.Module, "_call_impl", None)
    names = call.__code__.co_names if hasattr(call, "__code__") else ()  # type: ignore[union-attr]
    known = {*HOOKS, *(f"_global{name}" for name in HOOKS)}
    return call if {name for name in names if name.endswith("_hooks")} == known else object()


KNOWN_CALL = _find_known_call()


class _ShortCut(partial[Any]):
    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the model is outside the block


def lend(modules: Sequence[nn.Module], norms: Sequence[Any]) -> None:
    thread = get_ident()
    for module, norm in zip(modules, norms, strict=False):
        call = _call_chain if type(module) is ParametrizationList else _call_hooked
        module.__dict__[CALL_SLOT] = _ShortCut(call, module, norm, thread)


def take_back(modules: Sequence[nn.Module]) -> None:
    for module in modules:
        own = module.__dict__
        if type(own.get(CALL_SLOT)) is _ShortCut:  # unless it has been compiled since
            del own[CALL_SLOT]


def _call_hooked(module: Any, hook: Any, thread: int, /, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling():
        return module._call_impl(*args, **kwargs)
    own = module.__dict__
    source = own["_parameters"].get("weight_orig")
    weight = _current_weight(hook.__dict__.get("_cached"), source, own["training"], thread)
    if (
        weight is None
        or len(own["_forward_pre_hooks"]) != 1
        or own["_forward_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or nn.Module.__getattr__ is not MODULE_GETATTR
    ):
        return _as_called(module)._call_impl(*args, **kwargs)
    own["weight"] = weight
    return module.forward(*args, **kwargs)


def _call_chain(chain: Any, link: Any, thread: int) -> Any:
    """As under parametrize.cached(), a hook added to either of these waits for the block's end."""
    if is_dynamo_compiling():
        return chain._call_impl()
    own, state = chain.__dict__, link.__dict__
    source = own["_parameters"].get("original")
    weight = _current_weight(state.get("_cached"), source, state["training"], thread)
    if weight is None or own["_modules"] != {"0": link}:
        return _as_called(chain)._call_impl()
    return weight


def _current_weight(cached: Any, source: Any, training: bool, thread: int) -> Tensor | None:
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
            or get_ident() != thread
            or may_be_in_checkpoint()
        )
    except RuntimeError:  # it keeps no version, or has no memory
        return None
    return None if is_in_doubt else weight


def _as_called(module: Any) -> Any:
    """`module`, or the replica that was called. DataParallel's have their originals' short cuts.

    They run on other threads, and so always come here.
    """
    caller = sys._getframe(2).f_locals.get("self")
    return caller if type(caller) is type(module) else module
