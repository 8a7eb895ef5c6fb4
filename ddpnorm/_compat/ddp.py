"""The private parts of torch that averaging gradients and syncing buffers rely on."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from . import engine
from .compiler import not_compiled
from .private import describe_missing, find

# Without any one of these, the wrapper would leave gradients unaveraged.
_NEEDED = [
    *engine.NAMES,
    *(
        f"torch.distributed.Reducer.{name}"
        for name in ("_remove_autograd_hooks", "_autograd_hook", "_rebuild_buckets")
    ),
    *(
        f"torch.nn.parallel.DistributedDataParallel.{name}"
        for name in (
            "_pre_forward",
            "_post_forward",
            "_build_params_for_reducer",
            "_ddp_init_helper",
        )
    ),
]
_missing = [name for name in _NEEDED if find(name) is None]

_count_storage_users = find("torch._C._storage_Use_Count")  # 2.6: CUDA builds only.
_count_users = find("torch.Tensor._use_count")
_flatten = find("torch._utils._flatten_dense_tensors")
_unflatten = find("torch._utils._unflatten_dense_tensors")
_copy_all = find("torch._foreach_copy_")


def in_compiled_autograd() -> bool:
    return getattr(_compiled_autograd(), "in_compiled_autograd_region", False)


@functools.cache
def _compiled_autograd() -> Any:
    return find("torch._dynamo.compiled_autograd")


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def may_be_saved(tensor: Tensor) -> bool:
    """False only if nothing else, and so no autograd graph, holds the tensor or its memory."""
    if _count_storage_users is None or _count_users is None or _count_users(tensor) > 1:
        return True
    storage = tensor.untyped_storage()
    return bool(_count_storage_users(storage._cdata) > 2)  # `tensor` and `storage` are two.


# One call for a whole list: a Python loop over a model's buffers would show in every step.


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    return _flatten(tensors) if _flatten else torch.cat([tensor.flatten() for tensor in tensors])


def unflatten(flat: Tensor, like: Sequence[Tensor]) -> Sequence[Tensor]:
    if _unflatten:
        return _unflatten(flat, like)
    return list(map(Tensor.view_as, flat.split([tensor.numel() for tensor in like]), like))


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets and _copy_all:
        _copy_all(targets, sources)
    else:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def all_modules(root: nn.Module) -> list[nn.Module]:
    """`root.modules()` in another order and several times faster, since it builds no names."""
    found, seen = [root], {id(root), id(None)}
    for module in found:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)  # type: ignore[arg-type]
    return found


def own_parameters(module: nn.Module) -> Iterable[Tensor | None]:
    """`parameters(recurse=False)`, without its generators."""
    return module._parameters.values()


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """`named_buffers(recurse=False)`, without its generators."""
    return module._buffers


def ignored_names(module: nn.Module) -> Iterable[str]:
    """The parameters and buffers, below this module, that DDP was told to leave alone."""
    return vars(module).get("_ddp_params_and_buffers_to_ignore", ())


def has_python_comm_hook(wrapper: DistributedDataParallel) -> bool:
    return bool(wrapper._comm_hooks)


class Buckets:
    """torch's C++ reducer with its autograd hooks removed, so that Python decides when to send."""

    def __init__(self, reducer: Any, parameters: list[Tensor], sparse: list[bool]) -> None:
        reducer._remove_autograd_hooks()
        self.parameters = parameters
        self._reducer = reducer
        self._sparse = sparse

    def open(self) -> None:
        if torch.is_grad_enabled():  # Inside a backward, this means `create_graph`.
            advice = "Use torch.autograd.grad(create_graph=True), and backward() on the result"
            refuse("backward(create_graph=True)", "the reducer isn't differentiable", advice)
        self._reducer.prepare_for_backward([])

    def send(self, index: int) -> None:
        """Hand over one `.grad`; None counts as zeros. A bucket goes out once it is full.

        After the last one, the reducer queues an end-of-task callback that writes the means.
        """
        if self._sparse[index] and (parameter := self.parameters[index]).grad is None:
            no_rows = parameter.new_empty((1, 0), dtype=torch.long)
            no_values = parameter.new_empty((0, *parameter.shape[1:]))
            parameter.grad = torch.sparse_coo_tensor(
                no_rows, no_values, parameter.shape, check_invariants=False
            )
        self._reducer._autograd_hook(index)

    def rebuild(self) -> None:
        """Regroup by the order in which rank 0 first sent. This is a collective."""
        self._reducer._rebuild_buckets()


