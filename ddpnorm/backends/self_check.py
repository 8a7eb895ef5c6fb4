"""A short check that a backend agrees with the reference on a device, in each floating type."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from ..distributed.records import BACKWARD, FORWARD, TAG_SIZE, Tag, awaiting_verdict
from . import reference
from .interface import (
    Backend,
    BatchOptions,
    BatchTensors,
    GradientTensors,
    Maybe,
    SpectralOptions,
    SpectralTensors,
    Variant,
    Wanted,
)
from .loader import Unavailable

# The largest relative error of a result.
_TOLERANCES = {torch.float32: 1e-4, torch.float64: 1e-10, torch.bfloat16: 2e-2, torch.float16: 3e-3}

Draw = Callable[..., Tensor]  # makes a tensor from its sizes and a `phase`
Results = Iterator[tuple[str, Maybe]]


def check(backend: Backend, device: torch.device | str) -> None:
    """Raise `Unavailable` if a result differs. The reference runs on the CPU, in float64."""
    for dtype, tolerance in _TOLERANCES.items():
        for cases in (_spectral_norm, _spectral_norms, _batch_norm, _deferred_batch_norm):
            actual = cases(backend, partial(_values, dtype, dtype, device))
            expected = cases(reference, partial(_values, dtype, torch.float64, "cpu"))
            with torch.no_grad():
                for (name, got), (_, wanted) in zip(actual, expected, strict=True):
                    assert got is not None and wanted is not None
                    error = float((got.cpu() - wanted).norm() / wanted.norm())
                    if not error < tolerance:
                        problem = f"{name} is off by {error:.2g} in {dtype}"
                        raise Unavailable(f"the self-check failed: {problem}")


def _values(
    precision: torch.dtype, dtype: torch.dtype, device: torch.device | str, *shape: int, phase: int
) -> Tensor:
    """Return irregular numbers that `precision` holds exactly, leaving the random state alone."""
    steps = torch.arange(math.prod(shape), dtype=torch.float64, device="cpu")
    return (steps * steps * 0.37 + phase).sin().view(shape).to(precision).to(device, dtype)


def _spectral_layers(draw: Draw) -> Iterator[tuple[SpectralTensors, Tensor, SpectralOptions]]:
    """Yield the tensors, gradient and options of a small layer and of a larger one."""
    for rows, columns, u_first in ((5, 7, True), (96, 260, False)):
        weight, grad = (draw(rows, columns, phase=phase) for phase in (1, 2))
        tensors = SpectralTensors(weight, draw(rows, phase=3), draw(columns, phase=4))
        yield tensors, grad, SpectralOptions(dim=0, iterations=1, u_first=u_first, eps=1e-12)


def _spectral_norm(backend: Backend, draw: Draw) -> Results:
    for layer, grad, options in _spectral_layers(draw):
        output, saved = backend.spectral_norm_forward(layer, options)(*layer)
        yield "spectral norm's output", output
        yield "spectral norm's state", torch.cat([layer.u, layer.v])
        assert saved is not None
        backward = backend.spectral_norm_backward(layer.weight, options)
        yield "spectral norm's gradient", backward(grad, layer.weight, saved)


def _spectral_norms(backend: Backend, draw: Draw) -> Results:
    layers, grads, options = zip(*_spectral_layers(draw), strict=True)
    weights, us, vs = zip(*layers, strict=True)
    outputs, saved = backend.spectral_norms_forward(layers, options, True)(layers)
    yield from (("an output of a list of spectral norms", output) for output in outputs)
    yield "the state of a list of spectral norms", torch.cat([*us, *vs])
    assert saved is not None
    for grad in backend.spectral_norms_backward(grads, weights, options)(grads, weights, saved):
        yield "a gradient of a list of spectral norms", grad


def _batch_norm(backend: Backend, draw: Draw) -> Results:
    options, wanted = BatchOptions(training=True, eps=1e-5), Wanted(True, True, True, False)
    for shape, is_synchronized in (((3, 5, 7), False), ((2, 3, 9000), False), ((1100, 24), True)):
        input, grad = (draw(*shape, phase=phase) for phase in (1, 2))
        weight, bias, mean, var = (draw(shape[1], phase=phase) for phase in (3, 4, 5, 6))

        tensors = BatchTensors(input, weight, bias, running_mean=mean, running_var=var)
        forward, moments = backend.batch_norm_forward(tensors, options), None
        if is_synchronized:
            moments = awaiting_verdict(forward.moments(tensors, Tag(FORWARD, 7, 2, 11))[None])
        output, statistics = forward.normalize(tensors, 0.5, moments)
        yield "batch norm's output", output
        yield "batch norm's state", torch.cat([mean, var])

        assert statistics is not None
        saved = GradientTensors(grad, input, statistics, weight, bias)
        backward, sums = backend.batch_norm_backward(saved, options, wanted), None
        if moments is not None:
            tag = Tag(BACKWARD, 7, call=moments.verdict[TAG_SIZE:])
            sums = awaiting_verdict(backward.sums(saved, tag)[0][None])
        grad_input, grad_weight, _, _ = backward.gradients(saved, sums)
        yield "batch norm's input gradient", grad_input
        if sums is None:
            yield "batch norm's weight gradient", grad_weight
        else:
            yield "batch norm's verdict on the ranks' tags", sums.verdict


def _deferred_batch_norm(backend: Backend, draw: Draw) -> Results:
    input, residual, output = (draw(3, 5, 8, phase=phase) for phase in (1, 2, 3))
    tensors = BatchTensors(input, draw(5, phase=4), draw(5, phase=5))
    forward = backend.batch_norm_forward(tensors, BatchOptions(True, 1e-5, is_deferred=True))
    affine, statistics = forward.normalize(tensors, 0.5, None)
    assert statistics is not None
    backend.batch_norm_output(input, Variant("gelu"))(input, residual, affine, statistics, output)
    yield "a deferred batch norm's output", output
