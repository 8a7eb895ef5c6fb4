"""The compiled kernels as a backend. They get bare addresses, and trust ops/checks.py."""

import math
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .._compat.tensors import current_stream, mark_written
from .interface import (
    ACTIVATIONS,
    Gradients,
    Running,
    SpectralOptions,
    Transform,
    Wanted,
    accumulation_dtype,
)

FLOATS = frozenset((torch.float32, torch.float64, torch.bfloat16, torch.float16))
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_ACTIVATION_CODES = {name: code for code, name in enumerate(ACTIVATIONS)}


class Native:
    """`module` on one device: a CUDA index, or -1 for the CPU."""

    def __init__(self, module: ModuleType, device: int = -1, instruction_set: int = 0) -> None:
        self.module = module
        self.device = device
        self.instruction_set = instruction_set

    def allocate(self, size: int) -> Tensor:
        """Scratch memory for one call."""
        device = "cpu" if self.device < 0 else torch.device("cuda", self.device)
        return torch.empty(size, dtype=torch.uint8, device=device)

    def _launch(self) -> tuple[Any, ...]:
        stream = 0 if self.device < 0 else current_stream(self.device)
        return torch.get_num_threads(), self.instruction_set, self.device, stream, self.allocate

    def spectral_norm_forward(
        self, weight: Tensor, u: Tensor, v: Tensor, options: SpectralOptions
    ) -> tuple[Tensor, Tensor]:
        weight, _, outer, rows, inner, channels = _matrix(weight, options.dim)
        output = torch.empty_like(weight)
        saved = weight.new_empty(rows + outer * inner + 2, dtype=accumulation_dtype(weight.dtype))
        dense_u, dense_v = u.contiguous(), v.contiguous()
        self.module.spectral_norm_forward(
            self._launch(),
            weight=weight,
            outer=outer,
            rows=rows,
            inner=inner,
            channels=channels,
            u=dense_u,
            v=dense_v,
            iterations=options.iterations,
            u_first=options.u_first,
            eps=options.eps,
            target=options.target,
            clip=options.clip,
            output=output,
            saved=saved,
        )
        if options.iterations:
            _publish(u, dense_u)
            _publish(v, dense_v)
        return output, saved

    def spectral_norm_backward(
        self, grad: Tensor, weight: Tensor, saved: Tensor, options: SpectralOptions
    ) -> Tensor:
        weight, layout, outer, rows, inner, channels = _matrix(weight, options.dim)
        grad_weight = torch.empty_like(weight)
        self.module.spectral_norm_backward(
            self._launch(),
            weight=weight,
            outer=outer,
            rows=rows,
            inner=inner,
            channels=channels,
            grad_output=grad.contiguous(memory_format=layout),
            saved=saved.contiguous(),
            grad_weight=grad_weight,
        )
        return grad_weight

    def batch_norm_statistics(self, input: Tensor, mask: Tensor | None) -> Tensor:
        fields, _ = _batch(input, mask)
        moments = input.new_empty(2 * fields["channels"] + 1, dtype=torch.float64)
        self.module.batch_norm_statistics(self._launch(), moments=moments, **fields)
        return moments

    def batch_norm_normalise(
        self,
        input: Tensor,
        transform: Transform,
        running: Running | None,
        training: bool,
        eps: float,
        moments: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        fields, _ = _transformed_batch(input, transform)
        fields["training"], fields["eps"] = training, eps
        output = fields["output"] = torch.empty_like(fields["input"])
        statistics = input.new_empty(2 * fields["channels"] + 1, dtype=torch.float64)
        fields["statistics"] = statistics
        if moments is not None:
            fields["moments"], fields["ranks"] = moments, len(moments)
        if running is not None:
            mean = fields["running_mean"] = running.mean.contiguous()
            var = fields["running_var"] = running.var.contiguous()
            fields["momentum"], fields["cumulative"] = running.momentum, running.momentum is None
            # Module.type() makes the count a float.
            batches = fields["batches"] = (
                None if running.batches is None else running.batches.long()
            )
        self.module.batch_norm_normalise(self._launch(), **fields)
        if training and running is not None:
            _publish(running.mean, mean)
            _publish(running.var, var)
            if running.batches is not None and batches is not None:
                _publish(running.batches, batches)
        return output, statistics

    def batch_norm_gradient_sums(
        self, grad: Tensor, input: Tensor, transform: Transform, statistics: Tensor, wanted: Wanted
    ) -> tuple[Tensor, Gradients]:
        fields = _gradient(grad, input, transform, statistics)
        grad_weight, grad_bias = _parameter_gradients(fields, wanted)
        sums = fields["sums"] = statistics.new_empty(2 * fields["channels"])
        self.module.batch_norm_gradient_sums(self._launch(), **fields)
        return sums, Gradients(None, grad_weight, grad_bias)

    def batch_norm_input_gradient(
        self,
        grad: Tensor,
        input: Tensor,
        transform: Transform,
        statistics: Tensor,
        wanted: Wanted,
        training: bool,
        sums: Tensor | None,
    ) -> Gradients:
        fields = _gradient(grad, input, transform, statistics)
        fields["training"] = training
        grad_input = grad_weight = grad_bias = grad_residual = None
        if sums is None:
            grad_weight, grad_bias = _parameter_gradients(fields, wanted)
        else:
            fields["sums"], fields["ranks"] = sums, len(sums)
        if wanted.input:
            grad_input = fields["grad_input"] = torch.empty_like(fields["input"])
        if wanted.residual:
            grad_residual = fields["grad_residual"] = torch.empty_like(fields["input"])
        self.module.batch_norm_input_gradient(self._launch(), **fields)
        return Gradients(grad_input, grad_weight, grad_bias, grad_residual)


def _dense_layout(tensor: Tensor) -> torch.memory_format:
    """Channels-last if `tensor` is only that. Anything else is, or is to be made, contiguous."""
    if not tensor.is_contiguous():
        layout = _CHANNELS_LAST.get(tensor.dim())
        if layout is not None and tensor.is_contiguous(memory_format=layout):
            return layout
    return torch.contiguous_format


def _matrix(weight: Tensor, dim: int) -> tuple[Tensor, torch.memory_format, int, int, int, int]:
    """The dense weight, its layout, and the other fields of Matrix."""
    layout = _dense_layout(weight) if dim <= 1 else torch.contiguous_format
    shape = weight.shape
    rows = shape[dim]
    columns = weight.numel() // rows
    if layout is torch.contiguous_format:
        inner = math.prod(shape[dim + 1 :]) if dim else columns
        return weight.contiguous(), layout, columns // inner, rows, inner, 1
    if dim == 0:
        return weight, layout, 1, rows, columns, shape[1]
    return weight, layout, columns, rows, 1, 1


def _batch(input: Tensor, mask: Tensor | None) -> tuple[dict[str, Any], torch.memory_format]:
    layout = _dense_layout(input)
    samples, channels, *sizes = input.shape
    spatial = math.prod(sizes)
    planar = layout is torch.contiguous_format
    fields = {
        "input": input.contiguous() if planar else input,
        "samples": samples,
        "channels": channels,
        "spatial": spatial,
        "channels_last": spatial == 1 or not planar,
    }
    if mask is not None:
        fields["mask"] = mask.contiguous()
    return fields, layout


def _transformed_batch(
    input: Tensor, transform: Transform
) -> tuple[dict[str, Any], torch.memory_format]:
    weight, bias, residual, mask, activation, negative_slope, per_sample = transform
    fields, layout = _batch(input, mask)
    if weight is not None:
        fields["weight"], fields["per_sample"] = weight.contiguous(), per_sample
    if bias is not None:
        fields["bias"] = bias.contiguous()
    if residual is not None:
        fields["residual"] = residual.contiguous(memory_format=layout)
    if activation != "identity":
        fields["activation"] = _ACTIVATION_CODES[activation]
        fields["negative_slope"] = negative_slope
    return fields, layout


def _gradient(
    grad: Tensor, input: Tensor, transform: Transform, statistics: Tensor
) -> dict[str, Any]:
    fields, layout = _transformed_batch(input, transform)
    fields["grad_output"] = grad.contiguous(memory_format=layout)
    fields["statistics"] = statistics.contiguous()
    return fields


def _parameter_gradients(
    fields: dict[str, Any], wanted: Wanted
) -> tuple[Tensor | None, Tensor | None]:
    weight = fields["grad_weight"] = torch.empty_like(fields["weight"]) if wanted.weight else None
    bias = fields["grad_bias"] = torch.empty_like(fields["bias"]) if wanted.bias else None
    return weight, bias


def _publish(buffer: Tensor, written: Tensor) -> None:
    """Finish a kernel's write, which went to a copy if it couldn't take the buffer as it is."""
    if written is buffer:
        mark_written((buffer,))
    else:
        buffer.copy_(written)
