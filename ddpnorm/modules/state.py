"""What a module's state is.

State is kept in tables: a module's buffers, parameters and plain attributes, and the lists, dicts
and records among those. Those hold tensors, numbers, NumPy's arrays and random number generators.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import random
import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from enum import Enum
from functools import partial
from logging import Logger
from numbers import Number
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._compat.module import (
    MODULE_ATTRIBUTES,
    TorchNormBase,
    TorchParametrization,
    is_sharded,
    own_buffers,
    own_parameters,
    spectral_hooks,
)
from .._compat.tensor import is_partitioned, version, view_base
from ..distributed.sync_layers import BOOKKEEPING, GUARD
from ..ops.memory import bytes_of, plain_address
from .norm_base import NormBase
from .spectral_base import PowerIteration
from .variants import FrozenBatchNorm2d

_NOT_STATE = MODULE_ATTRIBUTES | {GUARD, "_ddpnorm_rules"}
_NOT_OUR_LAYERS_STATE = _NOT_STATE | BOOKKEEPING | {"_cached"}
_OUR_LAYERS = (NormBase, FrozenBatchNorm2d, PowerIteration)
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_NONE: frozenset[str] = frozenset()
_DICTS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
_COLLECTIONS = (list, set, collections.deque)
_CONSTANTS = (Number, bytes, PurePath, Enum, type, FunctionType, BuiltinFunctionType)
# These have attributes, but none that is a module's state.
_NO_CONTAINERS = (Tensor, nn.Module, ModuleType, Logger, random.Random)
_MOST_VALUES = 4096  # in a helper when it is first seen. More is taken for a data set.
ATOMS = frozenset({int, float, bool, str, type(None), torch.dtype, torch.device})

# Where a tensor is: a module, the attribute's name, and any indices or keys within that.
Place = tuple[Any, ...]

_helpers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def tables_of(module: nn.Module) -> list[tuple[dict[str, Any], frozenset[str]]]:
    """Return the dicts that hold a module's own state, each with the names in it to ignore."""
    ignored = _NOT_OUR_LAYERS_STATE if isinstance(module, _OUR_LAYERS) else _NOT_STATE
    parameters = own_parameters(module)
    if hooks := spectral_hooks(module):  # each call makes their weights anew
        ignored = ignored.union(hook.name for hook in hooks)
    if is_sharded(module) or any(map(is_partitioned, parameters.values())):
        # FSDP and ZeRO gather and free parameters as they need. FSDP1 makes them attributes.
        views = (name for name, value in vars(module).items() if _is_view(value))
        return [(own_buffers(module), _NONE), (vars(module), ignored.union(views))]
    return [(own_buffers(module), _NONE), (vars(module), ignored), (parameters, _NONE)]


def attribute_table(module: nn.Module) -> tuple[dict[str, Any], frozenset[str]]:
    return tables_of(module)[1]


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    table, ignored = attribute_table(module)
    return {name: value for name, value in table.items() if name not in ignored}


def _is_view(value: Any) -> bool:
    return isinstance(value, Tensor) and view_base(value) is not None


def container_in(value: Any) -> Any:
    """Return the list or dict in which `value` holds state, or None if it is no such holder."""
    if type(value) in _DICTS or type(value) in _COLLECTIONS:
        return value
    attributes = getattr(value, "__dict__", None)
    if type(attributes) is not dict or isinstance(value, _NO_CONTAINERS):
        return None
    # Any other object, such as a trainer or a data set, is not the module's to roll back.
    is_record = isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(value)
    kinds = set(map(type, attributes.values()))
    holds_data = any(issubclass(kind, Tensor) or is_array(kind) for kind in kinds)
    return attributes if is_record or holds_data or (kinds and _is_helper(value)) else None


def _is_helper(value: Any) -> bool:
    """Return whether an object is plain data, or was when first seen. A history may grow."""
    if _helpers.get(id(value)) is value:
        return True
    if not _is_plain_data(value):
        return False
    with contextlib.suppress(TypeError):  # it takes no weak reference
        _helpers[id(value)] = value
    return True


def _is_plain_data(root: Any) -> bool:
    """Return whether an object is small, and leads to no module, trained parameter or resource."""
    found, seen, room = [root], set(), _MOST_VALUES
    for value in found:
        if id(value) in seen or isinstance(value, _CONSTANTS) or is_array(type(value)):
            continue
        seen.add(id(value))
        if isinstance(value, Tensor) and not is_trained(value):
            continue
        if isinstance(value, (dict, tuple, *_COLLECTIONS)):
            contents = value.values() if isinstance(value, dict) else value
        elif as_generator(value):
            continue
        elif hasattr(value, "__dict__") and not isinstance(value, _NO_CONTAINERS):
            contents = vars(value).values()
        else:
            return False
        if (room := room - len(contents)) < 0:
            return False
        found += [each for each in contents if type(each) not in ATOMS]
    return True


