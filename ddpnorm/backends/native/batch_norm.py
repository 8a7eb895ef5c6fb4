"""Batch norm's kernels, prepared for batches of one type, width and layout."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, empty_like, float64

from ..._compat.tensors import allocator, allocator_like, mark_written
from ...distributed.records import TAG_SIZE, Gathered, Tag
from ..interface import (
    ACTIVATIONS,
    BatchNormBackward,
    BatchNormForward,
    BatchOptions,
    BatchTensors,
    Gradients,
    GradientTensors,
    Maybe,
    Variant,
    Wanted,
)
from .memory import CONTIGUOUS, Prepare, dense, dense_layout, is_dense_in, publish


def prepare_forward(
    prepare: Prepare, tensors: BatchTensors, options: BatchOptions
) -> BatchNormForward:
    input, weight, bias, residual, mask, mean, var, batches = tensors
    layout, has_backward = dense_layout(input), options.has_backward
    publishes = options.training and mean is not None
    counts = publishes and batches is not None
    buffers_of = operator.itemgetter(slice(5, 8 if counts else 7))
    new_record = _record_allocator(input)
    new_statistics = allocator([2 * input.shape[1] + 1], float64, input.device)
    shape, new_batch = input.shape, allocator_like(input) if options.is_sized else None
    find_moments = prepare(
        "batch_norm_statistics",
        **_batch(input, layout),
        **_dtypes(input=input, mask=mask),
        moments=float64,
        **dict.fromkeys(Tag._fields, ...),
    )
    kernel = prepare(
        "batch_norm_normalise",
        **_variant(options.variant),
        training=options.training,
        eps=options.eps,
        cumulative=options.cumulative,
        **_batch(input, layout),
        momentum=...,
        ranks=...,
        moments=float64,
        verdict=float64,
        output=input.dtype,
        statistics=float64,
        **_dtypes(input=input, weight=weight, bias=bias, residual=residual, mask=mask),
        **_dtypes(running_mean=mean, running_var=var),
        batches=torch.int64,
    )

    def moments(tensors: BatchTensors, tag: Tag) -> Tensor:
        input, record = tensors[0], new_record()
        find_moments(input.shape, input, dense(tensors[4]), record, *tag)
        return record

    def normalise(
        tensors: BatchTensors, momentum: float | None, moments: Gathered | None
    ) -> tuple[Tensor, Maybe]:
        if new_batch:
            sizes, output = shape, new_batch()
        else:
            sizes, output = tensors[0].shape, empty_like(tensors[0])
        statistics = new_statistics() if has_backward else None
        if moments is None:
            kernel(sizes, momentum, 0, None, None, output, statistics, *tensors)
        else:
            ranks = moments.records.shape[0]
            kernel(sizes, momentum, ranks, *moments, output, statistics, *tensors)
        if publishes:
            mark_written(buffers_of(tensors))
        return output, statistics

    def normalise_copies(
        tensors: BatchTensors, momentum: float | None, moments: Gathered | None
    ) -> tuple[Tensor, Maybe]:
        input, weight, bias, residual, mask, mean, var, batches = tensors
        transform = dense(weight), dense(bias), dense(residual, layout), dense(mask)
        buffers = (
            dense(mean),
            dense(var),
            batches.long() if counts and batches is not None else None,
        )
        results = normalise((input, *transform, *buffers), momentum, moments)
        if publishes:
            publish(tensors[5:], buffers)
        return results

    is_plain = _is_plain(residual, mask, options.variant, weight, bias, mean, var)
    # Module.type() makes the count a float.
    counts_in_int64 = batches is None or (counts and batches.dtype == torch.int64)
    return BatchNormForward(
        moments, normalise if is_plain and counts_in_int64 else normalise_copies
    )


def prepare_backward(
    prepare: Prepare, tensors: GradientTensors, options: BatchOptions, wanted: Wanted
) -> BatchNormBackward:
    grad, input, statistics, weight, bias, residual, mask = tensors
    wants_input, wants_weight, wants_bias, wants_residual = wanted
    layout, bias_model = dense_layout(input), weight if bias is None else bias
    is_plain = _is_plain(residual, mask, options.variant, weight, bias)
    is_dense, per_sample = is_dense_in(layout), options.variant.per_sample
    new_weight, new_bias = (
        allocator([input.shape[1]], float64 if model is None else model.dtype, input.device)
        for model in (weight, bias_model)
    )
    new_sums = _record_allocator(input)
    shape, new_batch = input.shape, allocator_like(input)
    fields = {
        **_variant(options.variant),
        **_batch(input, layout),
        **_dtypes(grad_weight=weight, grad_bias=bias_model),
        "sums": float64,
    }
    given = _dtypes(grad_output=grad, input=input, statistics=statistics)
    given |= _dtypes(weight=weight, bias=bias, residual=residual, mask=mask)
    find_sums = prepare(
        "batch_norm_gradient_sums", **fields, phase=..., layer=..., call=float64, **given
    )
    kernel = prepare(
        "batch_norm_input_gradient",
        training=options.training,
        **fields,
        verdict=float64,
        ranks=...,
        **_dtypes(grad_input=input, grad_residual=input),
        **given,
    )

    def made_dense(tensors: GradientTensors) -> GradientTensors:
        grad, input, statistics, weight, bias, residual, mask = tensors
        return (
            grad.contiguous(memory_format=layout),
            input.contiguous(memory_format=layout),
            statistics,
            dense(weight),
            dense(bias),
            dense(residual, layout),
            dense(mask),
        )

    def parameter_gradients(weight: Any, bias: Any) -> tuple[Maybe, Maybe]:
        if per_sample:
            weight, bias = empty_like(weight), empty_like(weight if bias is None else bias)
            return weight if wants_weight else None, bias if wants_bias else None
        return new_weight() if wants_weight else None, new_bias() if wants_bias else None

    def sums(tensors: GradientTensors, tag: Tag) -> tuple[Tensor, Maybe, Maybe]:
        tensors, record = made_dense(tensors), new_sums()
        grad_weight, grad_bias = parameter_gradients(tensors[3], tensors[4])
        sizes = tensors[1].shape
        find_sums(sizes, grad_weight, grad_bias, record, tag.phase, tag.layer, tag.call, *tensors)
        return record, grad_weight, grad_bias

    def gradients(tensors: GradientTensors, sums: Gathered | None) -> Gradients:
        grad, input = tensors[0], tensors[1]
        if not (is_plain and is_dense(grad) and is_dense(input)):
            tensors = made_dense(tensors)
            input = tensors[1]
        shared: tuple[Maybe, Maybe, int] = None, None, 0
        grad_weight = grad_bias = None
        if sums is None:
            grad_weight, grad_bias = parameter_gradients(tensors[3], tensors[4])
        else:
            shared = *sums, sums.records.shape[0]
        grad_input = empty_like(input) if wants_input else None
        grad_residual = empty_like(input) if wants_residual else None
        kernel(input.shape, grad_weight, grad_bias, *shared, grad_input, grad_residual, *tensors)
        return grad_input, grad_weight, grad_bias, grad_residual

    def usual_gradients(tensors: GradientTensors, sums: Gathered | None) -> Gradients:
        if sums is not None:
            return gradients(tensors, sums)
        grad_input, grad_weight, grad_bias = new_batch(), new_weight(), new_bias()
        kernel(shape, grad_weight, grad_bias, None, None, 0, grad_input, None, *tensors)
        return grad_input, grad_weight, grad_bias, None

    is_usual = options.is_sized and is_plain and is_dense(grad) and is_dense(input)
    is_usual = is_usual and wanted == (True, True, True, False)
    return BatchNormBackward(sums, usual_gradients if is_usual else gradients)


def _record_allocator(input: Tensor) -> Callable[[], Tensor]:
    return allocator([2 * input.shape[1] + 1 + TAG_SIZE], float64, input.device)


def _is_plain(residual: Maybe, mask: Maybe, variant: Variant, *vectors: Maybe) -> bool:
    """Whether all but the batch is dense now, and so will be in every call of this kind."""
    if residual is not None or mask is not None or variant.per_sample:
        return False
    return all(vector is None or vector.is_contiguous() for vector in vectors)


def _batch(input: Tensor, layout: torch.memory_format) -> dict[str, Any]:
    return {"channels": input.shape[1], "channels_last": layout is not CONTIGUOUS, "shape": ...}


def _variant(variant: Variant) -> dict[str, Any]:
    return {**variant._asdict(), "activation": ACTIVATIONS.index(variant.activation)}


def _dtypes(**tensors: Maybe) -> dict[str, torch.dtype | None]:
    return {name: None if tensor is None else tensor.dtype for name, tensor in tensors.items()}
