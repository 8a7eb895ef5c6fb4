"""A check of a few milliseconds that a backend agrees with the reference on a device."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from . import reference
from .interface import Backend, BatchOptions, SpectralOptions
from .loader import Unavailable

_TOLERANCE = 1e-4


def check(backend: Backend, device: torch.device | str) -> None:
    """Raise `Unavailable` if a result differs. The reference runs on the CPU, in float64."""
    with torch.no_grad():
        for cases in (_spectral_norm, _batch_norm):
            actual = cases(backend, torch.empty(0, dtype=torch.float32, device=device))
            expected = cases(reference, torch.empty(0, dtype=torch.float64, device="cpu"))
            for (name, got), (_, wanted) in zip(actual, expected, strict=True):
                assert got is not None and wanted is not None
                error = float((got.cpu() - wanted).norm() / wanted.norm())
                if not error < _TOLERANCE:
                    raise Unavailable(f"the self-check failed: {name} is off by {error:.2g}")


def _values(like: Tensor, *shape: int, phase: float) -> Tensor:
    """Irregular numbers that leave the random state alone."""
    steps = torch.arange(math.prod(shape), dtype=torch.float64, device="cpu")
    return (steps * steps * 0.37 + phase).sin().view(shape).to(like)


def _spectral_norm(backend: Backend, like: Tensor) -> Iterator[tuple[str, Tensor | None]]:
    for rows, columns, u_first in ((5, 7, True), (96, 260, False)):
        weight, grad = (_values(like, rows, columns, phase=phase) for phase in (1, 2))
        u, v = _values(like, rows, phase=3), _values(like, columns, phase=4)
        options = SpectralOptions(dim=0, iterations=1, u_first=u_first, eps=1e-12)
        output, saved = backend.spectral_norm_forward(weight, u, v, options)(weight, u, v)
        yield "spectral norm's output", output
        yield "spectral norm's state", torch.cat([u, v])
        assert saved is not None
        grad_weight = backend.spectral_norm_backward(weight, options)(grad, weight, saved)
        yield "spectral norm's gradient", grad_weight


def _batch_norm(backend: Backend, like: Tensor) -> Iterator[tuple[str, Tensor | None]]:
    options, wanted = BatchOptions(training=True, eps=1e-5), (True, True, True, False)
    for shape, in_stages in (((3, 5, 7), False), ((2, 3, 9000), False), ((1100, 24), True)):
        input, grad = (_values(like, *shape, phase=phase) for phase in (1, 2))
        weight, bias, mean, var = (_values(like, shape[1], phase=phase) for phase in (3, 4, 5, 6))

        tensors = (input, weight, bias, None, None, mean, var, None)
        forward = backend.batch_norm_forward(tensors, options)
        moments = forward.moments(tensors)[None] if in_stages else None
        output, statistics = forward.normalise(tensors, 0.5, moments)
        yield "batch norm's output", output
        yield "batch norm's state", torch.cat([mean, var])

        assert statistics is not None
        saved = (grad, input, statistics, weight, bias, None, None)
        backward = backend.batch_norm_backward(saved, options, wanted)
        sums = backward.sums(saved)[0][None] if in_stages else None
        grad_input, grad_weight, _, _ = backward.gradients(saved, sums)
        yield "batch norm's input gradient", grad_input
        if not in_stages:
            yield "batch norm's weight gradient", grad_weight