def can_change_unseen(value: Any) -> bool:
    """Return whether a value can be changed in place, other than by one of torch's functions."""
    if isinstance(value, tuple):
        return any(map(can_change_unseen, value))
    return container_in(value) is not None or bool(as_generator(value)) or is_array(type(value))


def leaves_in(
    value: Any, place: Place = (), skipped: Container[object] = ()
) -> Iterator[tuple[Place, Any]]:
    """Yield what nested containers hold, but for `skipped` types, with its keys after `place`."""
    waiting, seen = [(place, value)], set()
    while waiting:
        place, value = waiting.pop()
        container = value if isinstance(value, tuple) else container_in(value)
        if container is None:
            yield place, value
        elif id(value) not in seen:
            seen.add(id(value))
            items = container.items() if isinstance(container, dict) else enumerate(container)
            waiting += [((*place, key), each) for key, each in items if type(each) not in skipped]


def places_in(value: Any, place: Place = ()) -> dict[Place, Tensor]:
    """Return the tensors in nested containers, by their keys after `place`."""
    return {at: leaf for at, leaf in leaves_in(value, place, ATOMS) if isinstance(leaf, Tensor)}


def state_tensors(modules: Iterable[nn.Module]) -> dict[Place, Tensor]:
    """Return every tensor in the modules' own tables, but for the parameters that train."""
    found: dict[Place, Tensor] = {}
    for module in modules:
        for table, ignored in tables_of(module):
            for name in table.keys() - ignored:
                if isinstance(value := table.get(name), Tensor):
                    if not is_trained(value) and not is_lazy(value):
                        found[module, name] = value
                elif type(value) not in ATOMS:
                    found.update(places_in(value, (module, name)))
    return found


def spectral_norm_of(module: nn.Module, name: str) -> Any:
    """Return the hook or the parametrization whose vector this is, or None."""
    if isinstance(module, TorchParametrization):
        return module
    return next(
        (hook for hook in spectral_hooks(module) if name in (f"{hook.name}_u", f"{hook.name}_v")),
        None,
    )


def is_statistic(module: nn.Module, name: str) -> bool:
    return name in _STATISTICS and isinstance(module, TorchNormBase | FrozenBatchNorm2d)


def is_norms_state(module: nn.Module, name: str) -> bool:
    return is_statistic(module, name) or spectral_norm_of(module, name) is not None


def is_trained(tensor: Tensor) -> bool:
    return tensor.requires_grad and tensor.is_leaf


class StateVersions:
    """Tells which of some modules' tensors have been assigned or written since they were added."""

    def __init__(self) -> None:
        self._modules: list[nn.Module] = []
        self._before: dict[Place, tuple[Tensor, int | None]] = {}

    def add(self, modules: list[nn.Module]) -> list[Tensor]:
        self._modules += modules
        tensors = state_tensors(modules)
        self._before.update((place, (t, version(t))) for place, t in tensors.items())
        return list(tensors.values())

    def changed(self, written: Container[int] = ()) -> dict[Place, Tensor]:
        """`written` has the addresses of any storages written without a new version."""
        changed = {}
        for place, tensor in state_tensors(self._modules).items():
            old, old_version = self._before.get(place, (None, None))
            is_written = version(tensor) != old_version or plain_address(tensor) in written
            if old is not tensor or is_written:
                changed[place] = tensor
        return changed


def _is_numpys(kind: type, name: str) -> bool:
    return kind.__name__ == name and kind.__module__.partition(".")[0] == "numpy"


def is_array(kind: type) -> bool:
    return _is_numpys(kind, "ndarray")


def bytes_of_array(array: Any) -> Tensor | None:
    """Return all the memory that a writable array of numbers shares with its views, or None."""
    if not is_array(type(array)):
        return None
    while is_array(type(array.base)):
        array = array.base
    if isinstance(array.base, Tensor):
        return bytes_of(array.base)
    if array.dtype.hasobject or not (array.flags.writeable and array.flags.forc and array.size):
        return None
    return torch.from_numpy(array.ravel("K").view("uint8"))


def array_like(memory: Tensor, array: Any, old_memory: Tensor) -> Any:
    """Return the part of `memory` that `array` is of `old_memory`."""
    offset = array.ctypes.data - old_memory.data_ptr()
    return type(array)(array.shape, array.dtype, memory.numpy(), offset, array.strides)


class GeneratorAccess(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]


def as_generator(value: Any) -> GeneratorAccess | None:
    """Return how to read and set the state of one of torch's, Python's or NumPy's generators."""
    if isinstance(value, torch.Generator) or _is_numpys(type(value), "RandomState"):
        return GeneratorAccess(value.get_state, value.set_state)
    if type(value) is random.Random:
        return GeneratorAccess(value.getstate, value.setstate)
    if _is_numpys(type(value), "Generator"):
        bits = value.bit_generator
        return GeneratorAccess(partial(getattr, bits, "state"), partial(setattr, bits, "state"))
    return None
