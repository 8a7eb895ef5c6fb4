"""A `DistributedDataParallel` that averages every backward."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms.join import JoinHook

from .._compat import ddp as compat
from . import joining, refusals
from .averaging import Averager
from .synchronised import identify_layers

_STOCK = inspect.signature(nn.parallel.DistributedDataParallel.__init__)


class DistributedDataParallel(compat.ManualDDP):
    """A drop-in for `torch.nn.parallel.DistributedDataParallel`, with all of its arguments.

    After every backward, `.grad` is what one process would get from the mean of all ranks'
    losses, provided that all ranks run the same number of backwards, or do so inside `join()`.
    `autograd.grad` stays local.

    - Unused parameters need no flag, and may differ by rank and by step.
    - The forward makes no collective. Unless buffer broadcast is off, buffers are synced as by
      `ddpnorm.sync_buffers` at the end of each backward that averages.
    - `no_sync` works around the forward, the backward or both.
    - Parameters may be frozen at any time, and thawed when all ranks do so at the same step.
    - `mixed_precision` and `delay_all_reduce_named_params` raise `NotImplementedError`.

    Args:
        module: The model.
        *args: Those of torch's wrapper, by position or by name.
        always_overlap: Send gradients during the backward even when it makes other collectives,
            as synchronised layers do. Only for models whose ranks all use the same parameters.

    Example:
        >>> model = ddpnorm.DistributedDataParallel(nn.Linear(4, 2))
        >>> output = model(torch.randn(3, 4))
        >>> output[:, 0].mean().backward(retain_graph=True)
        >>> output[:, 1].mean().backward()
    """

    always_overlap = False
    _expects_unused = False

    def __init__(
        self, module: nn.Module, *args: Any, always_overlap: bool = False, **kwargs: Any
    ) -> None:
        # By name, because positions differ between releases.
        _, *named = _STOCK.bind(self, module, *args, **kwargs).arguments.items()
        options = dict(named)
        refusals.check_options(module, options)
        expects_unused = bool(options.get("find_unused_parameters"))
        # To the reducer these only say which hooks to wait for, and it has none.
        options.update(find_unused_parameters=False, static_graph=False)
        options["module"] = _with_something_to_train(module, options.get("device_ids"))
        super().__init__(**options)
        if self.module is not module:
            self._swap_module(module, placeholders=1)
            self._take_over(compat.Buckets(self.reducer, [], []))
        self.always_overlap, self._expects_unused = always_overlap, expects_unused
        identify_layers(module)

    __init__.__signature__ = _STOCK.replace(  # type: ignore[attr-defined]
        parameters=[
            *_STOCK.parameters.values(),
            inspect.Parameter("always_overlap", inspect.Parameter.KEYWORD_ONLY, default=False),
        ]
    )

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        refusals.check_comm_hook(hook)
        super().register_comm_hook(state, hook)

    def join_hook(self, **kwargs: Any) -> JoinHook:
        return joining.hook_for(
            self, self._averager, kwargs.get("divide_by_initial_world_size", True)
        )

    @property
    def require_manual_backward_finalization(self) -> bool:
        return False

    @require_manual_backward_finalization.setter
    def require_manual_backward_finalization(self, required: bool) -> None:
        if required:
            refusals.refuse("require_manual_backward_finalization")

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        del state["_averager"]  # Unpickling builds a new reducer, and takes it over.
        return state

    def _take_over(self, buckets: compat.Buckets) -> None:
        if "_averager" in vars(self):
            self._stop_averaging()
        self._averager = Averager(self, buckets)

    def _before_module(self, inputs: object) -> None:
        self._averager.forget_failed_backward()
        if torch.is_grad_enabled():
            self._averager.before_forward(inputs)

    def _after_module(self, outputs: object) -> object:
        return self._averager.after_forward(outputs) if torch.is_grad_enabled() else outputs

    def _stop_averaging(self) -> None:
        self._averager.retire()

    def _group_changed(self) -> None:
        self._take_over(self._averager.buckets)

    def _asked_for(self, option: str) -> None:
        refusals.refuse(option)


class _WithPlaceholder(nn.Module):
    """Stands in for a frozen module, since the constructor insists on something to train."""

    def __init__(self, module: nn.Module, device: torch.device | int | str) -> None:
        super().__init__()
        self.placeholder = nn.Parameter(torch.zeros(1, device=device))
        self.frozen = module
        compat.set_ignored_names(self, [f"frozen.{name}" for name in compat.ignored_names(module)])


def _with_something_to_train(module: nn.Module, device_ids: Sequence[Any] | None) -> nn.Module:
    ignored = set(compat.ignored_names(module))
    if any(p.requires_grad for name, p in module.named_parameters() if name not in ignored):
        return module
    devices = [tensor.device for tensor in (*module.parameters(), *module.buffers())]
    return _WithPlaceholder(module, (devices or device_ids or ["cpu"])[0])
