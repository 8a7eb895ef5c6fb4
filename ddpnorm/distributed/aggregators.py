"""Ways to combine the tasks' gradients into one."""

from __future__ import annotations

import torch
from torch import Tensor

# The arithmetic is in float64, on this many elements at a time so as not to triple the memory.
_CHUNK = 1 << 22


def pcgrad(gradients: Tensor) -> Tensor:
    """PCGrad, from "Gradient Surgery for Multi-Task Learning" (Yu et al., 2020).

    Each task's gradient meets the other tasks' in a random order, and loses its component along
    each one that it conflicts with. The orders come from torch's default CPU generator.

    Args:
        gradients: A matrix with a row for each task and a column for each parameter element.

    Returns:
        The sum of the projected gradients. It is non-finite if any gradient is.

    Example:
        >>> ddpnorm.pcgrad(torch.tensor([[1.0, 0.0], [-1.0, 1.0]]))
        tensor([0.5000, 1.5000])
    """
    if not isinstance(gradients, Tensor) or not gradients.is_floating_point():
        found = getattr(gradients, "dtype", type(gradients).__name__)
        raise TypeError(f"expected a floating-point tensor, got {found}")
    if gradients.dim() != 2 or 0 in gradients.shape:
        raise ValueError(
            f"expected a non-empty tasks x parameters matrix, got shape {list(gradients.shape)}"
        )
    tasks = len(gradients)
    chunks = gradients.split(max(1, _CHUNK // tasks), dim=1)
    # With each row scaled to a largest entry of 1, no inner product overflows or vanishes.
    lowest, highest = gradients.aminmax(dim=1, keepdim=True)
    scales = torch.maximum(-lowest, highest).double()
    scales = torch.where(scales == 0, 1.0, scales)
    gram = gradients.new_zeros((tasks, tasks), dtype=torch.float64)
    for chunk in chunks:
        rows = chunk / scales
        gram += rows @ rows.T

    # A projected gradient is a combination of the rows, so only its coefficients need to change.
    coefficients = torch.diag(scales.squeeze(1))
    for others in _random_orders(tasks).to(gram.device).T:
        inner = (coefficients * gram[others]).sum(1)
        component = torch.where(inner < 0, inner / gram[others, others], 0.0)
        coefficients = coefficients.scatter_add(1, others[:, None], -component[:, None])
    total = coefficients.sum(0)
    return torch.cat([(total @ (chunk / scales)).to(gradients.dtype) for chunk in chunks])


def _random_orders(tasks: int) -> Tensor:
    """Row `i` is a random permutation of every task but `i`."""
    orders = torch.stack([torch.randperm(tasks - 1, device="cpu") for _ in range(tasks)])
    return orders + (orders >= torch.arange(tasks, device="cpu")[:, None])
