"""`torch.nn.functional.batch_norm`, for people who write their own layers."""

from __future__ import annotations

from torch import Tensor
from torch.distributed import ProcessGroup

from .distributed import sync_layers
from .distributed.comm import group_to_sync
from .distributed.sync_batch_norm import SyncGroup
from .ops.checkpoint import ANONYMOUS
from .ops.functional import BatchNormArguments, functional_batch_norm

__all__ = ["batch_norm"]


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    sync: bool = False,
    process_group: ProcessGroup | None = None,
) -> Tensor:
    """`torch.nn.functional.batch_norm`, with the kernels and the guarantees of ddpnorm's layers.

    A checkpoint updates the running statistics once, and no later write to them reaches a pending
    backward. For a layer's other buffers, such as a count of batches, see `ddpnorm.protect`.

    Args:
        input: The batch, of shape [N, C, ...].
        running_mean: Updated in training, where it may be None, and used otherwise.
        running_var: Likewise.
        weight: The scale of each channel.
        bias: The shift of each channel.
        training: Whether to normalize by the batch's own statistics.
        momentum: The batch's weight in the running statistics.
        eps: Added to the variance.
        sync: In training, use the joined batch of all ranks.
        process_group: Those ranks. Defaults to all.

    Example:
        >>> mean, var = torch.zeros(3), torch.ones(3)
        >>> output = ddpnorm.functional.batch_norm(torch.ones(8, 3), mean, var, training=True)
        >>> mean
        tensor([0.1000, 0.1000, 0.1000])
    """
    group = None
    if sync and training and (ranks := group_to_sync(process_group)):
        group = SyncGroup(ranks, key=ANONYMOUS, running_mean=running_mean)
        sync_layers.is_used_outside_layers = True
    arguments = BatchNormArguments(
        input, running_mean, running_var, weight, bias, training, momentum, eps
    )
    return functional_batch_norm(arguments, group, ANONYMOUS)