class ManualDDP(DistributedDataParallel):
    """Stock DDP, changed to accept more modules and to hand its reducer to `_take_over`."""

    def __init__(self, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        # By name, because positions differ between releases.
        signature = inspect.signature(DistributedDataParallel)
        options = signature.bind(module, *args, **kwargs).arguments
        _refuse_unsupported(module, options)
        # Both only tell the reducer which hooks to wait for, and it has none.
        options.update(find_unused_parameters=False, static_graph=False)
        options["module"] = _with_something_to_train(module, options.get("device_ids"))
        super().__init__(**options)
        if self.module is not module:
            self.module = module
            self.parameters_to_ignore = set(ignored_names(module))
            self._module_parameters = self._module_parameters[1:]

    functools.update_wrapper(__init__, DistributedDataParallel.__init__, ())  # Lends its signature.

    def _take_over(self, buckets: Buckets) -> None:
        raise NotImplementedError

    def _before_module(self, inputs: object) -> None:
        raise NotImplementedError

    def _after_module(self, outputs: object) -> None:
        raise NotImplementedError

    # Stock's forward is kept, because `torch.compile` knows to step over it and to split graphs
    # at bucket boundaries. All of its collectives are in these two.

    @not_compiled
    def _pre_forward(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if self.device_ids:
            (args, *_), (kwargs, *_) = self.to_kwargs(args, kwargs, self.device_ids[0])
        self._before_module((args, kwargs))
        return args, kwargs

    @not_compiled
    def _post_forward(self, output: Any) -> Any:
        self._after_module(output)
        return output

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
            super()._ddp_init_helper([_placeholder(self.device)], [False], *args)
        if isinstance(self.module, _WithPlaceholder):
            parameters = []
        self._take_over(Buckets(self.reducer, parameters, sparse))

    def _set_static_graph(self) -> None:
        """The usual workaround for reused parameters, which need none here."""

    def _register_buffer_comm_hook(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse("_register_buffer_comm_hook", "its hook runs in the forward")

    def _register_fused_optim(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse("_register_fused_optim", "it would step on gradients that are incomplete")


def refuse(
    option: str, reason: str, advice: str = "Use torch's DDP, under which ddpnorm's layers work too"
) -> NoReturn:
    raise NotImplementedError(
        f"ddpnorm.DistributedDataParallel does not support {option}: {reason}. {advice}."
    )


def _refuse_unsupported(module: nn.Module, options: dict[str, Any]) -> None:
    if _missing:
        refuse("this release of torch", describe_missing(_missing[0]))
    for name in ("mixed_precision", "delay_all_reduce_named_params", "param_to_hook_all_reduce"):
        if options.get(name) is not None:
            refuse(name, "it reduces gradients from hooks of its own")
    if any(hasattr(parameter, "_in_backward_optimizers") for parameter in module.parameters()):
        refuse("_apply_optimizer_in_backward", "it would step on gradients that are incomplete")

    optimize_ddp = getattr(find("torch._dynamo.config"), "optimize_ddp", None)
    if str(optimize_ddp).startswith("python_reducer"):
        refuse(f"optimize_ddp={optimize_ddp!r}", "it reduces from hooks of its own")


def _canonical_alias(parameter: Tensor) -> Tensor:
    """The same memory, with stride 1 in every dimension of size 1, where it means nothing."""
    if type(parameter) is not nn.Parameter or 1 not in parameter.shape:
        return parameter
    strides = [1 if n == 1 else s for n, s in zip(parameter.shape, parameter.stride(), strict=True)]
    return parameter.detach().as_strided(parameter.shape, strides)


def _placeholder(device: torch.device | int | str) -> nn.Parameter:
    return nn.Parameter(torch.zeros(1, device=device))


class _WithPlaceholder(nn.Module):
    """Stands in for a frozen module, since the constructor insists on something to train."""

    def __init__(self, module: nn.Module, device: torch.device | int | str) -> None:
        super().__init__()
        self.placeholder = _placeholder(device)
        self.frozen = module
        self._ddp_params_and_buffers_to_ignore = [f"frozen.{n}" for n in ignored_names(module)]


def _with_something_to_train(module: nn.Module, device_ids: Sequence[Any] | None) -> nn.Module:
    ignored = set(ignored_names(module))
    if any(p.requires_grad for name, p in module.named_parameters() if name not in ignored):
        return module
    devices = [tensor.device for tensor in (*module.parameters(), *module.buffers())]
    return _WithPlaceholder(module, (devices or device_ids or ["cpu"])[0])
