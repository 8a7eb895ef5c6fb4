"""Argument checks. They run before any state changes, and raise the types that torch does.

All that keeps a kernel within its arrays is here.
"""

import torch
from torch import Tensor

from .._compat.modes import is_jit_tracing
from .._compat.module import ALLOWS_ZERO_EPS
from ..backends.interface import (
    FLOATS,
    BatchTensors,
    GradientTensors,
    SpectralOptions,
    SpectralTensors,
    accumulation_dtype,
    vector_sizes,
)


def check_spectral_norm(tensors: SpectralTensors, options: SpectralOptions) -> None:
    weight, u, v = tensors
    if weight.dtype not in FLOATS and not weight.is_complex():
        raise NotImplementedError(f"expected a floating-point weight, but got {weight.dtype}")
    rows, columns = vector_sizes(weight, options.dim, options.operator)
    if u is None or v is None:
        raise RuntimeError("expected u and v to be tensors, but got None")
    _check("u", u, (rows,), weight, "weight")
    _check("v", v, (columns,), weight, "weight")


def check_batch_norm(
    tensors: BatchTensors,
    per_sample: bool,
    training: bool,
    alone: bool,
    eps: float,
    grad_enabled: bool,
) -> None:
    """Raise on bad input, given a checked_mask(). `alone` says that no rank adds to the batch."""
    input, _, _, _, mask, mean, var, batches = tensors
    if training and alone and mask is None:
        check_batch_size(input)
    if eps < 0 or (eps == 0 and training and not ALLOWS_ZERO_EPS):
        raise ValueError(f"expected eps to be positive, but got {eps}")
    if input.dtype not in FLOATS:
        raise NotImplementedError(f"expected a floating-point input, but got {input.dtype}")
    if input.layout != torch.strided:
        raise NotImplementedError(f"expected a dense input, but got {input.layout}")

    channels = (input.shape[1],)
    for name, buffer in (("running_mean", mean), ("running_var", var)):
        _check(name, buffer, channels, input, "input")
        if buffer is not None and buffer.requires_grad and grad_enabled:
            raise RuntimeError(f"expected {name} not to require grad")
    if batches is not None and (batches.numel() != 1 or batches.device != input.device):
        raise RuntimeError(
            f"expected num_batches_tracked to be one number on {input.device}, "
            f"but got shape {tuple(batches.shape)} on {batches.device}"
        )
    _check_transform(tensors, per_sample)


def check_batch_sizes(tensors: BatchTensors, per_sample: bool, needs_variance: bool) -> None:
    """Do the part of check_batch_norm() that can differ between calls of one kind."""
    if needs_variance and tensors.mask is None:
        check_batch_size(tensors.input)
    _check_transform(tensors, per_sample)


def _check_transform(tensors: BatchTensors, per_sample: bool) -> None:
    input = tensors.input
    affine = input.shape[:2] if per_sample else (input.shape[1],)
    _check("weight", tensors.weight, affine, input, "input")
    _check("bias", tensors.bias, affine, input, "input")
    _check("residual", tensors.residual, input.shape, input, "input")


def check_batch_size(input: Tensor) -> None:
    if input.numel() == input.shape[1] and input.shape[1] > 0:
        raise ValueError(
            f"Expected more than 1 value per channel when training, got input size {input.shape}"
        )


# A saved-tensor hook, or an assignment to `.data`, can change what a backward is given.


def check_spectral_norm_backward(grad: Tensor, weight: Tensor) -> None:
    _check_saved("weight", weight, grad.shape, grad.dtype, grad)


def check_batch_norm_backward(tensors: GradientTensors, per_sample: bool) -> None:
    grad, input, _, weight, bias, residual, mask = tensors
    shape = grad.shape
    affine = shape[:2] if per_sample else (shape[1],)
    _check_saved("input", input, shape, grad.dtype, grad)
    _check_saved("weight", weight, affine, None, grad)
    _check_saved("bias", bias, affine, None, grad)
    _check_saved("residual", residual, shape, grad.dtype, grad)
    _check_saved("mask", mask, (shape[0], 1, *shape[2:]), torch.bool, grad)


def checked_mask(mask: Tensor, input: Tensor) -> Tensor:
    """Return `mask` with a channel dimension of 1, or raise."""
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        got = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise TypeError(f"expected mask to be a torch.bool tensor, but got {got}")
    if mask.device != input.device:
        raise RuntimeError(f"expected mask to be on device {input.device}, but got {mask.device}")
    samples, sizes = input.shape[0], input.shape[2:]
    shaped = mask.unsqueeze(1) if 0 < mask.dim() < input.dim() else mask
    if not is_jit_tracing(input) and shaped.shape != (samples, 1, *sizes):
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


def _check(name: str, tensor: Tensor | None, shape: tuple[int, ...], main: Tensor, of: str) -> None:
    """Raise unless `tensor` has this shape, and the device and type of `main` or of its sums."""
    if tensor is None:
        return
    if tensor.shape != shape:
        wanted, got = f"have shape {tuple(shape)}", str(tuple(tensor.shape))
    elif tensor.dtype not in (main.dtype, accumulation_dtype(main.dtype)):
        wanted, got = f"have dtype {main.dtype}", str(tensor.dtype)
    elif tensor.device != main.device:
        wanted, got = f"be on device {main.device}", str(tensor.device)
    else:
        return
    raise RuntimeError(f"expected {name} to {wanted}, to match the {of}, but got {got}")


def _check_saved(
    name: str, saved: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype | None, grad: Tensor
) -> None:
    """Raise if a saved tensor has changed. A `dtype` of None stands for any floating type."""
    if saved is None:
        return
    typed = saved.dtype in FLOATS if dtype is None else saved.dtype == dtype
    if not typed or saved.shape != shape or saved.device != grad.device:
        raise RuntimeError(
            f"the saved {name} changed between forward and backward: expected {tuple(shape)}, "
            f"{dtype or 'floating point'} on {grad.device}, "
            f"but got {tuple(saved.shape)}, {saved.dtype} on {saved.device}"
        )
