"""A protected call in a compiled graph.

The graph computes from copies of the buffers, for the reason given in ops/compile.py. In a
checkpoint it begins with an operator that takes the snapshot, as an eager call would.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._compat import dynamo
from ..._compat.dynamo import is_compiling_to_run, not_compiled
from ..._compat.module import all_modules, hooked_vector_names, own_buffers
from ..._compat.tensor import view_base
from ...distributed.sync_layers import GUARD
from ...ops.compile import define_in_order, is_replayable, opaque_copies
from ...ops.functional import Redirect
from ..norm_base import NormBase
from ..spectral_base import PowerIteration
from .batch_norm import redirected_batch_norm
from .mode import active_mode
from .replay import add_to_snapshots

# All protected modules. A graph knows one only by its key.
instances: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_by_key: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_is_in_call = False  # only ever True while Dynamo traces


def run_traced(module: nn.Module, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    global _is_in_call

    def redirected() -> Any:
        with Redirect(partial(redirected_batch_norm, module)):
            if isinstance(module, NormBase):
                return _without_key(module, method, args, kwargs)
            return method(*args, **kwargs)

    if _is_in_call or not is_compiling_to_run():  # an exporter keeps track of writes itself
        return redirected()
    if dynamo.guard_in_opaque_checkpoint:
        _break_graph()
    is_in_checkpoint = is_replayable()
    if not (is_in_checkpoint or torch.is_grad_enabled()):
        return redirected()

    places = _buffers_to_copy(module)
    if is_in_checkpoint:
        tensors = [t for m in module.modules() for t in _own_tensors(m) if not t.requires_grad]
        _take_snapshot(getattr(module, GUARD)._buffers_key, tensors)
    _is_in_call = True
    try:
        return _on_copies(places, redirected)
    finally:
        _is_in_call = False


def _without_key(layer: Any, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `method` with the layer's key hidden, so that it makes no copies of these copies."""
    key, layer._key = layer._key, None
    output = method(*args, **kwargs)
    layer._key = key
    return output


@not_compiled
def _break_graph() -> None:
    pass


def _own_tensors(module: nn.Module) -> list[Tensor]:
    return [*module.buffers(recurse=False), *module.parameters(recurse=False)]


def _buffers_to_copy(root: nn.Module) -> list[tuple[Any, str, Tensor]]:
    """Return each buffer for which a copy can stand in, after its table and its name."""
    places = []
    for module in root.modules():
        is_ours = isinstance(module, NormBase) and getattr(module, GUARD, None) is None
        if not (is_ours or isinstance(module, PowerIteration)):  # those make their own copies
            vectors = hooked_vector_names(module)
            table = own_buffers(module)
            for name, buffer in table.items():
                if buffer is not None and name not in vectors and _is_dense(buffer):
                    places.append((table, name, buffer))
    bases = [view_base(buffer) for _, _, buffer in places]
    return [
        place
        for place, base in zip(places, bases, strict=True)
        if base is None and not any(place[2] is other for other in bases)
    ]


def _is_dense(buffer: Tensor) -> bool:
    if buffer.requires_grad or buffer.layout != torch.strided:
        return False
    return buffer.is_contiguous() or 0 not in buffer.stride()


def _on_copies(places: list[tuple[Any, str, Tensor]], call: Callable[[], Any]) -> Any:
    buffers: list[Tensor] = []
    for _, _, buffer in places:
        if not any(buffer is other for other in buffers):
            buffers.append(buffer)
    if not buffers:
        return call()
    pairs = list(zip(buffers, opaque_copies(buffers), strict=True))
    for table, name, buffer in places:
        for real, copy in pairs:
            if buffer is real:
                table[name] = copy
    output = call()
    for table, name, _ in places:
        for real, copy in pairs:
            if table[name] is copy:
                table[name] = real
    for real, copy in pairs:
        real.copy_(copy)
    return output


def _snapshot(key: Tensor, tensors: list[Tensor]) -> None:
    """Take the snapshot. Reading `tensors` keeps the graph from writing any of them first."""
    if id(key) not in _by_key:
        guards = ((vars(module).get(GUARD), module) for module in list(instances))
        _by_key.update((id(guard._buffers_key), module) for guard, module in guards if guard)
    add_to_snapshots(all_modules(_by_key[id(key)]), active_mode())


_take_snapshot = define_in_order("snapshot", "Tensor key, Tensor[] tensors", _snapshot)
