"""Batch norm's arithmetic on every backend: accuracy, layouts and reproducibility."""

import contextlib
import copy
import math
import random
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import ddpnorm

from .. import backends
from ..support import (
    FLOATS,
    assert_as_accurate,
    assert_identical,
    assert_same,
    channels_last,
    error,
    misaligned,
    randomize,
    textbook_batch_norm,
)

TORCHS = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}
SHAPES = [
    (21, 1),
    (300, 37),
    (6, 1100),
    (4, 5, 3),
    (2, 3, 9001),
    (70, 6, 7, 7),
    (3, 150, 2, 2),
    (9, 24, 1, 1),
    (2, 16, 40, 32),
    (2, 5, 3, 4, 6),
]


def step(layer, input, grad):
    input = input.detach().requires_grad_()
    layer.zero_grad()
    output = layer(input)
    output.backward(grad)
    return {
        "output": output,
        "grad_input": input.grad,
        "grad_weight": layer.weight.grad,
        "grad_bias": layer.bias.grad,
        "running_mean": layer.running_mean.clone(),
        "running_var": layer.running_var.clone(),
    }


def ours(torchs, device):
    return ddpnorm.convert(copy.deepcopy(torchs)).to(device)


def exact_step(layer, input, grad):
    """The textbook formulas in extended precision, so that they can judge float64 too."""
    x, g = (t.double().movedim(1, -1).numpy().astype(np.longdouble) for t in (input, grad))
    weight, bias, running_mean, running_var, _ = (
        t.numpy().astype(np.longdouble) for t in layer.state_dict().values()
    )
    dims = tuple(range(x.ndim - 1))
    mean, var = running_mean, running_var
    if layer.training:
        mean, var = x.mean(dims), x.var(dims)
        running_mean = running_mean + layer.momentum * (mean - running_mean)
        running_var = running_var + layer.momentum * (x.var(dims, ddof=1) - running_var)
    std = np.sqrt(var + layer.eps)
    xhat = (x - mean) / std
    projected = g - g.mean(dims) - xhat * (g * xhat).mean(dims) if layer.training else g
    results = {
        "output": np.moveaxis(xhat * weight + bias, -1, 1),
        "grad_input": np.moveaxis(projected * weight / std, -1, 1),
        "grad_weight": (g * xhat).sum(dims),
        "grad_bias": g.sum(dims),
        "running_mean": running_mean,
        "running_var": running_var,
    }
    return {name: torch.from_numpy(value.astype(np.float64)) for name, value in results.items()}


@backends.on(backends.ALL)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("layout", [torch.clone, channels_last], ids=["planar", "channels_last"])
def test_error_is_within_twice_torchs(device, dtype, training, layout):
    for shape in SHAPES:
        torchs = randomize(TORCHS[len(shape)](shape[1], momentum=0.3)).train(training)
        torchs = torchs.double() if dtype == torch.float64 else torchs
        input = layout((torch.randn(shape) * 2 + 1).to(dtype))
        # Following the input a little, so that neither the sums nor the input gradient cancel.
        grad = layout((torch.randn(shape) + 0.3 * input + 0.5).to(dtype))
        exact = exact_step(torchs, input, grad)
        actual = step(ours(torchs, device), input.to(device), grad.to(device))
        expected = step(torchs, input, grad)
        assert_as_accurate(actual, expected, exact, dtype)
        assert {k: v.dtype for k, v in actual.items()} == {k: v.dtype for k, v in expected.items()}


def strided(choose, shape, device="cpu", dtype=torch.float64):
    """Random values, with their dimensions in any order in memory, and sometimes with gaps."""
    order = choose.sample(range(len(shape)), len(shape))
    steps = [choose.choice([1, 1, 1, 1, 2]) for _ in shape]
    whole = torch.randn([shape[d] * steps[d] for d in order]).to(device, dtype)
    whole = whole.permute([order.index(d) for d in range(len(shape))])
    return whole[tuple(slice(None, None, step) for step in steps)]


