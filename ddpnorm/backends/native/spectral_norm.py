"""Spectral norm's kernels, prepared for one shape and layout of weight, or for a list of them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat.tensor import allocator, mark_written
from ..interface import (
    CONTIGUOUS,
    Maybe,
    SpectralNormBackward,
    SpectralNormForward,
    SpectralNormsBackward,
    SpectralNormsForward,
    SpectralOptions,
    SpectralTensors,
    accumulation_dtype,
    copy_back,
    dense,
    dense_layout,
    saved_size,
)


class SpectralNormKernels:
    prepare: Callable[..., Callable[..., object]]  # from Native

    def spectral_norm_forward(
        self, tensors: SpectralTensors, options: SpectralOptions, has_backward: bool = True
    ) -> SpectralNormForward:
        layer, iterations = _forward_layer(tensors, options), options.iterations
        new_weight = layer.new_weight
        new_saved = allocator([layer.saved_size], layer.fields["saved"], tensors.weight.device)
        kernel = self.prepare("spectral_norm_forward", **layer.fields)

        def forward(weight: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Maybe]:
            output, saved = new_weight(), new_saved() if has_backward else None
            kernel(weight, u, v, output, saved)
            if iterations:
                mark_written((u, v))
            return output, saved

        def forward_on_copies(weight: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Maybe]:
            copies = layer.made_dense(SpectralTensors(weight, u, v))
            results = forward(*copies)
            if iterations:
                copy_back((u, v), (copies.u, copies.v))
            return results

        return forward if layer.is_dense(tensors) else forward_on_copies

    def spectral_norm_backward(
        self, weight: Tensor, options: SpectralOptions
    ) -> SpectralNormBackward:
        fields, layout, new_weight, _ = _backward_layer(weight, options)
        kernel = self.prepare("spectral_norm_backward", **fields)

        def backward(grad: Tensor, weight: Tensor, saved: Tensor) -> Tensor:
            grad_weight = new_weight()
            kernel(dense(grad, layout), dense(weight, layout), grad_weight, saved)
            return grad_weight

        return backward

    def spectral_norms_forward(
        self,
        layers: Sequence[SpectralTensors],
        options: Sequence[SpectralOptions],
        has_backward: bool,
    ) -> SpectralNormsForward:
        parts = list(map(_forward_layer, layers, options))
        kernel = self._prepare_list("spectral_norm_forward", parts)
        size = sum(part.saved_size for part in parts)
        new_saved = allocator([size], parts[0].fields["saved"], layers[0].weight.device)
        iterating = [index for index, each in enumerate(options) if each.iterations]

        def written_in(layers: Sequence[SpectralTensors]) -> list[Tensor]:
            return [layers[i].u for i in iterating] + [layers[i].v for i in iterating]

        def forward(layers: Sequence[SpectralTensors]) -> tuple[list[Tensor], Maybe]:
            outputs = [part.new_weight() for part in parts]
            saved = new_saved() if has_backward else None
            kernel(*_values(saved, *zip(*layers, strict=True), outputs))
            mark_written(written_in(layers))
            return outputs, saved

        def forward_on_copies(layers: Sequence[SpectralTensors]) -> tuple[list[Tensor], Maybe]:
            copies = list(map(_Layer.made_dense, parts, layers))
            results = forward(copies)
            copy_back(written_in(layers), written_in(copies))
            return results

        return forward if all(map(_Layer.is_dense, parts, layers)) else forward_on_copies

    def spectral_norms_backward(
        self, grads: Sequence[Maybe], weights: Sequence[Tensor], options: Sequence[SpectralOptions]
    ) -> SpectralNormsBackward:
        parts = list(map(_backward_layer, weights, options))
        kernel = self._prepare_list("spectral_norm_backward", parts)
        layouts = [part.layout for part in parts]
        pairs = zip([*grads, *weights], layouts * 2, strict=True)
        are_dense = all(x is None or x.is_contiguous(memory_format=layout) for x, layout in pairs)

        def backward(
            grads: Sequence[Maybe], weights: Sequence[Maybe], saved: Tensor
        ) -> list[Maybe]:
            if not are_dense:
                grads = list(map(dense, grads, layouts))
                weights = list(map(dense, weights, layouts))
            results = [
                None if grad is None else part.new_weight()
                for grad, part in zip(grads, parts, strict=True)
            ]
            kernel(*_values(saved, grads, weights, results))
            return results

        return backward

    def _prepare_list(self, kernel: str, parts: list[_Layer]) -> Callable[..., object]:
        dtype = parts[0].fields["saved"]
        first, *others = ({k: v for k, v in p.fields.items() if k != "saved"} for p in parts)
        ends = itertools.accumulate(part.saved_size * dtype.itemsize for part in parts)
        others = [{**each, "saved_offset": end} for each, end in zip(others, ends, strict=False)]
        return self.prepare(kernel, *others, saved=dtype, **first)


class _Layer(NamedTuple):
    """One weight's part in a kernel's call."""

    fields: dict[str, Any]
    layout: torch.memory_format
    new_weight: Callable[[], Tensor]
    saved_size: int

    def made_dense(self, tensors: SpectralTensors) -> SpectralTensors:
        weight = tensors.weight.contiguous(memory_format=self.layout)
        return SpectralTensors(weight, tensors.u.contiguous(), tensors.v.contiguous())

    def is_dense(self, tensors: SpectralTensors) -> bool:
        are_dense = tensors.u.is_contiguous() and tensors.v.is_contiguous()
        return are_dense and tensors.weight.is_contiguous(memory_format=self.layout)


def _forward_layer(tensors: SpectralTensors, options: SpectralOptions) -> _Layer:
    fields = {k: v for k, v in options._asdict().items() if k not in ("dim", "operator")}
    fields |= {name: tensor.dtype for name, tensor in tensors._asdict().items()}
    return _layer(tensors.weight, options, {**fields, "output": tensors.weight.dtype})


def _backward_layer(weight: Tensor, options: SpectralOptions) -> _Layer:
    fields = dict.fromkeys(("grad_output", "weight", "grad_weight"), weight.dtype)
    return _layer(weight, options, fields)


def _layer(weight: Tensor, options: SpectralOptions, fields: dict[str, Any]) -> _Layer:
    layout, matrix = _as_matrix(weight, options.dim)
    fields = {**matrix, **fields, "saved": accumulation_dtype(weight.dtype)}
    new_weight = allocator(weight.shape, weight.dtype, weight.device, layout)
    return _Layer(fields, layout, new_weight, saved_size(weight, options))


def _as_matrix(weight: Tensor, dim: int) -> tuple[torch.memory_format, dict[str, int]]:
    """Return the layout in which kernels take `weight`, and the sizes in their struct Matrix."""
    layout = (dense_layout(weight) or CONTIGUOUS) if dim <= 1 else CONTIGUOUS
    rows = weight.shape[dim]
    columns = weight.numel() // rows
    if layout is CONTIGUOUS:
        inner = math.prod(weight.shape[dim + 1 :])
        return layout, {"outer": columns // inner, "rows": rows, "inner": inner}
    if dim == 0:
        return layout, {"rows": rows, "inner": columns, "channels": weight.shape[1]}
    return layout, {"outer": columns, "rows": rows, "inner": 1}


def _values(saved: Maybe, *columns: Sequence[Maybe]) -> list[Maybe]:
    """Return a kernel's values: `saved`, and then each layer's entry in every column."""
    values = [saved] * (1 + len(columns) * len(columns[0]))
    for index, column in enumerate(columns, 1):
        values[index :: len(columns)] = column
    return values
