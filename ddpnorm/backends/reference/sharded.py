"""A weight that is a DTensor, as the linear map whose norm spectral norm can find.

The vectors are whole on every rank, and only they travel. Products are written as broadcasts and
sums, for which DTensor leaves the weight where it is, however it is sharded.
"""

import math
from typing import Any, NamedTuple

from torch import Tensor

from ..._compat.tensor import is_dtensor


def whole(tensor: Any) -> Tensor:
    """Return a plain tensor as it is, and all of a DTensor's values as a plain one."""
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def replicated_like(example: Any, tensor: Tensor, *, broadcast: bool = False) -> Tensor:
    """Return `tensor` in a form that can meet `example` in an operator."""
    if not is_dtensor(example):
        return tensor
    return type(example).from_local(tensor, example.device_mesh, run_check=broadcast)


class ShardedMatrix(NamedTuple):
    dim: int

    def apply(self, weight: Tensor, v: Tensor) -> Tensor:
        return whole(self._times(weight, v))

    def adjoint(self, weight: Tensor, u: Tensor) -> Tensor:
        shape = [n if dim == self.dim else 1 for dim, n in enumerate(weight.shape)]
        return whole((weight * replicated_like(weight, u.view(shape))).sum(self.dim)).flatten()

    def sigma(self, weight: Tensor, u: Tensor, v: Tensor) -> Tensor:
        """Return `u @ weight @ v` as a DTensor, since leaving those loses second derivatives."""
        shares = (self._times(weight, v) * replicated_like(weight, u)).sum()
        return shares.clamp(min=-math.inf)  # A nonlinear operator adds up the ranks' shares.

    def _times(self, weight: Tensor, v: Tensor) -> Tensor:
        shape = [1 if dim == self.dim else n for dim, n in enumerate(weight.shape)]
        products = weight * replicated_like(weight, v.view(shape))
        others = [dim for dim in range(weight.dim()) if dim != self.dim]
        return products.sum(others) if others else products
