"""Spectral norm's kernels, prepared for a list of weights."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

from torch import Tensor

from ..._compat.tensors import mark_written
from ..interface import SpectralNormsBackward, SpectralNormsForward, SpectralOptions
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
    new_weights, new_saveds = [x.new_weight for x in layers], [x.new_saved for x in layers]
    written = [3 * i + j for i, each in enumerate(options) if each.iterations for j in (1, 2)]
    layouts = [layout for layer in layers for layout in (layer.layout, CONTIGUOUS, CONTIGUOUS)]

    def forward(tensors: Sequence[Any]) -> tuple[list[Tensor], list[Any]]:
        outputs = [new() for new in new_weights]
        saveds = [new() if has_backward else None for new in new_saveds]
        columns = tensors[::3], tensors[1::3], tensors[2::3], outputs, saveds
        kernel(*chain.from_iterable(zip(*columns, strict=True)))
        mark_written([tensors[index] for index in written])
        return outputs, saveds

    def forward_on_copies(tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Any]]:
        copies = list(map(dense, tensors, layouts))
        results = forward(copies)
        publish((tensors[index] for index in written), (copies[index] for index in written))
        return results

    return forward if all(map(Layer.is_dense, layers, *columns)) else forward_on_copies


def prepare_backward(
    prepare: Prepare, weights: Sequence[Tensor], options: Sequence[SpectralOptions]
) -> SpectralNormsBackward:
    layers = list(map(backward_layer, weights, options))
    kernel = _prepare(prepare, "spectral_norm_backward", layers)

    def backward(*given: Sequence[Any]) -> list[Any]:
        values: list[Any] = []
        for (_, layout, new_weight, _), grad, weight, saved in zip(layers, *given, strict=True):
            if grad is None:
                values += None, None, None, None
            elif layout is CONTIGUOUS:
                values += grad.contiguous(), weight.contiguous(), new_weight(), saved
            else:
                values += dense(grad, layout), dense(weight, layout), new_weight(), saved
        kernel(*values)
        return values[2::4]

    return backward


def _prepare(prepare: Prepare, kernel: str, layers: list[Layer]) -> Any:
    return prepare(kernel, *(layer.fields for layer in layers[1:]), **layers[0].fields)
