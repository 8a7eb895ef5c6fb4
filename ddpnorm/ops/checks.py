"""Argument checks. They run before any state changes, and raise the types that stock torch does."""

import torch
from torch import Tensor

from .._compat.layers import ALLOWS_ZERO_EPS
from ..backends.interface import Running, Transform, accumulation_dtype
from ..backends.native import FLOATS


def check_spectral_norm(weight: Tensor, u: Tensor, v: Tensor, rows: int, columns: int) -> None:
    if weight.dtype not in FLOATS and not weight.is_complex():
        raise NotImplementedError(f"expected a floating-point weight, but got {weight.dtype}")
    dtype, device = weight.dtype, weight.device
    _check("u", u, (rows,), dtype, device, "weight")
    _check("v", v, (columns,), dtype, device, "weight")


def check_batch_size(input: Tensor) -> None:
    if input.numel() == input.shape[1] and input.shape[1] > 0:
        raise ValueError(
            f"Expected more than 1 value per channel when training, got input size {input.shape}"
        )


def check_batch(input: Tensor, running: Running | None, training: bool, eps: float) -> None:
    if eps < 0 or (eps == 0 and training and not ALLOWS_ZERO_EPS):
        raise ValueError(f"expected eps to be positive, but got {eps}")
    shape, dtype, device = input.shape, input.dtype, input.device
    if dtype not in FLOATS:
        raise NotImplementedError(f"expected a floating-point input, but got {dtype}")
    if input.layout != torch.strided:
        raise NotImplementedError(f"expected a dense input, but got {input.layout}")

    if running is not None:
        channels = (shape[1],)
        mean, var, batches, _ = running
        _check("running_mean", mean, channels, dtype, device, "input")
        _check("running_var", var, channels, dtype, device, "input")
        if (mean.requires_grad or var.requires_grad) and torch.is_grad_enabled():
            raise RuntimeError("expected running_mean and running_var not to require grad")
        if batches is not None and (
            batches.numel() != 1 or batches.dtype != torch.int64 or batches.device != device
        ):
            raise RuntimeError(
                f"expected num_batches_tracked to be one torch.int64 on {device}, "
                f"but got {tuple(batches.shape)}, {batches.dtype} on {batches.device}"
            )


def check_transform(input: Tensor, transform: Transform) -> None:
    shape, dtype, device = input.shape, input.dtype, input.device
    weight, bias, residual, _, _, _, per_sample = transform
    affine = shape[:2] if per_sample else (shape[1],)
    if weight is not None:
        _check("weight", weight, affine, dtype, device, "input")
    if bias is not None:
        _check("bias", bias, affine, dtype, device, "input")
    if residual is not None:
        _check("residual", residual, shape, dtype, device, "input")


def _check(
    name: str,
    tensor: Tensor,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    other: str,
) -> None:
    """`tensor` must have the dtype of the `other` tensor, or float32 if that has 16 bits."""
    if tensor.shape != shape:
        wanted, got = f"have shape {tuple(shape)}", str(tuple(tensor.shape))
    elif tensor.dtype != dtype and tensor.dtype != accumulation_dtype(dtype):
        wanted, got = f"have dtype {dtype}", str(tensor.dtype)
    elif tensor.device != device:
        wanted, got = f"be on device {device}", str(tensor.device)
    else:
        return
    raise RuntimeError(f"expected {name} to {wanted}, to match the {other}, but got {got}")


def checked_mask(mask: Tensor, input: Tensor) -> Tensor:
    """`mask` with a channel dimension of 1."""
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        got = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"expected mask to be a torch.bool tensor, but got {got}")
    if mask.device != input.device:
        raise RuntimeError(f"expected mask to be on device {input.device}, but got {mask.device}")
    samples, sizes = input.shape[0], input.shape[2:]
    shaped = mask.unsqueeze(1) if 0 < mask.dim() < input.dim() else mask
    if not torch.jit.is_tracing() and shaped.shape != (samples, 1, *sizes):
        raise ValueError(
            f"expected mask to have shape {(samples, *sizes)} or {(samples, 1, *sizes)}, "
            f"but got {tuple(mask.shape)}"
        )
    return shaped


def check_condition(cond: Tensor, input: Tensor, channels: int, features: int) -> None:
    if not isinstance(cond, Tensor) or not cond.is_floating_point():
        got = cond.dtype if isinstance(cond, Tensor) else type(cond).__name__
        raise TypeError(f"expected cond to be a floating-point tensor, but got {got}")
    if cond.shape != (input.shape[0], features):
        raise ValueError(
            f"expected cond to have shape {(input.shape[0], features)}, but got {tuple(cond.shape)}"
        )
    precision = accumulation_dtype(input.dtype)  # under autocast, either may have 16 bits
    if cond.device != input.device or accumulation_dtype(cond.dtype) != precision:
        raise RuntimeError(
            f"expected cond to match the input, {input.dtype} on {input.device}, "
            f"but got {cond.dtype} on {cond.device}"
        )
    if input.shape[1] != channels:
        raise RuntimeError(f"expected input to have {channels} channels, but got {input.shape[1]}")
