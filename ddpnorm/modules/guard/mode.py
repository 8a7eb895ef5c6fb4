"""Watches the operators of a protected call, so that no later write reaches what autograd saves."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from ..._compat.autograd import SHOWS_PACKING, next_node_number
from ..._compat.checkpoint import (
    find_regions,
    has_saved_tensor_hooks,
    is_from_checkpointing,
    is_starting_checkpoint,
    recomputed_function,
    replace_recomputed,
)
from ..._compat.modes import (
    function_modes,
    is_torchs_function,
    name_of,
    without_function_modes,
    written_tensors,
)
from ..._compat.module import all_modules, own_buffers
from ..._compat.tensor import tensors_in
from ...ops.functional import BatchNormArguments, instance_norm
from ...ops.memory import SMALL, keep_before_write, plain_address, shared_copy, unseen
from ..state import places_in, state_tensors
from . import lost_gradients
from .attributes import Attributes
from .batch_norm import redirected_batch_norm
from .call import Call
from .saved_state import SavedState

_SIZES = frozenset({"dim", "size", "numel", "is_contiguous"})
_GET_DATA = Tensor.data.__get__  # type: ignore[attr-defined]
# Frozen parameters that a call has written. Most are never written, and are too large to copy.
_changing_parameters = WeakTensorKeyDictionary()

Listener = Callable[["StateMode"], None]


class StateMode(TorchFunctionMode):
    """The mode of the outermost protected call on a thread, which those inside it share."""

    def __init__(
        self,
        on_own_operator: Listener,
        before_checkpoint: Listener,
        on_use: Callable[[StateMode, Tensor, Tensor], None],
    ) -> None:
        """The listeners let `replay` follow the checkpoints that calls start.

        Args:
            on_own_operator: Runs before a call's first operator in a region that it started.
            before_checkpoint: Runs when one of torch's checkpoints is about to start.
            on_use: Runs before any operator in such a region, for each argument that shares its
                memory with a tensor of the state. It is given both.
        """
        super().__init__()
        self.calls: list[Call] = []
        self.written: set[int] = set()  # the addresses of the state that has been written
        self.running_statistics: set[int] = set()  # those that F.batch_norm has been given
        self.on_next_event: Callable[[], None] | None = None  # an operator, a call or an access
        self._state: dict[int, Tensor] = {}  # by address
        self._unscanned: list[nn.Module] = []  # read when first needed: many calls never ask
        self._saved = SavedState()
        self._on_own_operator, self._before_checkpoint = on_own_operator, before_checkpoint
        self._on_use = on_use
        self.has_checkpoints = False  # a call has started one, or is about to
        self.attributes: dict[nn.Module, Attributes] = {}  # as of the last such checkpoint

    def follow_regions(self) -> None:
        """Let the innermost call see the regions that have started or ended since it last did."""
        if self.on_next_event is not None:
            callback, self.on_next_event = self.on_next_event, None
            callback()
        if self.calls[-1].must_follow_regions():
            with without_function_modes():
                self.calls[-1].follow_regions(self.owner_of)

    def before_own_code(self) -> None:
        """Prepare for the innermost call's own code to use its state."""
        self.follow_regions()
        call = self.calls[-1]
        if call.awaits_snapshot:
            call.awaits_snapshot = False
            self._on_own_operator(self)

    def begin_call(self, call: Call, modules: Iterable[nn.Module] | None = None) -> None:
        """Make `call` the innermost. The first turns the mode on, for `modules` or its subtree."""
        if self.calls:
            call.callers = (*self.calls[-1].callers, self.calls[-1].module)
            self._unscanned.append(call.module)
        else:
            self._unscanned += all_modules(call.module) if modules is None else modules
            self.__enter__()
        self.calls.append(call)

    def end_call(self) -> None:
        call = self.calls.pop()
        if not self.calls:
            self.__exit__(None, None, None)
        with without_function_modes():
            call.end(self.owner_of, is_outermost=not self.calls)
            if is_grad_enabled():
                self._keep_if_saved(call)

    def _keep_if_saved(self, call: Call) -> None:
        """Search the graph of a call that has ended, if something else holds any of its state."""
        # Hooks have taken what was saved. In older torch, looking would recompute a checkpoint.
        if has_saved_tensor_hooks() or (self.has_checkpoints and not SHOWS_PACKING):
            return
        # A full scan would slow small layers, and any write has made one.
        known: list[Tensor | None] = [] if self.calls else [*self._state.values()]
        for module in [call.module] if self.calls else self._unscanned:
            known += own_buffers(module).values()
        for tensor in known:
            if tensor is not None and self._saved.is_held(tensor) and self.is_state(tensor):
                state = [*state_tensors(call.modules).values()]
                outputs = [*places_in(call.output).values(), *state]
                return self._saved.keep_in_graph(outputs, call.first_node, state, self.owner_of)

    def is_running(self, module: nn.Module) -> bool:
        """Return whether the innermost call is this module's, in the same regions as now."""
        return self.calls[-1].module is module and self.calls[-1].is_in_no_new_region()

    def add_state(self, tensors: Iterable[Tensor]) -> None:
        self._state.update((plain_address(tensor), tensor) for tensor in tensors)
        self._state.pop(0, None)

    def state(self) -> dict[int, Tensor]:
        """Return a tensor of the state for each address."""
        if self._unscanned:
            modules, self._unscanned = self._unscanned, []
            with without_function_modes():
                self.add_state(state_tensors(modules).values())
        return self._state

    def owner_of(self, tensor: Tensor) -> Tensor | None:
        """Return the state that shares this tensor's memory, unless that is large and constant."""
        owner = None if tensor.requires_grad else self.state().get(plain_address(tensor))
        is_large_parameter = isinstance(owner, nn.Parameter) and owner.nbytes > SMALL
        return None if is_large_parameter and owner not in _changing_parameters else owner

    def is_state(self, tensor: Tensor) -> bool:
        return self.owner_of(tensor) is not None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_compiling():
            return self._run(func, args, kwargs) if func is F.batch_norm else func(*args, **kwargs)
        name = name_of(func)
        if name in _SIZES:
            return func(*args, **kwargs)
        if is_from_checkpointing(frame := sys._getframe(1)):
            if is_starting_checkpoint(frame):
                self._before_checkpoint(self)
            return func(*args, **kwargs)
        if name == "__get__":
            if self.has_checkpoints:  # such as `.data`, whose result is another tensor
                self._report_uses(args)
            result = func(*args, **kwargs)
            if func == _GET_DATA and self.is_state(result):
                self._saved.note_alias(result)
            return result

        self.before_own_code()
        if self.has_checkpoints:
            self._report_uses([*args, *kwargs.values()])
        written = written_tensors(func, args, kwargs)
        for tensor in written:
            self._before_write(tensor)
        if name in ("numpy", "__array__"):  # whose result can be written unseen
            keep_before_write(args[0])
        if name == "__set__" and self.is_state(args[0]):
            func(*args)
            return self.add_state(args[:1])  # `.data` may have given it new memory
        if func is F.batch_norm:
            self.running_statistics.update(map(plain_address, written))
        if is_grad_enabled():
            tensors = tensors_in([*args, *kwargs.values()])
            lost_gradients.note_use(name, tensors)
            if len(tensors) > 1 and (read := self._may_be_saved(func, tensors, written)):
                return self._run_on_copies(func, args, kwargs, read)
        return self._run(func, args, kwargs)

    def _report_uses(self, arguments: Any) -> None:
        for tensor in tensors_in(arguments):
            owner = self.state().get(address := plain_address(tensor))
            if owner is not None and plain_address(owner) == address and not tensor.requires_grad:
                self.follow_regions()
                self._on_use(self, tensor, owner)

    def _may_be_saved(
        self, func: Any, tensors: list[Tensor], written: list[Tensor]
    ) -> dict[int, Tensor]:
        """Return, by `id`, the state that an operator only reads and that autograd may save."""
        constants = [tensor for tensor in tensors if not tensor.requires_grad]
        if not (0 < len(constants) < len(tensors) and is_torchs_function(func)):
            return {}
        skipped = set(map(id, written))
        return {id(t): t for t in constants if id(t) not in skipped and self.is_state(t)}

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func is F.batch_norm:
            arguments = BatchNormArguments(*args, **kwargs)
            return redirected_batch_norm(self.calls[-1].module, arguments, self._is_repeatable())
        return (instance_norm if func is F.instance_norm else func)(*args, **kwargs)

    def _is_repeatable(self) -> bool:
        """Return whether any recomputation of the running code will have this mode on too."""
        call = self.calls[-1]
        if is_compiling() or call.is_in_no_new_region():
            return True
        return all(call.began_in(r) or recomputed_function(r) for r in find_regions().recording)

    def _run_on_copies(self, func: Any, args: Any, kwargs: Any, read: dict[int, Tensor]) -> Any:
        with unseen():
            copies = {key: shared_copy(tensor) for key, tensor in read.items()}
        result = self._run(func, _replaced(args, copies), _replaced(kwargs, copies))
        addresses = set(map(plain_address, copies.values()))
        if addresses.isdisjoint(map(plain_address, tensors_in(result))):
            return result
        return self._run(func, args, kwargs)  # it makes a view, as `buffer.to(input)` may

    def _before_write(self, tensor: Tensor) -> None:
        keep_before_write(tensor)
        region = self.calls[-1].regions.replaying
        if region is None and tensor.grad_fn is not None:  # autograd follows such a write itself
            return
        if (owner := self.state().get(address := plain_address(tensor))) is None:
            return
        self.written.add(address)
        if isinstance(owner, nn.Parameter):
            _changing_parameters[owner] = True
        has_nodes = next_node_number() != self.calls[0].first_node
        if has_nodes and self._saved.is_held(owner):
            self._saved.note_write(owner)
        if region is not None:  # it may have saved this state
            with unseen():
                replace_recomputed(
                    region, lambda t: t.clone() if plain_address(t) == address else t
                )


def _replaced(value: Any, copies: dict[int, Tensor]) -> Any:
    if type(value) is dict:
        return {key: _replaced(each, copies) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_replaced(each, copies) for each in value)
    return copies.get(id(value), value)


def active_mode() -> StateMode | None:
    for mode in reversed(function_modes()):
        if type(mode) is StateMode:
            return mode
    return None
