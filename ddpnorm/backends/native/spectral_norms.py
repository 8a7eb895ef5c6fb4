"""Spectral norm's kernels, prepared for a list of weights."""

from collections.abc import Sequence
from itertools import accumulate
from operator import itemgetter
from typing import Any

from torch import Tensor

from ..._compat.tensors import allocator, mark_written
from ..interface import Maybe, SpectralNormsBackward, SpectralNormsForward, SpectralOptions
from .memory import CONTIGUOUS, Prepare, dense, publish
from .spectral_norm import Layer, backward_layer, forward_layer


def prepare_forward(
    prepare: Prepare,
    tensors: Sequence[Tensor],
    options: Sequence[SpectralOptions],
    has_backward: bool,
) -> SpectralNormsForward:
    columns = tensors[::3], tensors[1::3], tensors[2::3]
    layers = list(map(forward_layer, *columns, options))
    kernel = _prepare(prepare, "spectral_norm_forward", layers)
    new_weights, size = [x.new_weight for x in layers], sum(x.saved_size for x in layers)
    new_saved = allocator([size], layers[0].fields["saved"], tensors[0].device)
    written = [3 * i + j for i, each in enumerate(options) if each.iterations for j in (1, 2)]
    written_of: Any = itemgetter(*written) if written else lambda tensors: ()
    layouts = [layout for layer in layers for layout in (layer.layout, CONTIGUOUS, CONTIGUOUS)]

    def forward(tensors: Sequence[Any]) -> tuple[list[Tensor], Maybe]:
        outputs, saved = [new() for new in new_weights], new_saved() if has_backward else None
        kernel(*_values(saved, tensors[::3], tensors[1::3], tensors[2::3], outputs))
        mark_written(written_of(tensors))
        return outputs, saved

    def forward_on_copies(tensors: Sequence[Tensor]) -> tuple[list[Tensor], Maybe]:
        copies = list(map(dense, tensors, layouts))
        results = forward(copies)
        publish(written_of(tensors), written_of(copies))
        return results

    return forward if all(map(Layer.is_dense, layers, *columns)) else forward_on_copies


def prepare_backward(
    prepare: Prepare, weights: Sequence[Tensor], options: Sequence[SpectralOptions]
) -> SpectralNormsBackward:
    layers = list(map(backward_layer, weights, options))
    kernel = _prepare(prepare, "spectral_norm_backward", layers)
    new_weights = [layer.new_weight for layer in layers]
    takes_contiguous = all(layer.layout is CONTIGUOUS for layer in layers)

    def backward(
        grads: Sequence[Maybe], weights: Sequence[Tensor], saved: Tensor, are_contiguous: bool
    ) -> list[Any]:
        if are_contiguous and takes_contiguous:
            results = [new() for new in new_weights]
            kernel(*_values(saved, grads, weights, results))
            return results
        values: list[Any] = [saved]
        for (_, layout, new_weight, _), grad, weight in zip(layers, grads, weights, strict=True):
            if grad is None:
                values += None, None, None
            else:
                values += dense(grad, layout), dense(weight, layout), new_weight()
        kernel(*values)
        return values[3::3]

    return backward


def _prepare(prepare: Prepare, kernel: str, layers: list[Layer]) -> Any:
    dtype = layers[0].fields["saved"]
    first, *others = ({k: v for k, v in x.fields.items() if k != "saved"} for x in layers)
    ends = accumulate(layer.saved_size * dtype.itemsize for layer in layers)
    others = [{**each, "saved_offset": end} for each, end in zip(others, ends, strict=False)]
    return prepare(kernel, *others, saved=dtype, **first)


def _values(saved: Maybe, *columns: Sequence[Maybe]) -> list[Maybe]:
    """`saved`, and then each layer's entry in every column."""
    values = [saved] * (1 + len(columns) * len(columns[0]))
    for index, column in enumerate(columns, 1):
        values[index :: len(columns)] = column
    return values
