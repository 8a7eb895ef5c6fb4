"""Which parameters a wrapper answers for, as they are frozen, unfrozen, cast and replaced."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge
from torch.nn.parallel import DistributedDataParallel as TorchDDP
from torch.utils.hooks import RemovableHandle

from ..._compat.module import own_parameters


class _Hooked(NamedTuple):
    accumulator: Node  # A parameter has only a weak reference to it, and the hook lives on it.
    hook: RemovableHandle
    storage: weakref.ref[Any]  # A cast replaces both.

    def is_on(self, parameter: Tensor) -> bool:
        is_hooked = self.hook.hooks_dict_ref() is not None  # see UNPACKING_REMOVES_HOOKS
        return is_hooked and self.storage() is parameter.untyped_storage()


class ParameterHooks:
    """The hooks on a wrapper's parameters: the reducer's, and those that were then frozen."""

    def __init__(self, wrapper: TorchDDP, parameters: list[Tensor]) -> None:
        self._wrapper = wrapper
        named, listed = dict(wrapper.module.named_parameters()), set(parameters)
        self._frozen = [
            p
            for name, p in named.items()
            if p not in listed and name not in wrapper.parameters_to_ignore
        ]
        self.watched = [*parameters, *self._frozen]
        self._known = {id(p): p for p in (*parameters, *named.values())}
        self._dtypes = [parameter.dtype for parameter in parameters]
        self._hooked: dict[int, _Hooked] = {}

    def covers(self, other: ParameterHooks) -> bool:
        return all(id(parameter) in self._known for parameter in other.watched)

    def unfrozen(self) -> dict[int, Tensor]:
        """Return the frozen parameters that now require grad, by their index among those."""
        return {index: p for index, p in enumerate(self._frozen) if p.requires_grad}

    def names_of_unfrozen(self) -> str:
        return ", ".join(map(self._name_of, self.unfrozen().values()))

    def accumulators(self) -> list[Node]:
        return [hooked.accumulator for hooked in self._hooked.values()]

    def attach(self, reach: Callable[..., Any]) -> None:
        """Call `reach(index, grads)` before each accumulation, with an index into `watched`."""
        for index, parameter in enumerate(self.watched):
            hooked = self._hooked.get(index)
            if not parameter.requires_grad or (hooked and hooked.is_on(parameter)):
                continue
            if index < len(self._dtypes) and parameter.dtype != self._dtypes[index]:
                raise RuntimeError(
                    f"expected {self._name_of(parameter)} to be {self._dtypes[index]}, as when its "
                    f"module was wrapped, but got {parameter.dtype}. Wrap the module again."
                )
            if hooked:
                hooked.hook.remove()
            with torch.enable_grad():
                node = get_gradient_edge(parameter).node
            hook = node.register_prehook(partial(reach, index))
            self._hooked[index] = _Hooked(node, hook, weakref.ref(parameter.untyped_storage()))

    def detach(self) -> None:
        while self._hooked:
            self._hooked.popitem()[1].hook.remove()

    def require_known(self, modules: list[nn.Module]) -> None:
        for module in modules:
            for parameter in own_parameters(module).values():
                # `functional_call` puts plain tensors here, whose gradients flow to the originals.
                if id(parameter) in self._known or not isinstance(parameter, nn.Parameter):
                    continue
                name = self._name_of(parameter)
                if parameter.requires_grad and name not in self._wrapper.parameters_to_ignore:
                    raise RuntimeError(
                        f"{name} was absent when its module was wrapped, so the ranks may not have "
                        "the same values. Wrap the module again."
                    )

    def _name_of(self, parameter: Tensor) -> str:
        named = self._wrapper.module.named_parameters()
        return next((name for name, other in named if other is parameter), "a parameter")
