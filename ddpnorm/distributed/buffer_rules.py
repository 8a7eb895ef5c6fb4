"""The rules by which ranks pool a hand-written buffer."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from .._compat.module import own_buffers

Rule = Literal["mean", "min", "max", "sum", "moments", "local"]

_ATTRIBUTE = "_ddpnorm_rules"
_NO_RULES: Mapping[str, Rule] = MappingProxyType({})


class BufferRules:
    """What a module with rules keeps. Copies and pickles take it along."""

    def __init__(self) -> None:
        self.by_name: dict[str, Rule] = {}
        self.moments: list[tuple[str, ...]] = []  # the names of each mean, variance and count
        # For "sum" and "moments", the value at the last sync. These are replaced, never written.
        self.baselines: dict[str, Tensor] = {}


def register_buffer_sync(module: nn.Module, names: str | Sequence[str], rule: Rule) -> None:
    """Say how ddpnorm's wrapper and `sync_buffers` pool buffers that all ranks update.

    For "sum" and "moments", this call, a load and wrapping count as a sync. So after setting such a
    buffer yourself, call this again.

    Args:
        module: The module that owns the buffers.
        names: One buffer's name, or several. For "moments", those of a mean, a biased variance
            and a count, in that order.
        rule: "mean", "min" or "max" take that over the ranks. "sum" gives the value at the last
            sync, plus what each rank has added since. "moments" gives those of all the data that
            any rank has seen. "local" leaves each rank its own. It replaces any earlier rule.

    Example:
        >>> router = nn.Linear(8, 4)
        >>> router.register_buffer("load", torch.zeros(4))
        >>> ddpnorm.register_buffer_sync(router, "load", "sum")
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"expected module to be an nn.Module, got {type(module).__name__}")
    if rule not in get_args(Rule):
        raise ValueError(f"expected rule to be one of {get_args(Rule)}, got {rule!r}")
    names = (names,) if isinstance(names, str) or not isinstance(names, Iterable) else tuple(names)
    _check_names(module, names, rule)

    if _ATTRIBUTE not in vars(module):
        vars(module)[_ATTRIBUTE] = BufferRules()
        module.register_load_state_dict_pre_hook(_note_load)
    rules = vars(module)[_ATTRIBUTE]
    rules.moments = [three for three in rules.moments if three[0] not in names]
    if rule == "moments":
        rules.moments.append(names)
    for name in names:
        rules.by_name[name] = rule
        rules.baselines.pop(name, None)
    reset_baselines(module, names)


def _check_names(module: nn.Module, names: tuple[str, ...], rule: Rule) -> None:
    buffers = own_buffers(module)
    if not names or not all(isinstance(name, str) and name in buffers for name in names):
        raise ValueError(
            f"expected names among {type(module).__name__}'s own buffers, {list(buffers)}, got "
            f"{list(names)}"
        )
    if rule == "moments" and not len(names) == len(set(names)) == 3:
        raise ValueError(f"expected the names of a mean, a variance and a count, got {list(names)}")
    for three in moments_of(module):
        if 0 < len(set(three).intersection(names)) < 3:
            raise ValueError(f"{list(three)} are pooled as moments, so give all three a new rule")
    for name in names:
        if (buffer := buffers[name]) is not None:
            check_dtype(name, buffer.dtype, rule, is_count=name == names[-1])


def check_dtype(name: str, dtype: torch.dtype, rule: str, is_count: bool) -> None:
    is_number = dtype != torch.bool
    is_suitable = {
        "mean": dtype.is_floating_point or dtype.is_complex,
        "min": not dtype.is_complex,
        "max": not dtype.is_complex,
        "sum": is_number,
        "moments": dtype.is_floating_point or (is_count and is_number and not dtype.is_complex),
        "local": True,
    }
    if not is_suitable[rule]:
        raise TypeError(f"the rule {rule!r} can't pool {name}, whose dtype is {dtype}")


def rules_of(module: nn.Module) -> Mapping[str, Rule]:
    """Return the rule of each of the module's own buffers that has one, by the buffer's name."""
    rules = vars(module).get(_ATTRIBUTE)
    return _NO_RULES if rules is None else rules.by_name


def moments_of(module: nn.Module) -> list[tuple[str, ...]]:
    return vars(module)[_ATTRIBUTE].moments if rules_of(module) else []


def ruled_buffers(modules: Iterable[nn.Module]) -> Iterator[tuple[nn.Module, str, Tensor, Rule]]:
    for module in modules:
        for name, rule in rules_of(module).items():
            if (buffer := own_buffers(module).get(name)) is not None:
                yield module, name, buffer, rule


def baselines_of(module: nn.Module) -> dict[str, Tensor]:
    """Return the dict of the values that the module's buffers had at their last sync."""
    return vars(module)[_ATTRIBUTE].baselines if rules_of(module) else {}


def baseline(module: nn.Module, name: str, buffer: Tensor) -> Tensor:
    """Return a buffer's value at the last sync, in its present shape and dtype."""
    value = baselines_of(module).get(name)
    if value is None:
        return torch.zeros_like(buffer)
    try:
        return value.to(buffer).expand_as(buffer)
    except RuntimeError:
        raise RuntimeError(
            f"{type(module).__name__}.{name} has gone from shape {list(value.shape)} to "
            f"{list(buffer.shape)} since its last sync, so what was added to it is unknown. Call "
            "register_buffer_sync again after resizing it."
        ) from None


def reset_baselines(module: nn.Module, names: Iterable[str]) -> None:
    """Take these buffers' present values for ones that all ranks share."""
    for name in names:
        _set_baseline(module, name, own_buffers(module).get(name))


def _set_baseline(module: nn.Module, name: str, value: Tensor | None) -> None:
    if value is None or nn.parameter.is_lazy(value) or value.is_meta or not value.numel():
        baselines_of(module).pop(name, None)
    elif rules_of(module)[name] in ("sum", "moments"):
        baselines_of(module)[name] = value.detach().clone()


def _note_load(module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: object) -> None:
    """Keep a checkpoint's value from counting once for each rank that loads it."""
    for name in rules_of(module):
        value, buffer = state_dict.get(prefix + name), own_buffers(module).get(name)
        if isinstance(value, Tensor) and buffer is not None and value.shape == buffer.shape:
            _set_baseline(module, name, value)


def note_zeroing(modules: Iterable[nn.Module]) -> None:
    """Start again from zero where a sum or a count has been zeroed, as between steps or epochs."""
    for module, name, buffer, rule in ruled_buffers(modules):
        baselines = baselines_of(module)
        counts = rule == "sum" or any(name == count for *_, count in moments_of(module))
        if counts and name in baselines:
            baselines[name] = torch.where(buffer.any(), baselines[name].to(buffer.device), 0)


@contextlib.contextmanager
def hiding(modules: list[nn.Module], rules: Sequence[Rule] = get_args(Rule)) -> Iterator[None]:
    """Keep the buffers with these rules from a broadcast of torch's, under any of their names."""
    hidden = {id(buffer) for *_, buffer, rule in ruled_buffers(modules) if rule in rules}
    with contextlib.ExitStack() as stack:
        for buffers in map(own_buffers, modules):
            for name, buffer in buffers.items():
                if id(buffer) in hidden:
                    stack.callback(buffers.__setitem__, name, buffer)
                    buffers[name] = None
        yield
