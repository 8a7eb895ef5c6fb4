"""`ddpnorm.DistributedDataParallel` under Hugging Face's Accelerate."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
from torch import nn

from ._frameworks import needs
from .distributed.parallel import DistributedDataParallel

with needs("accelerate", "Accelerate"):
    import accelerate

__all__ = ["Accelerator"]


class Accelerator(accelerate.Accelerator):
    """Accelerate's `Accelerator`, which wraps models in `ddpnorm.DistributedDataParallel`.

    Args:
        *args: Those of `accelerate.Accelerator`.
        **kwargs: Likewise.

    Example:
        >>> accelerator = ddpnorm.accelerate.Accelerator()
        >>> model = accelerator.prepare(ddpnorm.convert(nn.BatchNorm1d(4), sync=True))
    """

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # It names torch's class in the middle of a long method, which has no hook. So run that
        # method with another `torch` among its globals, which no other code or thread sees.
        method = super().prepare_model.__func__
        parallel = _Overlay(nn.parallel, DistributedDataParallel=DistributedDataParallel)
        names = {**method.__globals__, "torch": _Overlay(torch, nn=_Overlay(nn, parallel=parallel))}
        ours = FunctionType(method.__code__, names, None, method.__defaults__, method.__closure__)
        prepared = ours(self, model, *args, **kwargs)
        if type(prepared) is nn.parallel.DistributedDataParallel and prepared is not model:
            raise RuntimeError(
                f"ddpnorm can't wrap models under Accelerate {accelerate.__version__}"
            )
        return prepared

    @staticmethod
    @contextlib.contextmanager
    def trigger_sync_in_backward(model: nn.Module) -> Iterator[None]:
        """Average this block's backwards, even if their forwards ran under `no_sync`."""
        is_ours = isinstance(model, DistributedDataParallel)
        trigger = _averaging if is_ours else accelerate.Accelerator.trigger_sync_in_backward
        with trigger(model):
            yield


class _Overlay:
    """A Python module, with some of its attributes replaced."""

    def __init__(self, module: object, **replacements: object) -> None:
        vars(self).update(replacements, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


@contextlib.contextmanager
def _averaging(wrapper: Any) -> Iterator[None]:
    reducer = wrapper._our_reducer
    before = wrapper.require_backward_grad_sync, reducer.overrides_no_sync
    wrapper.require_backward_grad_sync = reducer.overrides_no_sync = True
    try:
        yield
    finally:
        wrapper.require_backward_grad_sync, reducer.overrides_no_sync = before
