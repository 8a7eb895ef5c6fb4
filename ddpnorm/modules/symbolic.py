"""Keeps a layer whole under torch.fx.symbolic_trace, which does so only for torch's own."""

from typing import Any

from torch import nn
from torch.fx import Proxy, Tracer

from .._compat.layers import has_forward_hooks


def is_traced_root(module: nn.Module, input: Proxy) -> bool:
    return getattr(input.tracer, "root", None) is module


def record_call(layer: nn.Module, input: Proxy, *others: Any, **named: Any) -> Any:
    """Put the call of `layer` in the graph, in place of what it computes."""
    tracer = input.tracer
    assert isinstance(tracer, Tracer)
    path = tracer.path_of_module(layer)
    if not path:
        raise RuntimeError(f"to trace a lone {type(layer).__name__}, put it in an nn.Sequential")
    while others and others[-1] is None:
        others = others[:-1]
    if has_forward_hooks(layer):  # they are in the graph already, and must not run twice
        return tracer.create_proxy("get_attr", path, (), {}).forward(input, *others, **named)
    return tracer.create_proxy("call_module", path, (input, *others), named)
