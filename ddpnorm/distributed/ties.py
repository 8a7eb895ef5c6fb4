"""Makes a forward's outputs depend on every parameter, without giving any of them a gradient.

`backward(inputs=...)` runs only the nodes that lead to those inputs. On a rank that used none of
them it would run nothing at all, and the wrapper there would miss that backward.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._compat import ddp as compat


def tie(outputs: object, parameters: list[Tensor], clone: bool) -> object:
    # A gradient hook would be called with None.
    wanted = [p for p in parameters if p.requires_grad and not compat.has_gradient_hooks(p)]
    if not wanted:
        return outputs
    anchor, tied = _Anchor.apply(*wanted), {}

    def tie_one(output: Tensor) -> Tensor:
        if output.grad_fn is not None and output not in tied:
            tied[output] = _Tie.apply(output, anchor, clone)
        return tied.get(output, output)

    return compat.map_tensors(tie_one, outputs)


class _Anchor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.count = len(parameters)
        return parameters[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[None, ...]:
        return (None,) * ctx.count


class _Tie(torch.autograd.Function):
    """One for each output, so that a backward through one head leaves the others' graphs alone."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, anchor: Tensor, clone: bool) -> Tensor:
        ctx.set_materialize_grads(False)
        return output.clone() if clone else output  # A Function's view can't be edited in place.

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        return grad, None, None
