"""The private parts of torch that averaging gradients and syncing buffers rely on."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from . import engine
from .compiler import not_compiled
from .private import find, find_or_warn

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
            "_sync_final_model",
        )
    ),
]
missing = [name for name in _NEEDED if find(name) is None]

_count_storage_users = find("torch._C._storage_Use_Count")  # 2.6: CUDA builds only.
_count_users = find("torch.Tensor._use_count")
_copy_all = find("torch._foreach_copy_")

map_tensors: Callable[[Callable[[Tensor], Tensor], Any], Any] = functools.partial(
    find_or_warn(
        "torch.utils._pytree.tree_map_only",
        lambda kind, function, tree: function(tree) if isinstance(tree, kind) else tree,
        "backward(inputs=...) needs every rank to use one of those parameters",
    ),
    Tensor,
)


def in_compiled_autograd() -> bool:
    return getattr(_compiled_autograd(), "in_compiled_autograd_region", False)


@functools.cache
def _compiled_autograd() -> Any:
    return find("torch._dynamo.compiled_autograd")


def python_reducer() -> str | None:
    """The compiler's setting, if it tells DDP to reduce from traceable hooks."""
    setting = str(getattr(find("torch._dynamo.config"), "optimize_ddp", None))
    return setting if setting.startswith("python_reducer") else None


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(getattr(parameter, "_backward_hooks", True))


def has_accumulation_hooks(parameter: Tensor) -> bool:
    return bool(getattr(parameter, "_post_accumulate_grad_hooks", None))


def has_optimiser_in_backward(parameter: Tensor) -> bool:
    return hasattr(parameter, "_in_backward_optimizers")


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def may_be_saved_itself(tensor: Tensor) -> bool:
    """Return whether a graph may hold the tensor or a view of it. A `state_dict` holds neither."""
    return _count_users is None or _count_users(tensor) > 1


def may_be_saved(tensor: Tensor) -> bool:
    """Return whether anything else, such as an autograd graph, holds the tensor or its memory."""
    if _count_storage_users is None or may_be_saved_itself(tensor):
        return True
    storage = tensor.untyped_storage()
    return bool(_count_storage_users(storage._cdata) > 2)  # `tensor` and `storage` are two.


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """In one call: a Python loop over a model's buffers would show in every step."""
    if targets and _copy_all:
        _copy_all(targets, sources)
    else:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def all_modules(root: nn.Module) -> list[nn.Module]:
    """`root.modules()` in another order and several times faster, since it builds no names."""
    found, seen = [root], {id(root), id(None)}
    for module in found:
        if children := module._modules:
            for child in children.values():
                if (key := id(child)) not in seen:
                    seen.add(key)
                    found.append(child)  # type: ignore[arg-type]
    return found


def own_parameters(module: nn.Module) -> Iterable[Tensor | None]:
    """`parameters(recurse=False)`, without its generators."""
    return module._parameters.values()


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """`named_buffers(recurse=False)`, without its generators."""
    return module._buffers


def comm_hook_names(wrapper: Any) -> list[str]:
    return [getattr(hook, "__name__", "") for hook, _ in getattr(wrapper, "_comm_hooks", ())]


def is_in_torchs_join(wrapper: Any) -> bool:
    """Or has been. Torch's wrapper isn't told when that ends."""
    config = getattr(wrapper, "_join_config", None)
    return not isinstance(wrapper, ManualDDP) and getattr(config, "enable", False)


def ignored_names(module: nn.Module) -> Iterable[str]:
    """The parameters and buffers that DDP would leave alone, if it wrapped this module."""
    return getattr(module, "_ddp_params_and_buffers_to_ignore", ())


def set_ignored_names(module: Any, names: list[str]) -> None:
    module._ddp_params_and_buffers_to_ignore = names


class Buckets:
    """torch's C++ reducer with its autograd hooks removed, so that Python decides when to send."""

    def __init__(self, reducer: Any, parameters: list[Tensor], sparse: list[bool]) -> None:
        reducer._remove_autograd_hooks()
        self.parameters = parameters
        self._reducer = reducer
        self._sparse = sparse

    def open(self) -> None:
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
    """Stock DDP, with its private methods turned into the few that a subclass must supply."""

    def _take_over(self, buckets: Buckets) -> None:
        """The reducer has been built, by the constructor, by unpickling or by _new_buckets()."""
        raise NotImplementedError

    def _before_module(self, inputs: object) -> None:
        raise NotImplementedError

    def _after_module(self, outputs: object) -> object:
        raise NotImplementedError

    def _stop_averaging(self) -> None:
        raise NotImplementedError

    def _group_changed(self) -> None:
        raise NotImplementedError

    def _asked_for(self, option: str) -> None:
        """One of stock's private or newer features, which isn't being set up."""
        raise NotImplementedError

    def _swap_module(self, module: nn.Module, placeholders: int) -> None:
        """Put `module` in place of one that held it, and some parameters that came before it."""
        self.module = module
        self.parameters_to_ignore = set(ignored_names(module))
        self._module_parameters = self._module_parameters[placeholders:]

    def _new_buckets(self) -> Buckets:
        """Replace the reducer with one for all that now requires grad. This is no collective."""
        parameters, sparse = super()._build_params_for_reducer()
        names = super()._build_debug_param_to_name_mapping(parameters)
        super()._ddp_init_helper(parameters, sparse, names, False)
        hooks, self._comm_hooks = self._comm_hooks, []
        for hook, state in hooks:
            super().register_comm_hook(state, hook)
        if (builtin := vars(self).get("_builtin_comm_hook")) is not None:
            super()._register_builtin_comm_hook(builtin)
        return Buckets(self.reducer, parameters, sparse)

    def _has_python_comm_hook(self) -> bool:
        return bool(self._comm_hooks)

    def _clones_outputs(self) -> bool:
        return getattr(self, "_ddp_sink_clone", True)

    def _broadcast_from_last(self, is_candidate: bool) -> int:
        """Give all ranks the model of the highest candidate, and say which that is."""
        self._sync_final_model(is_candidate)
        return self._authoritative_rank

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
        return self._after_module(output)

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
        super()._register_builtin_comm_hook(comm_hook_type)
        self._builtin_comm_hook = comm_hook_type

    def _remove_autograd_hooks(self) -> None:
        self._stop_averaging()

    def _update_process_group(self, new_process_group: Any) -> None:
        super()._update_process_group(new_process_group)
        self._group_changed()

    def _passing_sync_batchnorm_handle(self, module: nn.Module) -> None:
        """It refuses torch's SyncBatchNorm on the CPU, where a converted subclass of that works."""
        layers = [layer for layer in module.modules() if isinstance(layer, nn.SyncBatchNorm)]
        if not all("_key" in vars(layer) for layer in layers):
            super()._passing_sync_batchnorm_handle(module)

    def _set_static_graph(self) -> None:
        """The usual workaround for reused parameters, which need none here."""

    def _register_buffer_comm_hook(self, *args: Any, **kwargs: Any) -> None:
        self._asked_for("_register_buffer_comm_hook")

    def _register_fused_optim(self, *args: Any, **kwargs: Any) -> None:
        self._asked_for("_register_fused_optim")


def _canonical_alias(parameter: Tensor) -> Tensor:
    """The same memory, with stride 1 in every dimension of size 1, where it means nothing."""
    if type(parameter) is not nn.Parameter or 1 not in parameter.shape:
        return parameter
    strides = [1 if n == 1 else s for n, s in zip(parameter.shape, parameter.stride(), strict=True)]
    return parameter.detach().as_strided(parameter.shape, strides)
