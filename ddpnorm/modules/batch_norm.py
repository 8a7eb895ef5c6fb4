"""The drop-in batch norms."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.fx import Proxy
from torch.nn.utils import parametrize

from .._compat.modes import is_jit_tracing
from .._compat.module import ModuleT, TorchBatchNorm
from ..backends.interface import PLAIN
from ..ops.validation import checked_mask
from .conversion import convert_batch_norms, describe_layer, warn_about
from .derived import become
from .fusion import BARE_FORWARDS
from .norm_base import NormBase, record_call


class DropIn(NormBase):
    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        """Normalize `input`, of shape [N, C, ...].

        `mask` is boolean, [N, ...] or [N, 1, ...], and True for real values. The rest enter
        neither the statistics nor any gradient, and their output is zero.
        """
        if isinstance(input, Proxy):
            return record_call(self, input, mask)
        self._check_input_dim(input)
        if mask is not None:
            mask = checked_mask(mask, input)
        return self._normalize(self._tensors(input, None, mask), PLAIN)


BARE_FORWARDS.add(DropIn.forward)


class BatchNorm1d(DropIn, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d`, for inputs of shape [N, C] or [N, C, L]. A call may pass a `mask`.

    Args:
        num_features: The number of channels.
        eps, momentum, affine, track_running_stats, device, dtype, bias, sync, process_group: As
            for `BatchNorm2d`.

    Example:
        >>> output = ddpnorm.BatchNorm1d(4, sync=True)(torch.randn(8, 4))
    """


class BatchNorm2d(DropIn, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d`, for inputs of shape [N, C, H, W]. A call may also pass a `mask`.

    Args:
        num_features: The number of channels.
        eps: Added to the variance.
        momentum: A batch's weight in the running statistics, or None for a plain average.
        affine: Whether to learn a scale and a shift.
        track_running_stats: Whether to keep statistics for eval mode.
        device: Where to make the parameters and buffers.
        dtype: Their type.
        bias: Whether there is a shift.
        sync: Train on the joined batch of all ranks.
        process_group: Those ranks. Defaults to all.

    Example:
        >>> output = ddpnorm.BatchNorm2d(4, sync=True)(torch.randn(8, 4, 5, 5))
    """


class BatchNorm3d(DropIn, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d`, for inputs of shape [N, C, D, H, W]. A call may also pass a `mask`.

    Args:
        num_features: The number of channels.
        eps, momentum, affine, track_running_stats, device, dtype, bias, sync, process_group: As
            for `BatchNorm2d`.

    Example:
        >>> output = ddpnorm.BatchNorm3d(4, sync=True)(torch.randn(8, 4, 2, 5, 5))
    """


# Not a subclass of nn.SyncBatchNorm, because DDP refuses those on the CPU. Code that finds batch
# norms by their types, as to freeze them, nearly always lists nn.BatchNorm2d too.
class SyncBatchNorm(DropIn, nn.BatchNorm2d):
    """`torch.nn.SyncBatchNorm`, on any device: batch norm over the joined batch of all ranks.

    Args:
        num_features: The number of channels, in an input of any number of dimensions.
        process_group: The ranks. Defaults to all.
        eps, momentum, affine, track_running_stats, device, dtype, bias, sync: As for `BatchNorm2d`.

    Example:
        >>> output = ddpnorm.SyncBatchNorm(4)(torch.randn(8, 4, 5))
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: ProcessGroup | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        sync: bool = True,
    ) -> None:
        usual = (num_features, eps, momentum, affine, track_running_stats, device, dtype)
        super().__init__(*usual, bias=bias, sync=sync, process_group=process_group)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")
        if not is_jit_tracing(input) and input.shape[1] == 0:
            raise ValueError("SyncBatchNorm number of input channels should be non-zero")
        if not torch.compiler.is_compiling():  # for revert(), should it have to choose a class
            self.__dict__["_dimensions"] = max(input.dim() - 2, 1)

    @classmethod
    def convert_sync_batchnorm(
        cls, module: ModuleT, process_group: ProcessGroup | None = None
    ) -> ModuleT:
        """Synchronize every batch norm in `module`, in place, and return it."""
        convert_batch_norms(module, TWINS, True, process_group)
        left = []
        for path, layer in module.named_modules():
            if (plain := parametrize.type_before_parametrizations(layer)) in DIMENSIONS:
                become(layer, SyncBatchNorm)
                vars(layer)["_dimensions"] = DIMENSIONS[plain]
            elif isinstance(layer, TorchBatchNorm) and not isinstance(layer, NormBase):
                left.append(describe_layer(path, layer))
        warn_about("these can't be converted, so they are not synchronized", left)
        return module


# What convert() makes of a lazy layer. Its first call runs this class's forward, so torch's lazy
# class would leave that call unsynchronized.
class LazyBatchNorm1d(DropIn, nn.LazyBatchNorm1d):
    cls_to_become = BatchNorm1d
    reset_parameters = nn.LazyBatchNorm1d.reset_parameters


class LazyBatchNorm2d(DropIn, nn.LazyBatchNorm2d):
    cls_to_become = BatchNorm2d
    reset_parameters = nn.LazyBatchNorm2d.reset_parameters


class LazyBatchNorm3d(DropIn, nn.LazyBatchNorm3d):
    cls_to_become = BatchNorm3d
    reset_parameters = nn.LazyBatchNorm3d.reset_parameters


class AnyBatchNorm(DropIn, TorchBatchNorm):
    """Our batch norm for a subclass of torch's private base class."""


# Ours for each of torch's.
TWINS: dict[type, type] = {
    nn.BatchNorm1d: BatchNorm1d,
    nn.BatchNorm2d: BatchNorm2d,
    nn.BatchNorm3d: BatchNorm3d,
    nn.LazyBatchNorm1d: LazyBatchNorm1d,
    nn.LazyBatchNorm2d: LazyBatchNorm2d,
    nn.LazyBatchNorm3d: LazyBatchNorm3d,
    nn.SyncBatchNorm: SyncBatchNorm,
    TorchBatchNorm: AnyBatchNorm,
}
DIMENSIONS: dict[type, int] = {BatchNorm1d: 1, BatchNorm2d: 2, BatchNorm3d: 3}
