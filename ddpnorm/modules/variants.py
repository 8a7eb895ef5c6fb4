"""The batch norms that vision and GAN code writes by hand.

None is a `_BatchNorm`, because torch's convert_sync_batchnorm would replace it with a plain one.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.distributed import ProcessGroup
from torch.fx import Proxy

from .._compat.modes import is_jit_tracing
from ..backends.interface import ACTIVATIONS, PLAIN, Variant, accumulation_dtype
from ..ops.batch_norm import frozen_batch_norm
from ..ops.checkpoint import new_key
from ..ops.traced import BatchNormOptions
from ..ops.validation import check_batch_size, check_condition
from .fusion import BARE_FORWARDS, Fusion
from .norm_base import NormBase, record_call

_PER_SAMPLE = Variant(per_sample=True)


def _check_images(input: Tensor) -> None:
    if input.dim() != 4:
        raise ValueError(f"expected 4D input (got {input.dim()}D input)")


def check_activation(activation: str) -> None:
    if activation not in ACTIVATIONS:
        raise ValueError(f"expected activation to be one of {ACTIVATIONS}, got {activation!r}")


def normalize_and_activate(
    layer: NormBase, input: Tensor, residual: Tensor | None, variant: Variant
) -> Tensor:
    _check_images(input)
    if residual is not None and not isinstance(residual, Tensor):
        raise TypeError(f"expected residual to be a tensor, but got {type(residual).__name__}")
    if residual is not None and residual.dtype != input.dtype:
        # Under autocast one may have 16 bits and the other 32. Their sum has 32.
        dtype = accumulation_dtype(input.dtype)
        if accumulation_dtype(residual.dtype) == dtype:
            input, residual = input.to(dtype), residual.to(dtype)
    return layer._normalize(layer._tensors(input, residual), variant)


class BatchNormAct2d(NormBase):
    """`activation(BatchNorm2d(input) + residual)` in one pass, with `BatchNorm2d`'s keys.

    Args:
        num_features: The number of channels.
        activation: "relu", "leaky_relu", "relu6", "silu", "hardswish", "gelu" or "identity".
        negative_slope: That of "leaky_relu".
        eps, momentum, affine, track_running_stats, device, dtype, bias, sync, process_group: As
            for `BatchNorm2d`.

    Example:
        >>> images = torch.randn(8, 4, 5, 5)
        >>> output = ddpnorm.BatchNormAct2d(4, activation="silu")(images, residual=images)
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: str = "relu",
        negative_slope: float = 0.01,
        sync: bool = False,
        process_group: ProcessGroup | None = None,
    ) -> None:
        check_activation(activation)
        if not (isinstance(negative_slope, int | float) and math.isfinite(negative_slope)):
            raise ValueError(f"expected negative_slope to be finite, but got {negative_slope!r}")
        usual = (num_features, eps, momentum, affine, track_running_stats, device, dtype)
        super().__init__(*usual, bias=bias, sync=sync, process_group=process_group)
        self.activation = activation
        self.negative_slope = negative_slope

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        if isinstance(input, Proxy):
            return record_call(self, input, residual)
        variant = Variant(self.activation, self.negative_slope)
        return normalize_and_activate(self, input, residual, variant)

    def extra_repr(self) -> str:
        slope = f", negative_slope={self.negative_slope}" if self.activation == "leaky_relu" else ""
        return f"{super().extra_repr()}, activation={self.activation!r}{slope}"


class ConditionalBatchNorm2d(NormBase):
    """`normalize(input) * (1 + gain(cond)) + shift(cond)` in one pass, as in SNGAN and BigGAN.

    Args:
        num_features: The number of channels.
        cond_features: The length of each sample's condition.
        bias: Whether the linear layers `gain` and `shift` have one.
        eps, momentum, track_running_stats, device, dtype, sync, process_group: As for
            `BatchNorm2d`.

    Example:
        >>> layer = ddpnorm.ConditionalBatchNorm2d(4, cond_features=10)
        >>> output = layer(torch.randn(8, 4, 5, 5), torch.randn(8, 10))
    """

    def __init__(
        self,
        num_features: int,
        cond_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        track_running_stats: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        sync: bool = False,
        process_group: ProcessGroup | None = None,
    ) -> None:
        usual = (num_features, eps, momentum, False, track_running_stats, device, dtype)
        super().__init__(*usual, sync=sync, process_group=process_group)
        self.cond_features = cond_features
        self.gain = nn.Linear(cond_features, num_features, bias, device, dtype)
        self.shift = nn.Linear(cond_features, num_features, bias, device, dtype)

    def forward(self, input: Tensor, cond: Tensor) -> Tensor:
        """Normalize `input`, of shape [N, num_features, H, W], given `cond`, [N, cond_features]."""
        if isinstance(input, Proxy):
            return record_call(self, input, cond)
        _check_images(input)
        if not is_jit_tracing(input):  # before the linear layers, which may have state too
            check_condition(cond, input, self.num_features, self.cond_features)
            if self.training and not self.sync:
                check_batch_size(input)
        dtype = accumulation_dtype(input.dtype)  # 16 bits would round a small gain away
        weight, bias = 1 + self.gain(cond).to(dtype), self.shift(cond).to(dtype)
        _, _, _, *others = self._tensors(input)
        return self._normalize((input, weight, bias, *others), _PER_SAMPLE)


class FrozenBatchNorm2d(nn.Module):
    """`torchvision.ops.FrozenBatchNorm2d`: statistics and affine parameters are fixed buffers.

    Args:
        num_features: The number of channels.
        eps: Added to the variance.
        sync, process_group: Unused, since nothing here can differ. They let one factory build any
            batch norm.

    Example:
        >>> frozen = ddpnorm.FrozenBatchNorm2d(4)
        >>> frozen.load_state_dict(nn.BatchNorm2d(4).state_dict())
        <All keys matched successfully>
    """

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor
    _fusion: Fusion | None = None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        *,
        sync: bool = False,
        process_group: ProcessGroup | None = None,
    ) -> None:
        super().__init__()
        self.num_features = num_features
        self.eps = eps
        self.register_buffer("weight", torch.ones(num_features))
        self.register_buffer("bias", torch.zeros(num_features))
        self.register_buffer("running_mean", torch.zeros(num_features))
        self.register_buffer("running_var", torch.ones(num_features))
        self._key = new_key()

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, Proxy):
            return record_call(self, input)
        _check_images(input)
        tensors = input, self.weight, self.bias, self.running_mean, self.running_var
        options = BatchNormOptions(False, 0.0, float(self.eps), PLAIN)
        if self._fusion is not None and not is_compiling():
            return self._fusion.run(self, frozen_batch_norm, tensors, options)
        return frozen_batch_norm(tensors, options, self._key)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        state_dict.pop(prefix + "num_batches_tracked", None)  # from an ordinary batch norm
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        fusion = self._fusion.describe() if self._fusion else ""
        return f"{self.num_features}, eps={self.eps}{fusion}"


BARE_FORWARDS.add(FrozenBatchNorm2d.forward)
