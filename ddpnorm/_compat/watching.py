"""What `check` needs and torch has no way to ask, such as a view of both runs of a checkpoint."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, Protocol
from unittest import mock

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.nn.modules import module as module_hooks

from . import describe_missing, find
from .autograd import may_ignore_statistics, running_node

_FIRST_RUN_HOOKS = "torch.utils.checkpoint._checkpoint_hook"
_FirstRunHooks = find(_FIRST_RUN_HOOKS)
_is_jit_tracing = find("torch.jit.is_tracing") or bool  # torch.jit is going away
_HOOKS_WITH_KWARGS = find("torch.nn.modules.module._global_forward_hooks_with_kwargs")

# These save workspaces or seeds, which they may leave partly uninitialized.
_SAVE_SCRATCH = ("Attention", "Ctc", "EmbeddingBag", "Rnn")


def is_recording() -> bool:
    """Return whether the JIT's tracer or a CUDA graph would record any operator that runs now."""
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return is_capturing or _is_jit_tracing()


def compiled_graphs() -> int:
    """Return how many graphs Dynamo has made in this process."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
    return counters.get("stats", {}).get("unique_graphs", 0)


def broadcasts_buffers(wrapper: Any) -> bool:
    own = vars(wrapper)
    return own.get("forward_sync_buffers", own.get("broadcast_buffers", True))


@contextlib.contextmanager
def after_each_module(hook: Callable[..., None]) -> Iterator[None]:
    """Call `hook(module, args, kwargs, output)`, or after an error `hook(module, args, None)`."""
    handle = module_hooks.register_module_forward_hook(hook, with_kwargs=True, always_call=True)
    # A compiled module warns of global hooks, and the script may have made warnings errors.
    with handle, mock.patch.object(module_hooks, "_has_any_global_hook", bool, create=True):
        try:
            yield
        finally:
            (_HOOKS_WITH_KWARGS or {}).pop(handle.id, None)  # the handle leaves this behind


def may_unpack_scratch() -> bool:
    """Return whether the running node may have saved constants that its gradient doesn't read."""
    node = running_node()
    if node is None or may_ignore_statistics(node):
        return True
    return any(word in node.name() for word in _SAVE_SCRATCH)


class Listener(Protocol):
    """Is told about one of torch's checkpoints. It must not raise."""

    def open(self) -> Any:
        """See the first run or a recomputation start, and return what stands for that run."""

    def close(self, run: Any, result: object) -> None:
        """See it end. The result is None if it raised, or if the checkpoint isn't reentrant."""

    def saved(self, number: int, tensor: Tensor) -> None:
        """See a tensor that a non-reentrant first run saves."""

    def recomputed(self, number: int, tensor: Tensor) -> None:
        """See what the backward gets in place of that tensor."""


@contextlib.contextmanager
def following_checkpoints(
    listen: Callable[[bool], Listener], note_loss: Callable[[str], None]
) -> Iterator[None]:
    """Give each of torch's checkpoints the listener `listen(preserve_rng_state)`.

    What it recomputes is wrapped after the first run, so around whatever `protect` has put there.
    """
    function: Any = torch.utils.checkpoint.CheckpointFunction
    forward = function.forward

    def start(ctx: Any, run: Callable[..., Any], preserves_rng: bool, *args: Any) -> Any:
        if torch.compiler.is_compiling():
            return forward(ctx, run, preserves_rng, *args)
        listener = listen(preserves_rng)
        result = _run(listener, forward, ctx, run, preserves_rng, *args)
        ctx.run_function = functools.partial(_run, listener, ctx.run_function)
        return result

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(function, "forward", staticmethod(start)))
        if _FirstRunHooks is None:
            note_loss(describe_missing(_FIRST_RUN_HOOKS))
        else:
            patches.enter_context(mock.patch(_FIRST_RUN_HOOKS, _listening_hooks(listen)))
        yield


def _run(listener: Listener, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    run, result = listener.open(), None
    try:
        result = function(*args, **kwargs)
    finally:
        listener.close(run, result)
    return result


def _listening_hooks(listen: Callable[[bool], Listener]) -> type:
    base: Any = _FirstRunHooks

    class Hooks(base):
        pack_hook: Any
        unpack_hook: Any

        def __init__(self, frame: Any) -> None:
            super().__init__(frame)
            pack, unpack, self._frame = self.pack_hook, self.unpack_hook, frame
            self._listener = listener = listen(_preserves_rng(frame.recompute_fn))

            # find_regions() knows this hook by its name, and reads `frame` from its closure.
            @functools.wraps(pack)
            def pack_and_tell(tensor: Tensor) -> Any:
                holder = pack(tensor)
                holder.number = len(frame.weak_holders)
                listener.saved(holder.number, tensor)
                return holder

            def unpack_and_tell(holder: Any) -> Tensor:
                tensor = unpack(holder)
                listener.recomputed(holder.number, tensor)
                return tensor

            self.pack_hook, self.unpack_hook = pack_and_tell, unpack_and_tell

        def __enter__(self) -> None:
            self._first_run = self._listener.open()
            super().__enter__()

        def __exit__(self, *error: Any) -> None:
            super().__exit__(*error)
            self._listener.close(self._first_run, None)
            frame = self._frame
            frame.recompute_fn = functools.partial(_run, self._listener, frame.recompute_fn)

    return Hooks


def _preserves_rng(recompute: Any) -> bool:
    names = recompute.__code__.co_freevars if inspect.isfunction(recompute) else ()
    name = "preserve_rng_state"
    return name not in names or recompute.__closure__[names.index(name)].cell_contents
