"""The private parts of process groups, of torch's DDP wrapper and its reducer, and of `Join`."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.join import Join, JoinHook
from torch.nn.parallel import DistributedDataParallel as TorchDDP

from . import describe_missing, find, find_or_warn
from .autograd import ENGINE_NAMES, frames
from .dynamo import warn_while_tracing
from .tensor import is_readable

# Without any one of these, the wrapper would leave gradients unaveraged.
_NEEDED = [
    *ENGINE_NAMES,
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
missing_for_wrapper = [name for name in _NEEDED if find(name) is None]


# Newer releases deprecate the older name.
_NAME = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
_start_gather = find("torch.ops._c10d_functional.all_gather_into_tensor")
_wait = find("torch.ops._c10d_functional.wait_tensor")
_RESOLVE_GROUP = "torch.distributed.distributed_c10d._resolve_process_group"
_resolve_group = find(_RESOLVE_GROUP)
_assert_async = find("torch._assert_async")
_NO_ASSERTION = f"{describe_missing('torch._assert_async')}, so ranks out of step only get NaN"

default_store = find_or_warn(
    "torch.distributed.distributed_c10d._get_default_store",
    lambda: None,
    "check can't compare ranks",
)


def collectives_so_far(group: Any) -> int:
    """Return how many collectives a group has made, or 0 if it doesn't count them."""
    try:
        return group._get_sequence_number_for_group()
    except (AttributeError, RuntimeError):
        return 0


def group_named(name: str) -> dist.ProcessGroup:
    """Return the group with this `group_name`. A compiled graph can hold the name, but no group."""
    if _resolve_group is None:
        raise RuntimeError(f"{describe_missing(_RESOLVE_GROUP)}, to compile a synchronized layer")
    return _resolve_group(name)


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail without the host reading `condition`. Inductor leaves this out on torch 2.6."""
    if _assert_async is None:
        warn_while_tracing(_NO_ASSERTION)
    else:
        _assert_async(condition, message)


def all_gather_flat(record: Tensor, ranks: int, group: dist.ProcessGroup) -> Tensor:
    if not is_readable(record) and _start_gather is not None and _wait is not None:
        # What Dynamo turns the call below into, but can't inside a backward on 2.6.
        return _wait(_start_gather(record, ranks, group.group_name))
    records = record.new_empty(ranks * record.numel())
    getattr(dist, _NAME)(records, record, group=group)
    return records


def gathers_when_called(module: nn.Module) -> bool:
    """Return whether `fully_shard` was applied to this very module."""
    fsdp = sys.modules.get("torch.distributed.fsdp")  # which is slow to import
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def in_compiled_autograd() -> bool:
    return getattr(_compiled_autograd(), "in_compiled_autograd_region", False)


@functools.cache
def _compiled_autograd() -> Any:
    return find("torch._dynamo.compiled_autograd")


def python_reducer() -> str | None:
    """Return the compiler's setting, if it tells DDP to reduce from traceable hooks."""
    setting = str(getattr(find("torch._dynamo.config"), "optimize_ddp", None))
    return setting if setting.startswith("python_reducer") else None


def comm_hook_names(wrapper: Any) -> list[str]:
    """Return the name of each communication hook that is written in Python."""
    return [getattr(hook, "__name__", "") for hook, _ in getattr(wrapper, "_comm_hooks", ())]


def ignored_names(module: nn.Module) -> Iterable[str]:
    """Return the names of the tensors that DDP would leave alone, if it wrapped this module."""
    return getattr(module, "_ddp_params_and_buffers_to_ignore", ())


def set_ignored_names(module: Any, names: list[str]) -> None:
    module._ddp_params_and_buffers_to_ignore = names


class Buckets:
    """torch's C++ reducer with its autograd hooks removed, so that Python decides when to send."""

    def __init__(self, reducer: Any, parameters: list[Tensor], sparse: list[bool]) -> None:
        reducer._remove_autograd_hooks()
        self.parameters = parameters
        self.reducer = reducer
        self._sparse = sparse

    def open(self) -> None:
        self.reducer.prepare_for_backward([])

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
        self.reducer._autograd_hook(index)

    def rebuild(self) -> None:
        """Regroup by the order in which rank 0 first sent. This is a collective."""
        self.reducer._rebuild_buckets()


