"""Walks a model for `cached`, and picks out the layers that need no closer look.

A layer is plain if its only pre-hook or its only parametrization is a spectral norm of `weight`,
with no `input_size`, that no block has taken. This reads each module's dict directly, since the
usual ways cost more than a small layer's kernels.
"""

from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from .layers import CALL_SLOT, MODULE_SETATTR, SHARDED, USUAL_NAMES
from .short_cuts import KNOWN_CALL

_LINK_NAMES = ("original", "_u", "_v")


class Columns(NamedTuple):
    """Spectral norms to compute together. An object for each would take too long to make."""

    norms: list[Any]
    modes: list[bool]
    tensors: list[Tensor]  # each norm's parameter, `u` and `v` in turn
    hooked: list[tuple[nn.Module, Any]]  # the plain layers that have a hook, each with it
    parametrized: list[nn.Module]  # the other plain layers


def find_plain(root: nn.Module, hook: Any, link: Any) -> tuple[Columns, list[nn.Module]]:
    """The plain layers whose norms have those classes, and the other modules that may have one."""
    found = Columns([], [], [], [], [])
    others: list[nn.Module] = []
    modules: list[Any] = [root]
    seen = {id(root), id(None)}
    for module in modules:
        own = module.__dict__
        if type(module) is ParametrizationList or (
            own["_forward_pre_hooks"] and not _add_hooked(found, module, own, hook)
        ):
            others.append(module)
        children = own["_modules"]
        if len(children) == 1 and _add_parametrized(found, children, link, seen):
            found.parametrized.append(module)
        elif children:
            for child in children.values():
                if (key := id(child)) not in seen:
                    seen.add(key)
                    modules.append(child)
    return found, others


def _add_hooked(found: Columns, module: Any, own: Any, hook: Any) -> bool:
    kind, hooks = type(module), own["_forward_pre_hooks"]
    norm = next(iter(dict.values(hooks)))  # an OrderedDict's own is slower
    is_plain = (
        len(hooks) == 1
        and type(norm) is hook
        and norm.name == "weight"
        and kind._call_impl is KNOWN_CALL
        and kind.__setattr__ is MODULE_SETATTR
        and own.get(CALL_SLOT) is None
        and _add(found, norm, own, own, USUAL_NAMES)
    )
    if is_plain:
        found.hooked.append((module, norm))
    return is_plain


def _add_parametrized(found: Columns, children: Any, link: Any, seen: set[int]) -> bool:
    if (parametrizations := children.get("parametrizations")) is None:
        return False
    chains = parametrizations.__dict__["_modules"]
    chain = chains.get("weight")
    if len(chains) != 1 or type(chain) is not ParametrizationList or (key := id(chain)) in seen:
        return False
    own = chain.__dict__
    links = own["_modules"]
    norm = links.get("0")
    is_sole = len(links) == 1 and type(norm) is link
    is_plain = is_sole and _add(found, norm, own, norm.__dict__, _LINK_NAMES)
    if is_plain:
        seen.add(key)  # tied layers share it
    return is_plain


def _add(found: Columns, norm: Any, own: Any, state: Any, names: tuple[str, ...]) -> bool:
    """`own` and `state` are the dicts of the modules that have the parameter and the vectors."""
    settings, (name, u, v) = norm.__dict__, names
    weight, buffers = own["_parameters"].get(name), state["_buffers"]
    is_plain = (
        type(weight) is nn.Parameter
        and u in buffers
        and v in buffers
        and settings.get("_cached") is None
        and settings["convolution"] is None
        and SHARDED not in own
    )
    if is_plain:
        found.norms.append(norm)
        found.modes.append(state["training"])
        found.tensors.extend((weight, buffers[u], buffers[v]))
    return is_plain
