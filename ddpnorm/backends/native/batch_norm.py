"""Batch norm's kernels, prepared for batches of one type, width and layout."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, empty_like, float64

from ..._compat.storage import for_reading
from ..._compat.tensor import allocator, allocator_like, mark_written
from ...distributed.records import TAG_SIZE, Gathered, Tag
from ..interface import (
    ACTIVATIONS,
    CONTIGUOUS,
    BatchNormBackward,
    BatchNormForward,
    BatchNormOutput,
    BatchOptions,
    BatchTensors,
    Gradients,
    GradientTensors,
    Maybe,
    Unnamed,
    Variant,
    Wanted,
    copy_back,
    dense,
    dense_layout,
)


class BatchNormKernels:
    prepare: Callable[..., Callable[..., object]]  # from Native
    for_reading = staticmethod(for_reading)

    def batch_norm_forward(self, tensors: BatchTensors, options: BatchOptions) -> BatchNormForward:
        input, weight, bias, residual, mask, mean, var, batches = tensors
        layout, has_backward = dense_layout(input) or CONTIGUOUS, options.has_backward
        publishes = options.training and mean is not None
        counts = publishes and batches is not None
        written_in = operator.itemgetter(*map(BatchTensors._fields.index, _BUFFERS[: 2 + counts]))
        new_record = _record_allocator(input)
        new_statistics = allocator([2 * input.shape[1] + 1], float64, input.device)
        shape, new_batch = input.shape, allocator_like(input) if options.is_sized else None
        result: dict[str, Any] = {"output": input.dtype}
        if options.is_deferred:
            result, has_backward = {"stage": _STATISTICS, "affine": float64}, True
            new_batch = allocator([2, input.shape[1]], float64, input.device)
        is_sized = options.is_sized
        find_moments = self.prepare(
            "batch_norm_statistics",
            **_batch(input, layout),
            **_dtypes(input=input, mask=mask),
            moments=float64,
            **dict.fromkeys(Tag._fields, ...),
        )
        kernel = self.prepare(
            "batch_norm_normalize",
            **_variant(options.variant),
            training=options.training,
            eps=options.eps,
            cumulative=options.cumulative,
            **_batch(input, layout),
            momentum=...,
            ranks=...,
            moments=float64,
            verdict=float64,
            **result,
            statistics=float64,
            **_dtypes(input=input, weight=weight, bias=bias, residual=residual, mask=mask),
            **_dtypes(running_mean=mean, running_var=var),
            batches=torch.int64,
        )

        def moments(tensors: BatchTensors, tag: Tag) -> Tensor:
            record = new_record()
            find_moments(tensors.input.shape, tensors.input, dense(tensors.mask), record, *tag)
            return record

        def normalize(
            tensors: Unnamed, momentum: float | None, moments: Gathered | None
        ) -> tuple[Tensor, Maybe]:
            sizes = shape if is_sized else tensors[0].shape
            output = new_batch() if new_batch else empty_like(tensors[0])
            statistics = new_statistics() if has_backward else None
            if moments is None:
                kernel(sizes, momentum, 0, None, None, output, statistics, *tensors)
            else:
                ranks = moments.records.shape[0]
                kernel(sizes, momentum, ranks, *moments, output, statistics, *tensors)
            if publishes:
                mark_written(written_in(tensors))
            return output, statistics

        def normalize_copies(
            tensors: Unnamed, momentum: float | None, moments: Gathered | None
        ) -> tuple[Tensor, Maybe]:
            input, weight, bias, residual, mask, mean, var, batches = tensors
            transform = dense(weight), dense(bias), dense(residual, layout), dense(mask)
            count = batches.long() if counts and batches is not None else None
            copies = BatchTensors(input, *transform, dense(mean), dense(var), count)
            results = normalize(copies, momentum, moments)
            if publishes:
                copy_back(written_in(tensors), written_in(copies))
            return results

        is_direct = _stays_dense(residual, mask, options.variant, weight, bias, mean, var)
        # Module.type() makes the count a float.
        is_direct &= batches is None or (counts and batches.dtype == torch.int64)
        return BatchNormForward(moments, normalize if is_direct else normalize_copies)

    def batch_norm_output(self, input: Tensor, variant: Variant) -> BatchNormOutput:
        kernel = self.prepare(
            "batch_norm_normalize",
            stage=_OUTPUT,
            **_variant(variant),
            **_batch(input, dense_layout(input) or CONTIGUOUS),
            **_dtypes(input=input, residual=input, output=input),
            affine=float64,
            statistics=float64,
        )
        read = self.for_reading

        def write(
            input: Tensor, residual: Maybe, affine: Tensor, statistics: Tensor, output: Tensor
        ) -> None:
            added = None if residual is None else read(residual)
            kernel(input.shape, read(input), added, output, affine, statistics)

        return write

    def batch_norm_backward(
        self, tensors: GradientTensors, options: BatchOptions, wanted: Wanted
    ) -> BatchNormBackward:
        grad, input, _, weight, bias, residual, mask = tensors
        layout, like_bias = dense_layout(input) or CONTIGUOUS, weight if bias is None else bias
        stays_dense = _stays_dense(residual, mask, options.variant, weight, bias)
        is_dense: Any = Tensor.is_contiguous  # a keyword takes longer than the test
        is_dense = is_dense if layout is CONTIGUOUS else partial(is_dense, memory_format=layout)
        new_weight, new_bias = (
            allocator([input.shape[1]], float64 if like is None else like.dtype, input.device)
            for like in (weight, like_bias)
        )
        shape, new_batch, new_record = input.shape, allocator_like(input), _record_allocator(input)
        fields = {**_variant(options.variant), **_batch(input, layout)}
        fields |= {**_dtypes(grad_weight=weight, grad_bias=like_bias), "sums": float64}
        given = _dtypes(**tensors._asdict())
        find_sums = self.prepare(
            "batch_norm_gradient_sums", **fields, phase=..., layer=..., call=float64, **given
        )
        kernel = self.prepare(
            "batch_norm_input_gradient",
            training=options.training,
            **fields,
            verdict=float64,
            ranks=...,
            **_dtypes(grad_input=input, grad_residual=input),
            **given,
        )

        def made_dense(tensors: Any) -> GradientTensors:
            if stays_dense and is_dense(tensors.grad_output) and is_dense(tensors.input):
                return tensors
            layouts = layout, layout, CONTIGUOUS, CONTIGUOUS, CONTIGUOUS, layout, CONTIGUOUS
            return GradientTensors._make(map(dense, tensors, layouts))

        def parameter_gradients(tensors: Any) -> tuple[Maybe, Maybe]:
            if options.variant.per_sample:
                like_bias = tensors.weight if tensors.bias is None else tensors.bias
                weight, bias = empty_like(tensors.weight), empty_like(like_bias)
                return weight if wanted.weight else None, bias if wanted.bias else None
            return new_weight() if wanted.weight else None, new_bias() if wanted.bias else None

        def sums(tensors: GradientTensors, tag: Tag) -> tuple[Tensor, Maybe, Maybe]:
            tensors, record = made_dense(tensors), new_record()
            grads = parameter_gradients(tensors)
            find_sums(tensors.input.shape, *grads, record, tag.phase, tag.layer, tag.call, *tensors)
            return record, *grads

        def gradients(tensors: GradientTensors, sums: Gathered | None) -> Gradients:
            tensors = made_dense(tensors)
            input = tensors.input
            grads = parameter_gradients(tensors) if sums is None else (None, None)
            shared = (None, None, 0) if sums is None else (*sums, sums.records.shape[0])
            grad_input = empty_like(input) if wanted.input else None
            grad_residual = empty_like(input) if wanted.residual else None
            kernel(input.shape, *grads, *shared, grad_input, grad_residual, *tensors)
            return grad_input, *grads, grad_residual

        def usual_gradients(tensors: GradientTensors, sums: Gathered | None) -> Gradients:
            if sums is not None:
                return gradients(tensors, sums)
            grad_input, grad_weight, grad_bias = new_batch(), new_weight(), new_bias()
            kernel(shape, grad_weight, grad_bias, None, None, 0, grad_input, None, *tensors)
            return grad_input, grad_weight, grad_bias, None

        is_usual = options.is_sized and stays_dense and is_dense(grad) and is_dense(input)
        is_usual = is_usual and wanted == Wanted(True, True, True, residual=False)
        return BatchNormBackward(sums, usual_gradients if is_usual else gradients)


_STATISTICS, _OUTPUT = 1, 2  # of Stage, in csrc/batch_norm.h
_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")


def _record_allocator(input: Tensor) -> Callable[[], Tensor]:
    return allocator([2 * input.shape[1] + 1 + TAG_SIZE], float64, input.device)


def _stays_dense(residual: Maybe, mask: Maybe, variant: Variant, *vectors: Maybe) -> bool:
    """Return whether all but the batch is dense now, and so will be in every call of this kind."""
    if residual is not None or mask is not None or variant.per_sample:
        return False
    return all(vector is None or vector.is_contiguous() for vector in vectors)


def _batch(input: Tensor, layout: torch.memory_format) -> dict[str, Any]:
    return {"channels": input.shape[1], "channels_last": layout is not CONTIGUOUS, "shape": ...}


def _variant(variant: Variant) -> dict[str, Any]:
    return {**variant._asdict(), "activation": ACTIVATIONS.index(variant.activation)}


def _dtypes(**tensors: Maybe) -> dict[str, torch.dtype | None]:
    return {name: None if tensor is None else tensor.dtype for name, tensor in tensors.items()}
