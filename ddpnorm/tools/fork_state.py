"""Runs a model without keeping what the calls do to its state."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from .._compat.dynamo import call_uncompiled
from .._compat.modes import written_tensors
from .._compat.module import all_modules
from ..distributed import held_buffers
from ..distributed.replicas import require_module
from ..modules.snapshot import Snapshot
from ..ops.memory import keep_before_write


class _KeepBeforeWrites(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in () if is_compiling() else written_tensors(func, args, kwargs or {}):
            keep_before_write(tensor)
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def fork_state(model: nn.Module) -> Iterator[None]:
    """`torch.random.fork_rng` for a model: on exit, its state is as it was on entry.

    State is the buffers, frozen parameters and plain attributes of every module in it. Trained
    parameters and gradients keep their changes. For ddpnorm's layers and protected modules, the
    backward of a call in the block may come after it. Other modules' would raise.

    Args:
        model: Any module.

    Example:
        >>> layer = ddpnorm.BatchNorm1d(3)
        >>> with ddpnorm.fork_state(layer):
        ...     loss = layer(torch.randn(4, 3)).square().sum()
        >>> loss.backward()
        >>> layer.num_batches_tracked
        tensor(0)
    """
    require_module(model)
    call_uncompiled(held_buffers.release, model)
    snapshot = call_uncompiled(Snapshot, all_modules(model))
    try:
        with _KeepBeforeWrites() if snapshot.awaits_writes() else contextlib.nullcontext():
            yield
    finally:
        call_uncompiled(held_buffers.drop, all_modules(model))
        call_uncompiled(snapshot.restore)