@backends.on(backends.ALL)
@pytest.mark.parametrize("seed", range(4))
def test_any_strides_give_torchs_values_and_layout(device, seed):
    choose = random.Random(seed)
    for _ in range(12):
        shape = [choose.randint(2, 9) for _ in range(choose.randint(2, 5))]
        torchs = randomize(TORCHS[len(shape)](shape[1]).double()).train(choose.random() < 0.7)
        layer, input = ours(torchs, device), strided(choose, shape, device)
        grads = [strided(choose, shape, device), input[:1].expand(shape), torch.randn_like(input)]
        grad = choose.choice(grads)
        actual = step(layer, input, grad)
        assert_same(actual, step(torchs, input.cpu().contiguous(), grad.cpu().contiguous()))
        assert actual["output"].stride() == torchs.to(device)(input).stride()


class Untouched(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("path", ["native", "reference", "traced"])
def test_dimensions_of_one_with_any_strides(path, training, dtype):
    """Torch's fused operators misjudge some of these layouts, so the judge is the textbook."""
    choose = random.Random(0)
    for _ in range(300):
        shape = [choose.choice([1, 1, 3, 4]) for _ in range(choose.randint(2, 5))]
        if math.prod(shape) < 3 * shape[1]:
            continue
        torchs = randomize(TORCHS[len(shape)](shape[1])).train(training)
        torchs = torchs.double() if dtype == torch.float64 else torchs
        input, grad = (strided(choose, shape, dtype=dtype) for _ in range(2))
        input = choose.choice([input, input.contiguous(), channels_last(input)])
        layer, traced = ours(torchs, "cpu"), path == "traced"
        with Untouched() if traced else ddpnorm.use_backend(path):
            actual = step(layer, input, grad)
        tolerance = 1e-9 if dtype == torch.float64 else 0.02
        actual = {name: value.double() for name, value in actual.items()}
        assert_same(actual, exact_step(torchs, input, grad), tolerance)


@pytest.mark.parametrize("seed", range(2))
def test_strides_are_kept_where_torchs_cuda_kernels_keep_them(device, seed):
    choose = random.Random(seed)
    for _ in range(12):
        shape = [choose.randint(2, 5) for _ in range(choose.randint(2, 5))]
        torchs = randomize(TORCHS[len(shape)](shape[1]).double()).train(choose.random() < 0.7)
        input, grad = (strided(choose, shape, device) for _ in range(2))
        with mock.patch("ddpnorm.ops.batch_norm._torch_keeps_strides", return_value=True):
            actual = step(ours(torchs, device), input, grad)
        assert_same(actual, step(torchs, input.cpu().contiguous(), grad.cpu().contiguous()))
        assert actual["output"].stride() == torch.empty_like(input).stride()


@backends.on(backends.ALL)
@pytest.mark.parametrize("layout", [torch.clone, channels_last], ids=["planar", "channels_last"])
@pytest.mark.parametrize(
    ("dtype", "mean", "outlier", "tolerance"),
    [
        (torch.float32, 1000, 0, 1e-6),
        (torch.float32, 1e6, 0, 1e-6),
        (torch.float32, 0, 1e6, 1e-6),
        (torch.float32, 1e4, -1e4, 1e-6),
        (torch.float64, 1e9, 0, 1e-14),
        (torch.float64, 0, 1e9, 1e-14),
    ],
    ids=str,
)
def test_statistics_of_a_million_values(device, layout, dtype, mean, outlier, tolerance):
    input = torch.randn(16, 2, 256, 256, dtype=dtype) + mean
    input[0, :, 0, 0] += outlier  # first, where an algorithm would look for a pivot
    layer = ddpnorm.BatchNorm2d(2, momentum=1.0, device=device, dtype=dtype)
    layer(layout(input).to(device))
    centered = input.double() - mean  # exact
    squares = centered.square().sum((0, 2, 3)) - centered.sum((0, 2, 3)).square() / 2**20
    assert error(layer.running_var, squares / (2**20 - 1)) < tolerance
    exact_mean = centered.mean((0, 2, 3)) + mean
    assert error(layer.running_mean, exact_mean) < 10 * tolerance


@backends.on(["reference", *backends.CPU_KERNELS])
@pytest.mark.parametrize("layout", [torch.clone, channels_last], ids=["planar", "channels_last"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(5, 7, 171, 173), (3, 1030, 19, 21), (1, 24, 61, 67)], ids=str)
def test_a_large_batchs_channels_are_each_accurate_whatever_the_others_hold(
    device, layout, dtype, shape
):
    input = torch.randn(shape) + torch.randn(shape[1], 1, 1) * 5
    input[:, 1] += 200
    input[0, 2, 0, 0] = 6000
    input[:, 3] = 0.1
    input[-1, 4, -1, -1] = torch.nan
    input = layout(input.to(dtype))
    layer = ddpnorm.BatchNorm2d(shape[1], momentum=1.0)
    layer(input)
    var, mean = torch.var_mean(input.double(), (0, 2, 3))
    mean[4], var[4] = 0, 1  # as they were
    tolerance = 2e-6 if dtype == torch.float32 else 1e-4
    torch.testing.assert_close(layer.running_var.double(), var, rtol=tolerance, atol=1e-15)
    torch.testing.assert_close(layer.running_mean.double(), mean, rtol=tolerance, atol=tolerance)


@backends.on(backends.KERNELS)
def test_a_constant_channel_has_no_variance(device):
    layer = randomize(ddpnorm.BatchNorm1d(3, momentum=1.0, device=device))
    output = layer(torch.full((700, 3, 33), 12345.678, device=device))
    assert layer.running_var.tolist() == [0, 0, 0]
    assert_identical(output, layer.bias[:, None].expand_as(output))


@backends.on(backends.CPU_KERNELS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_conversions_are_torchs(device, dtype):
    """Every value goes in, and halfway cases, subnormals and overflows come out."""
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    for scale in (1.0, 1.5, 2**-9 * 1.25):
        layer = ddpnorm.BatchNorm1d(1, eps=0.0).eval()
        nn.init.constant_(layer.weight, scale)
        for length in (2**16, 4, 2):  # each width of vector
            output = layer(values.view(-1, 1, length))
            assert_identical(output.flatten(), (values.float() * scale).to(dtype))


@backends.on(backends.KERNELS)
@pytest.mark.parametrize("layout", [torch.clone, channels_last], ids=["planar", "channels_last"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(3, 3, 100, 96), (8, 72, 9, 9), (4, 2048, 3, 3)], ids=str)
def test_bits_do_not_depend_on_threads_or_alignment(device, layout, dtype, shape):
    torchs = randomize(nn.BatchNorm2d(shape[1], dtype=torch.promote_types(dtype, torch.float32)))
    input, grad = (layout(torch.randn(shape, dtype=dtype)).to(device) for _ in range(2))
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        expected = step(ours(torchs, device), input, grad)
        for threads, offset in ((2, 0), (3, 1), (5, 3)):
            torch.set_num_threads(threads)
            actual = step(ours(torchs, device), misaligned(input, offset), misaligned(grad, offset))
            assert_identical(actual, expected)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("layout", [torch.clone, channels_last], ids=["planar", "channels_last"])
def test_gradcheck_and_gradgradcheck(device, training, layout):
    layer = randomize(ddpnorm.BatchNorm2d(2, momentum=0.0).double()).train(training).to(device)
    input = layout(torch.randn(2, 2, 3, 2, dtype=torch.float64)).to(device).requires_grad_()

    def function(input, weight, bias):
        return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, input)

    assert torch.autograd.gradcheck(function, (input, layer.weight, layer.bias))
    assert torch.autograd.gradgradcheck(function, (input, layer.weight, layer.bias))


def test_the_first_four_derivatives_are_exact(device):
    layer = randomize(ddpnorm.BatchNorm1d(3).double()).to(device)
    input = torch.randn(6, 3, 2, dtype=torch.float64).to(device).requires_grad_()
    wrt = (input, layer.weight, layer.bias)
    actual, exact = layer(input), textbook_batch_norm(*wrt)
    for _ in range(4):
        actual, exact = (
            torch.cat(
                [g.flatten() for g in torch.autograd.grad(y.sin().sum(), wrt, create_graph=True)]
            )
            for y in (actual, exact)
        )
        assert error(actual, exact) < 1e-9
        actual, exact = (y / exact.detach().norm() for y in (actual, exact))


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("frozen", ["input", "weight", "bias", "weight bias", "input weight"])
def test_any_argument_may_be_frozen(device, training, frozen):
    torchs = randomize(nn.BatchNorm1d(5).double()).train(training).to(device)
    values, grad = torch.randn(2, 7, 5, 3, dtype=torch.float64).to(device)
    results = []
    for layer in (ours(torchs, device), torchs):
        tensors = {"input": values.clone(), "weight": layer.weight, "bias": layer.bias}
        for name, tensor in tensors.items():
            tensor.requires_grad_(name not in frozen)
        layer(tensors["input"]).backward(grad)
        results.append([tensor.grad for tensor in tensors.values()])
    assert_same(*results)


@backends.on(backends.CPU_KERNELS)
@pytest.mark.parametrize("layout", [torch.clone, channels_last], ids=["planar", "channels_last"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_outputs_that_bypass_the_cache(device, layout, dtype):
    """From 16 MB, as these are. In eval, each half of the batch gives the same bits by itself."""
    layer = randomize(ddpnorm.BatchNormAct2d(32))
    shape = (32 // dtype.itemsize, 32, 128, 128)
    input, grad = (layout(torch.randn(shape, dtype=dtype)) for _ in range(2))
    torchs = nn.BatchNorm2d(32)
    torchs.load_state_dict(layer.state_dict())
    actual, expected = (
        step(ours(torchs, device), input, grad),
        step(torchs, input.float().contiguous(), grad.float().contiguous()),
    )
    for name in ("output", "grad_input"):
        assert error(actual[name], expected[name]) < 4 * torch.finfo(dtype).eps

    whole = step(layer.eval(), input, grad)
    parts = [step(layer, *part) for part in zip(input.chunk(2), grad.chunk(2), strict=True)]
    for name in ("output", "grad_input"):
        assert_identical(whole[name], torch.cat([part[name] for part in parts]))


@pytest.mark.parametrize("watched", [False, True], ids=["planned", "traced"])
def test_parameters_and_buffers_with_any_strides(device, watched):
    choose = random.Random(0)
    for _ in range(16):
        shape = [choose.randint(2, 5) for _ in range(choose.randint(2, 4))]
        torchs = randomize(TORCHS[len(shape)](shape[1]).double()).train(choose.random() < 0.5)
        layer = ours(torchs, device)
        for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
            spacing = choose.randint(1, 3)
            tensor.data = torch.stack([tensor.data + i for i in range(spacing)], 1)[:, 0]
        input, grad = (strided(choose, shape, device) for _ in range(2))
        with contextlib.ExitStack() as stack:
            if watched:
                stack.enter_context(ddpnorm.use_backend("auto"))
                stack.enter_context(FlopCounterMode(display=False))
            actual = step(layer, input, grad)
        assert_same(actual, step(torchs, input.cpu().contiguous(), grad.cpu().contiguous()))


def wants_huge_pages(tensor):
    middle = tensor.data_ptr() + tensor.nbytes // 2
    regions = re.findall(
        r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S
    )
    return any(int(a, 16) <= middle < int(b, 16) and "hg" in flags for a, b, flags in regions)


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="none here")
def test_a_large_output_and_gradient_ask_for_huge_pages():
    input = torch.randn(8, 16, 256, 257, requires_grad=True)
    with ddpnorm.use_backend("native"):
        output = ddpnorm.BatchNorm2d(16)(input)
    (grad,) = torch.autograd.grad(output, input, input)
    assert wants_huge_pages(output) and wants_huge_pages(grad)
    assert error(output, nn.BatchNorm2d(16)(input)) < 1e-5