class ReducerStandIn:
    """What other code finds as `wrapper.reducer`. Its `prepare_for_backward` calls `arm`."""

    def __init__(self, reducer: Any, arm: Callable[[], None]) -> None:
        self.torchs, self._arm = reducer, arm

    def prepare_for_backward(self, outputs: list[Tensor]) -> None:
        self._arm()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.torchs, name)


@contextlib.contextmanager
def without_stand_in(wrapper: Any) -> Iterator[None]:
    """Surround those of torch's methods that hand the reducer to C++."""
    stand_in, wrapper.reducer = wrapper.reducer, wrapper.reducer.torchs
    try:
        yield
    finally:
        wrapper.reducer = stand_in


_PIPELINING = "torch.distributed.pipelining"


def run_pipelines_weight_step() -> bool:
    """If a pipeline stage is arming the reducer for the weight half of a backward, run that now.

    That half adds the results of `autograd.grad` to `.grad` by hand, so no hook could follow it.
    """
    frame = next((f for f in frames() if f.f_globals.get("__package__") == _PIPELINING), None)
    if frame is None or frame.f_locals["backward_type"] != "weight":
        return False
    groups = frame.f_locals["bwd_kwargs"]["param_groups"]
    frame.f_globals["stage_backward_weight"](frame.f_locals["self"].submod.parameters(), groups)
    groups.clear()  # which leaves the stage's own call nothing to do
    return True


def has_entered_torchs_join(wrapper: Any) -> bool:
    """Return whether torch's wrapper is, or has been, inside `join()`. It isn't told of the end."""
    return getattr(getattr(wrapper, "_join_config", None), "enable", False)


def forget_buckets_in_hooks(wrapper: TorchDDP) -> None:
    """Make PowerSGD start its errors and factors afresh, since it keeps them by bucket."""
    for _, state in wrapper._comm_hooks:
        for name in ("error_dict", "p_memory_dict", "q_memory_dict"):
            getattr(state, name, {}).clear()


def clones_outputs(wrapper: TorchDDP) -> bool:
    return getattr(wrapper, "_ddp_sink_clone", True)


def broadcast_from_last(wrapper: TorchDDP, is_candidate: bool) -> int:
    """Give all ranks the model of the highest rank that is a candidate, and return that rank."""
    wrapper._sync_final_model(is_candidate)
    return wrapper._authoritative_rank


def new_buckets(wrapper: TorchDDP) -> Buckets:
    """Give a wrapper a new reducer, for all that now requires grad. This makes no collective."""
    parameters, sparse = TorchDDP._build_params_for_reducer(wrapper)
    names = TorchDDP._build_debug_param_to_name_mapping(wrapper, parameters)
    TorchDDP._ddp_init_helper(wrapper, parameters, sparse, names, False)
    hooks, wrapper._comm_hooks = wrapper._comm_hooks, []
    for hook, state in hooks:
        TorchDDP.register_comm_hook(wrapper, state, hook)
    if (builtin := vars(wrapper).get("_builtin_comm_hook")) is not None:
        TorchDDP._register_builtin_comm_hook(wrapper, builtin)
    return Buckets(wrapper.reducer, parameters, sparse)


# Join tells a joinable neither when its block starts nor that an exception ended it.


def arguments_of_calling_join() -> dict[str, Any]:
    """Return the arguments, with `self`, of the Join whose constructor is asking for hooks."""
    for frame in frames():
        if frame.f_code is Join.__init__.__code__:
            return dict(frame.f_locals)
    raise RuntimeError("expected join_hook() to be called by torch's Join")


def surround_join(
    context: Any, scope: Callable[[Callable[[], None]], AbstractContextManager[None]]
) -> None:
    """Run the block of a `join` in `scope(finish)`, which calls torch's own exit."""
    base: Any = type(context)
    context.__class__ = _surrounded(base)
    context._ddpnorm_scope = scope


def join_hooks_of(context: Any) -> list[JoinHook]:
    return context._join_hooks


@functools.cache
def _surrounded(base: Any) -> type:
    class Surrounded(base):
        def __enter__(self) -> None:
            super().__enter__()
            finish = functools.partial(super().__exit__, None, None, None)
            self._ddpnorm_entered = self._ddpnorm_scope(finish)
            self._ddpnorm_entered.__enter__()

        def __exit__(self, *error: Any) -> None:
            self.__dict__.pop("_ddpnorm_entered").__exit__(*error)

    return type(base.__name__, (Surrounded,), {})
