"""Walks a model for `cached`, and picks out the layers that need no closer look.

A layer is plain if its only pre-hook, or a tensor's only parametrization, is a spectral norm with
no `input_size` that no block has taken, and if nothing has changed how the layer is called. This
reads each module's dict directly, since the usual ways cost more than a small layer's kernels.
"""

from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from .layers import CALL_SLOT, MODULE_SETATTR, SHARDED, USUAL_NAMES
from .short_cuts import HOOKS, KNOWN_CALL

_hooks_of = itemgetter(*HOOKS)


class Columns(NamedTuple):
    """Spectral norms to compute together. An object for each would take too long to make."""

    norms: list[Any]
    modes: list[bool]
    tensors: list[Tensor]  # each norm's parameter, `u` and `v` in turn
    plain: list[nn.Module]  # the layers, or lists of parametrizations, of the first norms


def find_plain(root: nn.Module, hook: Any, link: Any) -> tuple[Columns, list[nn.Module]]:
    """The plain layers whose norms have those classes, and the other modules that may have one."""
    found = Columns([], [], [], [])
    others: list[nn.Module] = []
    modules: list[Any] = [root]
    seen = {id(root), id(None)}
    for module in modules:
        own, children = module.__dict__, module._modules
        if type(module) is ParametrizationList:
            norm = children.get("0")
            is_sole = len(children) == 1 and type(norm) is link
            is_bare = is_sole and not any(_hooks_of(own) + _hooks_of(norm.__dict__))
            if is_bare and _add(found, module, norm, norm.__dict__, ("original", "_u", "_v")):
                continue
            others.append(module)
        elif hooks := own["_forward_pre_hooks"]:
            norm = next(iter(dict.values(hooks)))  # an OrderedDict's own is slower
            is_sole = len(hooks) == 1 and type(norm) is hook and norm.name == "weight"
            if not (is_sole and _add(found, module, norm, own, USUAL_NAMES)):
                others.append(module)
        if children:
            for child in children.values():
                if (key := id(child)) not in seen:
                    seen.add(key)
                    modules.append(child)
    return found, others


def _add(found: Columns, module: Any, norm: Any, state: Any, names: tuple[str, ...]) -> bool:
    """Add the layer if it is plain. `state` is the dict of the module that has the vectors."""
    own, kind, buffers, (name, u, v) = module.__dict__, type(module), state["_buffers"], names
    weight = own["_parameters"].get(name)
    is_plain = (
        type(weight) is nn.Parameter
        and u in buffers
        and v in buffers
        and norm._cached is None
        and norm.convolution is None
        and kind._call_impl is KNOWN_CALL
        and kind.__setattr__ is MODULE_SETATTR
        and own.get(CALL_SLOT) is None
        and SHARDED not in own
    )
    if is_plain:
        norms, modes, tensors, plain = found
        norms.append(norm)
        modes.append(state["training"])
        tensors += weight, buffers[u], buffers[v]
        plain.append(module)
    return is_plain
