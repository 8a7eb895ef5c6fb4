"""Shapes chosen to reach each branch of the launch heuristics, and checks against float64."""

from dataclasses import dataclass, replace

import torch

from ddpnorm.backends import reference
from ddpnorm.backends.interface import (
    BatchOptions,
    BatchTensors,
    GradientTensors,
    SpectralOptions,
    SpectralTensors,
    Variant,
    Wanted,
)
from ddpnorm.distributed.records import BACKWARD, FORWARD, TAG_SIZE, Tag, awaiting_verdict


@dataclass(frozen=True)
class BatchCase:
    shape: tuple[int, ...]
    plan: tuple[str, int, int]  # a float32 forward's last packing and blocks, and its launches
    channels_last: bool = False
    masked: bool = False
    residual: bool = False
    per_sample: bool = False
    activation: str = "identity"
    momentum: float | None = 0.1
    training: bool = True
    synchronized: bool = False
    affine: bool = True
    has_backward: bool = True
    deferred: bool = False

    def results(self, backend, place):
        """Everything that a forward and a backward write. `place` puts a tensor on the device."""
        draw = _drawer()
        samples, channels, *sizes = self.shape
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        input, residual = draw(*self.shape) * 2 + 3, draw(*self.shape)
        grad = draw(*self.shape) + 0.25 * input
        mask = draw(samples, 1, *sizes) > -0.5 if self.masked else None
        input, residual, grad = (
            place(tensor.where(mask, torch.nan) if self.masked else tensor, layout)
            for tensor in (input, residual, grad)
        )
        affine = (samples, channels) if self.per_sample else (channels,)
        weight, bias = (place(draw(*affine) + 1) if self.affine else None for _ in range(2))
        mask = mask if mask is None else mask.to(input.device)
        residual = residual if self.residual else None
        mean, var = place(draw(channels) + 3), place(draw(channels).abs() + 1)
        batches = torch.tensor(3, device=input.device)
        transform = (weight, bias, residual, mask)
        variant = Variant(self.activation, 0.2, self.per_sample)
        options = BatchOptions(
            self.training, 1e-5, self.momentum is None, variant, self.has_backward
        )._replace(is_deferred=self.deferred)

        # The other ranks are an empty one, and a copy of this one.
        def gathered(record):
            return awaiting_verdict(torch.stack([torch.zeros_like(record), record, record]))

        tensors = BatchTensors(input, *transform, mean, var, batches)
        forward = backend.batch_norm_forward(tensors, options)
        tag = Tag(FORWARD, layer=1 << 40, requires_grad=2, call=5)
        moments = gathered(forward.moments(tensors, tag)) if self.synchronized else None
        output, statistics = forward.normalize(tensors, self.momentum, moments)
        if self.deferred:
            affine, output = output, torch.empty_like(input)
            backend.batch_norm_output(input, variant)(input, residual, affine, statistics, output)
        results = {"output": output, "running_mean": mean, "running_var": var, "batches": batches}
        if not self.has_backward:
            return results

        tensors = GradientTensors(grad, input, statistics, *transform)
        wanted = Wanted(True, self.affine, self.affine, self.residual)
        backward = backend.batch_norm_backward(tensors, options, wanted)
        if self.synchronized:
            tag = Tag(BACKWARD, tag.layer, call=moments.verdict[TAG_SIZE:])
            sums, grad_weight, grad_bias = backward.sums(tensors, tag)
            grad_input, _, _, grad_residual = backward.gradients(tensors, gathered(sums))
        else:
            grad_input, grad_weight, grad_bias, grad_residual = backward.gradients(tensors, None)
        return {
            **results,
            "count": statistics[-1].long(),
            "grad_input": grad_input,
            "grad_residual": grad_residual,
            "grad_weight": grad_weight,
            "grad_bias": grad_bias,
        }


