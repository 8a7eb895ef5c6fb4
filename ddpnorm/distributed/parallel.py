"""A `DistributedDataParallel` that averages every backward.

It overrides those of torch's private methods that build or arm the reducer.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.algorithms.join import JoinHook
from torch.nn.parallel import DistributedDataParallel as TorchDDP

from .._compat.distributed import Buckets, ignored_names, set_ignored_names, without_stand_in
from .._compat.dynamo import not_compiled
from .buffers import sync_buffers
from .join_hook import join_hook_for
from .reducer import Reducer, refusals
from .reducer.buffer_schedule import first_broadcast
from .sync_layers import identify_layers, is_our_layer

_SIGNATURE = inspect.signature(TorchDDP.__init__)


class DistributedDataParallel(TorchDDP):
    """A drop-in for `torch.nn.parallel.DistributedDataParallel`, with all of its arguments.

    After every backward, `.grad` is what one process would get from the mean of all ranks'
    losses, provided that all ranks run the same number of backwards, or do so inside `join()`.
    `autograd.grad` stays local.

    - Unused parameters need no flag, and may differ by rank and by step.
    - Norms' buffers, and those with a rule, are synced as by `ddpnorm.sync_buffers` at the end of
      each backward that averages. Other buffers take rank 0's values in the next forward.
    - A forward in eval mode or without grad makes no collective, so rank 0 can validate alone.
    - `no_sync` works around the forward, the backward or both.
    - Parameters may be frozen at any time, and unfrozen when all ranks do so at the same step.
    - `mixed_precision` and `delay_all_reduce_named_params` raise `NotImplementedError`.

    Args:
        module: The model.
        *args: Those of torch's wrapper, by position or by name.
        always_overlap: Send gradients during the backward even when it makes other collectives,
            as synchronized layers do. Only for models whose ranks all use the same parameters.

    Example:
        >>> model = ddpnorm.DistributedDataParallel(nn.Linear(4, 2))
        >>> output = model(torch.randn(3, 4))
        >>> output[:, 0].mean().backward(retain_graph=True)
        >>> output[:, 1].mean().backward()
    """

    def __init__(
        self, module: nn.Module, *args: Any, always_overlap: bool = False, **kwargs: Any
    ) -> None:
        # By name, because positions differ between releases.
        _, *named = _SIGNATURE.bind(self, module, *args, **kwargs).arguments.items()
        options = dict(named)
        refusals.check_options(module, options)
        self.always_overlap = always_overlap
        self._expects_unused = bool(options.get("find_unused_parameters"))
        # To torch's reducer these only say which hooks to wait for, and it has none.
        options.update(find_unused_parameters=False, static_graph=False)
        options["module"] = _with_something_to_train(module, options.get("device_ids"))
        with first_broadcast(module):
            super().__init__(**options)
        if self.module is not module:  # take the placeholder out again
            self.module, self._module_parameters = module, self._module_parameters[1:]
            self.parameters_to_ignore = set(ignored_names(module))
            self._take_over(Buckets(self._our_reducer.buckets.reducer, [], []))
        self._our_reducer.buffers.note_construction()
        identify_layers(module)

    __init__.__signature__ = _SIGNATURE.replace(  # type: ignore[attr-defined]
        parameters=[
            *_SIGNATURE.parameters.values(),
            inspect.Parameter("always_overlap", inspect.Parameter.KEYWORD_ONLY, default=False),
        ]
    )

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        refusals.check_comm_hook(hook)
        with without_stand_in(self):
            super().register_comm_hook(state, hook)

    def join_hook(self, **kwargs: Any) -> JoinHook:
        return join_hook_for(self._our_reducer, kwargs.get("divide_by_initial_world_size", True))

    @property
    def require_manual_backward_finalization(self) -> bool:
        return False

    @require_manual_backward_finalization.setter
    def require_manual_backward_finalization(self, required: bool) -> None:
        if required:
            refusals.refuse("require_manual_backward_finalization")

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        del state["_our_reducer"]  # unpickling builds a new reducer, and takes it over
        return state

    def _take_over(self, buckets: Buckets) -> None:
        if "_our_reducer" in vars(self):
            self._our_reducer.retire()
        self._our_reducer: Reducer = Reducer(
            self, buckets, self.always_overlap, self._expects_unused
        )

    # Torch's forward is kept, because `torch.compile` knows to step over it and to split graphs at
    # bucket boundaries. All of its collectives are in these two methods.

    @not_compiled
    def _pre_forward(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if self.device_ids:
            (args, *_), (kwargs, *_) = self.to_kwargs(args, kwargs, self.device_ids[0])
        self._our_reducer.before_forward((args, kwargs))
        return args, kwargs

    @not_compiled
    def _post_forward(self, output: Any) -> Any:
        return self._our_reducer.after_forward(output)

    # The constructor and unpickling call the next three in order. Between the first two the
    # constructor compares strides across ranks, so it is shown aliases with canonical ones.

    def _build_params_for_reducer(self) -> tuple[list[Tensor], list[bool]]:
        parameters, sparse = super()._build_params_for_reducer()
        return [_canonical_alias(parameter) for parameter in parameters], sparse

    def _build_debug_param_to_name_mapping(self, parameters: list[Tensor]) -> dict[int, str]:
        return super()._build_debug_param_to_name_mapping(super()._build_params_for_reducer()[0])

    def _ddp_init_helper(self, aliases: Any, sparse: Any, *args: Any) -> None:
        parameters, sparse = super()._build_params_for_reducer()
        if parameters:
            super()._ddp_init_helper(parameters, sparse, *args)
        else:  # Unpickling a frozen module.
            super()._ddp_init_helper(
                [nn.Parameter(torch.zeros(1, device=self.device))], [False], *args
            )
        self._comm_hooks = []  # An unpickled reducer has none.
        vars(self).pop("_builtin_comm_hook", None)
        self._take_over(Buckets(self.reducer, parameters, sparse))

    def _register_builtin_comm_hook(self, comm_hook_type: Any) -> None:
        with without_stand_in(self):
            super()._register_builtin_comm_hook(comm_hook_type)
        self._builtin_comm_hook = comm_hook_type

    def _remove_autograd_hooks(self) -> None:
        self._our_reducer.retire()

    def _update_process_group(self, new_process_group: Any) -> None:
        super()._update_process_group(new_process_group)
        self._take_over(self._our_reducer.buckets)

    def _passing_sync_batchnorm_handle(self, module: nn.Module) -> None:
        """Accept converted subclasses of nn.SyncBatchNorm, which torch refuses on the CPU."""
        layers = [layer for layer in module.modules() if isinstance(layer, nn.SyncBatchNorm)]
        if not all(map(is_our_layer, layers)):
            super()._passing_sync_batchnorm_handle(module)

    def _sync_buffers(self) -> None:
        """Follow the rules, where torch's method would overwrite what other ranks have added."""
        sync_buffers(self)

    def _set_static_graph(self) -> None:
        """Do nothing. This is the usual workaround for reused parameters, which need none here."""

    def _register_buffer_comm_hook(self, *args: Any, **kwargs: Any) -> None:
        refusals.refuse("_register_buffer_comm_hook")

    def _register_fused_optim(self, *args: Any, **kwargs: Any) -> None:
        refusals.refuse("_register_fused_optim")


def _canonical_alias(parameter: Tensor) -> Tensor:
    """Return the same memory with stride 1 in each dimension of size 1, where it means nothing."""
    if type(parameter) is not nn.Parameter or 1 not in parameter.shape:
        return parameter
    strides = [1 if n == 1 else s for n, s in zip(parameter.shape, parameter.stride(), strict=True)]
    return parameter.detach().as_strided(parameter.shape, strides)


class _WithPlaceholder(nn.Module):
    """Stands in for a frozen module, since the constructor insists on something to train."""

    def __init__(self, module: nn.Module, device: torch.device | int | str) -> None:
        super().__init__()
        self.placeholder = nn.Parameter(torch.zeros(1, device=device))
        self.frozen = module
        set_ignored_names(self, [f"frozen.{name}" for name in ignored_names(module)])


def _with_something_to_train(module: nn.Module, device_ids: Sequence[Any] | None) -> nn.Module:
    ignored = set(ignored_names(module))
    if any(p.requires_grad for name, p in module.named_parameters() if name not in ignored):
        return module
    devices = [tensor.device for tensor in (*module.parameters(), *module.buffers())]
    return _WithPlaceholder(module, (devices or device_ids or ["cpu"])[0])