@dataclass(frozen=True)
class SpectralCase:
    shape: tuple[int, ...]
    grids: tuple[tuple[int, int], ...]  # of each product's launch in a float32 forward
    channels_last: bool = False
    dim: int = 0
    iterations: int = 1
    u_first: bool = False
    target: float = 1.0
    clip: bool = False
    zero_vectors: bool = False

    def arguments(self, place):
        draw = _drawer()
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        # Positive means keep sigma clear of cancellation, even before an iteration.
        weight, grad = place(draw(*self.shape) + 0.5, layout), place(draw(*self.shape) + 1, layout)
        rows = self.shape[self.dim]
        u, v = (draw(size).abs() + 0.1 for size in (rows, weight.numel() // rows))
        u, v = (place(each * (not self.zero_vectors) / each.norm()) for each in (u, v))
        options = SpectralOptions(
            self.iterations, self.dim, self.u_first, 1e-12, self.target, self.clip
        )
        return weight, u, v, options, grad

    def results(self, backend, place):
        weight, u, v, options, grad = self.arguments(place)
        output, saved = backend.spectral_norm_forward(SpectralTensors(weight, u, v), options)(
            weight, u, v
        )
        grad_weight = backend.spectral_norm_backward(weight, options)(grad, weight, saved)
        return {"output": output, "u": u, "v": v, "grad_weight": grad_weight}


@dataclass(frozen=True)
class ListCase:
    layers: tuple[SpectralCase, ...]
    launches: tuple[int, int]  # forward and backward
    unused: tuple[int, ...] = ()

    def results(self, backend, place):
        weights, us, vs, options, grads = zip(
            *(x.arguments(place) for x in self.layers), strict=True
        )
        tensors = list(map(SpectralTensors, weights, us, vs))
        outputs, saved = backend.spectral_norms_forward(tensors, options, True)(tensors)
        grads = [None if index in self.unused else grad for index, grad in enumerate(grads)]
        backward = backend.spectral_norms_backward(grads, weights, options)
        grads = backward(grads, weights, saved)
        columns = {"output": outputs, "u": us, "v": vs, "grad_weight": grads}
        return {f"{name} {i}": x for name, each in columns.items() for i, x in enumerate(each)}


def _drawer():
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator)


def placer(dtype, device="cpu", *, offset=0, widen=False):
    """Rounds a tensor to `dtype`, and puts it `offset` elements into a fresh allocation."""

    def place(tensor, layout=torch.contiguous_format):
        tensor = tensor.to(dtype).contiguous(memory_format=layout)
        if widen:
            return tensor.double()
        memory = torch.empty(tensor.numel() + offset, dtype=dtype, device=device)
        return memory.as_strided(tensor.shape, tensor.stride(), offset).copy_(tensor)

    return place


def check(case, backend, dtype=torch.float32, device="cpu", offset=0):
    """Compare `backend` with the reference in float64, and return its results."""
    actual = case.results(backend, placer(dtype, device, offset=offset))
    expected = case.results(reference, placer(dtype, widen=True))
    # Half precision has only its final rounding to show. In float64 the reference's own rounding
    # counts too: its matrix products are 17 ulps from those in long double, and the kernels' are 2.
    ulps = {2: 1, 4: 8, 8: 32}[dtype.itemsize]
    for name, wanted in expected.items():
        if wanted is None or not wanted.is_floating_point():
            assert actual[name] is wanted or actual[name].item() == wanted.item(), name
        elif wanted.numel():
            wanted = wanted.where(wanted.to(dtype).isfinite(), wanted.to(dtype))  # float16's range
            allowed = ulps * torch.finfo(dtype).eps * wanted.nan_to_num(0, 0, 0).abs().max().item()
            allowed = max(allowed, torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps)
            got = actual[name].cpu().double()
            torch.testing.assert_close(
                got, wanted, rtol=0, atol=allowed, msg=f"{name}: {{}}".format
            )
    return actual


def _last(shape, plan, **options):
    return BatchCase(shape, plan, channels_last=True, **options)


_SHAPES = {
    "short rows share a tile": BatchCase((3, 5, 7), ("elements", 1, 1)),
    "a channel to a block": BatchCase((4, 3, 504), ("rows", 3, 1)),
    "sliced rows": BatchCase((5, 2, 16400), ("rows", 18, 3)),
    "sliced rows of odd length": BatchCase((5, 2, 5001), ("elements", 12, 3)),
    "slices span many short rows": BatchCase((7000, 3, 3), ("elements", 15, 3)),
    "small maps": BatchCase((9, 16, 7, 7), ("columns", 4, 1)),
    "sliced small maps": BatchCase((210, 8, 7, 7), ("columns", 10, 3)),
    "maps under a cache line": BatchCase((40, 10, 4, 4), ("columns", 5, 1)),
    "columns in one block": BatchCase((9, 5), ("elements", 1, 1)),
    "few samples widen a tile": BatchCase((2, 704), ("columns", 3, 1)),
    "half a cache line to a tile": _last((2, 56, 25, 25), ("columns", 4, 1)),
    "a cache line to a tile": _last((2, 136, 9, 9), ("columns", 5, 1)),
    "sliced columns": _last((3, 24, 33, 35), ("columns", 10, 3)),
    "16-bit slices of half a line": _last((2, 64, 33, 33), ("columns", 16, 3)),
    "sliced columns of odd width": _last((3, 19, 31, 33), ("elements", 14, 3)),
    "three channels last": _last((2, 3, 70, 70), ("elements", 7, 3)),
}
_FUSED = {"masked": True, "residual": True}


def _like(name, plan=None, **options):
    return replace(_SHAPES[name], plan=plan or _SHAPES[name].plan, **options)


_ROWS, _COLUMNS = "a channel to a block", "a cache line to a tile"
_ODD_ROWS, _ODD_COLUMNS = "sliced rows of odd length", "sliced columns of odd width"

BATCH_CASES = {
    **_SHAPES,
    "no affine map": _like(_ROWS, affine=False),
    "no backward": _like(_ODD_ROWS, has_backward=False),
    "relu": _like(_ROWS, activation="relu"),
    "relu, channels last": _like("sliced columns", activation="relu"),
    "relu, odd rows": _like("short rows share a tile", activation="relu"),
    "masked rows": _like(_ROWS, activation="leaky_relu", **_FUSED),
    "masked columns": _like(_COLUMNS, **_FUSED),
    "masked small maps": _like("small maps", ("elements", 16, 1), masked=True),
    "masked relu": _like(_ODD_ROWS, activation="relu", **_FUSED),
    "masked silu, channels last": _like(_ODD_COLUMNS, activation="silu", **_FUSED),
    "small maps with a residual": _like("small maps", activation="relu", residual=True),
    "leaky relu": _like(_COLUMNS, activation="leaky_relu"),
    "relu6": _like(_COLUMNS, activation="relu6"),
    "hardswish": _like(_ROWS, activation="hardswish"),
    "gelu on small maps": _like("small maps", activation="gelu"),
    "deferred in one block": _like(_ROWS, ("rows", 3, 3), activation="relu", deferred=True),
    "deferred in slices": _like(
        "sliced columns", ("columns", 10, 4), momentum=None, residual=True, deferred=True
    ),
    "deferred eval": _like(_ROWS, ("rows", 3, 2), training=False, affine=False, deferred=True),
    "deferred and synchronized": _like(_ROWS, ("rows", 3, 4), synchronized=True, deferred=True),
    "per sample in one slice": _like(_ROWS, ("rows", 6, 3), per_sample=True, masked=True),
    "samples share a tile": BatchCase((43, 3, 50), ("elements", 33, 3), per_sample=True),
    "samples share a tile, channels last": _last(
        (7, 24, 3, 3), ("columns", 3, 3), per_sample=True, activation="silu", masked=True
    ),
    "slices share a sample": BatchCase(
        (2, 2, 21001), ("elements", 20, 3), per_sample=True, **_FUSED
    ),
    "slices share a sample, channels last": _last(
        (2, 24, 60, 60), ("columns", 20, 3), per_sample=True
    ),
    "cumulative": _like(_ROWS, ("rows", 3, 3), momentum=None),
    "cumulative in slices": _like(_ODD_COLUMNS, momentum=None),
    "eval": _like(_ODD_ROWS, ("elements", 12, 1), training=False),
    "eval with nothing to sum": _like(_COLUMNS, training=False, affine=False),
    "eval with relu": _like(
        _ODD_COLUMNS, ("elements", 14, 1), training=False, activation="relu", **_FUSED
    ),
    "eval per sample": _like(_ROWS, ("rows", 6, 1), training=False, per_sample=True),
    "synchronized": _like(_ROWS, ("rows", 3, 3), synchronized=True),
    "synchronized in slices": _like(_ODD_ROWS, ("elements", 12, 4), synchronized=True, masked=True),
    "synchronized, channels last": _like(
        _ODD_COLUMNS, ("elements", 12, 4), synchronized=True, per_sample=True
    ),
    "synchronized and cumulative": BatchCase(
        (2, 704), ("columns", 3, 3), synchronized=True, momentum=None
    ),
    "no samples": BatchCase((0, 3, 5), ("elements", 1, 3), synchronized=True),
    "no samples, per sample": BatchCase((0, 3), ("elements", 1, 3), per_sample=True),
    "no positions": BatchCase((2, 3, 0), ("rows", 1, 3), per_sample=True),
}

_ONE = ((1, 1),)
_CONVOLUTION = SpectralCase((40, 50, 3, 3), ((5, 1), (29, 1)), True, u_first=True)
SPECTRAL_CASES = {
    "one block": SpectralCase((24, 4), _ONE),
    "one block, three iterations": SpectralCase((30, 67), _ONE, iterations=3, u_first=True),
    "one block, eval": SpectralCase((5, 7), _ONE, iterations=0),
    "whole products": SpectralCase((96, 260), ((17, 1), (12, 1))),
    "a sliced row product": SpectralCase((9, 5001), ((79, 1), (2, 10))),
    "a sliced column product": SpectralCase((2100, 18), ((2, 7), (66, 1))),
    "one row": SpectralCase((1, 20001), ((1, 5), (79, 1)), u_first=True),
    "two iterations": SpectralCase((96, 260), ((17, 1), (12, 1)) * 2, iterations=2),
    "eval": SpectralCase((9, 5001), ((2, 10),), iterations=0),
    "channels last": _CONVOLUTION,
    "channels last, eval": replace(_CONVOLUTION, grids=((5, 1),), iterations=0),
    "transposed convolution": SpectralCase((300, 12, 3, 3), ((57, 1), (2, 6)), dim=1),
    "transposed matrix": SpectralCase((260, 96), ((33, 1), (6, 1)), dim=1),
    "transposed, channels last": SpectralCase((30, 70, 3, 3), ((34, 1), (5, 1)), True, 1),
    "a restart in one block": SpectralCase((24, 4), _ONE, zero_vectors=True),
    "a restart, channels last": replace(_CONVOLUTION, zero_vectors=True),
    "clipped": SpectralCase((5, 7), _ONE, target=0.5, clip=True),
    "below the target": SpectralCase((5, 7), _ONE, target=50.0, clip=True),
}


def _layers(*names):
    return tuple(SPECTRAL_CASES[name] for name in names)


LIST_CASES = {
    "one block each": ListCase(_layers("one block", "one block, eval", "clipped"), (3, 2)),
    "every size": ListCase(
        _layers("whole products", "one block", "eval", "channels last", "a sliced column product"),
        (4, 3),
        unused=(0,),
    ),
}

SMALL_CASES = {
    **{f"batch norm: {name}": case for name, case in BATCH_CASES.items()},
    **{f"spectral norm: {name}": case for name, case in SPECTRAL_CASES.items()},
    **{f"spectral norms: {name}": case for name, case in LIST_CASES.items()},
}
# These take seconds each on the simulator, and nothing in them depends on the type.
LARGE_CASES = {
    "batch norm: many channels share a tile": BatchCase((9, 1030, 64), ("rows", 258, 1)),
    "batch norm: blocks take tiles in turn": BatchCase((3, 70004), ("columns", 137, 1)),
    "batch norm: as many slices as blocks run": _last((2, 3, 430, 430), ("elements", 256, 3)),
    "spectral norm: both sliced": SpectralCase((600, 1030), ((65, 2), (75, 2))),
    "spectral norm: long operands": SpectralCase((2049, 2051), ((129, 1), (257, 1))),
    "spectral norms: two briefings": ListCase(_layers("one block") * 57, (3, 3)),
}
CASES = {**SMALL_CASES, **LARGE_CASES}
