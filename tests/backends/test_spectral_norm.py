"""Spectral norm's arithmetic on every backend: accuracy, layouts and reproducibility."""

import copy
import math

import pytest
import torch
from torch import nn

import ddpnorm

from .. import backends
from ..support import (
    FLOATS,
    SPECTRAL_APIS,
    assert_as_accurate,
    assert_identical,
    assert_same,
    channels_last,
    error,
    misaligned,
)

# Shape and dim.
WEIGHTS = [
    ((24, 4), 0),
    ((1, 768), 0),
    ((300, 1), 0),
    ((70, 2500), 0),
    ((130, 45), 1),
    ((37, 12, 3, 3), 0),
    ((150, 35, 4, 4), 1),
    ((6, 5, 3, 3), 1),
    ((5, 6, 7, 3), 2),
    ((4, 3, 2, 3, 2), 0),
    ((2, 3, 2100), 1),
]


class Holder(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = nn.Parameter(weight)

    def forward(self):
        return self.weight


def step(module, grad):
    output = module()
    (grad_weight,) = torch.autograd.grad(output, module.parameters(), grad)
    u, v = (buffer.clone() for buffer in module.buffers())
    return {"output": output, "grad_weight": grad_weight, "u": u, "v": v}


def torchs_layer(api, weight, **options):
    """Past its first iterations, where sigma may be a difference of nearly equal numbers."""
    module = SPECTRAL_APIS[api][1](Holder(weight.double()), **options)
    with torch.no_grad():
        module()
    return module.to(weight.dtype)


def ours(torchs, device):
    return ddpnorm.convert(copy.deepcopy(torchs)).to(device)


@backends.on(backends.ALL)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("api", SPECTRAL_APIS)
@pytest.mark.parametrize("iterations", [0, 1, 3])
def test_error_is_within_twice_torchs(device, dtype, api, iterations):
    for shape, dim in WEIGHTS:
        for layout in (torch.clone, channels_last)[: 1 + (len(shape) > 2)]:
            weight = layout(torch.randn(shape).to(dtype))
            grad = (torch.randn(shape) + weight).to(dtype)
            torchs = torchs_layer(api, weight, dim=dim, n_power_iterations=iterations or 1)
            torchs.train(iterations > 0)
            exact = step(copy.deepcopy(torchs).double(), grad.double())
            actual = step(ours(torchs, device), grad.to(device))
            assert actual["output"].dtype == actual["grad_weight"].dtype == dtype
            if dtype == torch.float64:  # there is nothing more exact than torch's to measure it by
                assert all(error(actual[name], exact[name]) < 1e-14 for name in exact)
            else:
                assert_as_accurate(actual, step(torchs, grad), exact, dtype)


@pytest.mark.parametrize("api", SPECTRAL_APIS)
def test_any_strides(device, api):
    torchs = torchs_layer(api, torch.randn(6, 5, 4, 3, dtype=torch.float64))
    layer = ours(torchs, device)
    (weight,) = layer.parameters()
    scattered = weight.new_zeros(3, 8, 5, 6).permute(3, 2, 1, 0)[:, :, ::2]
    weight.data = scattered.copy_(weight.detach())
    for buffer in layer.buffers():
        buffer.data = buffer.repeat_interleave(2)[::2]
    grad = torch.randn(6, 1, 4, 1, dtype=torch.float64).expand(weight.shape)
    assert_same(step(layer, grad.to(device)), step(torchs, grad))


def test_a_channels_last_weight_stays_so(device):
    layer = ours(torchs_layer("hook", channels_last(torch.randn(6, 5, 3, 3))), device)
    assert layer().is_contiguous(memory_format=torch.channels_last)


@backends.on(backends.ALL)
@pytest.mark.parametrize("api", SPECTRAL_APIS)
@pytest.mark.parametrize(
    ("dtype", "exponent"),
    [(torch.float32, 100), (torch.float32, -80), (torch.float64, 700), (torch.float64, -700)],
    ids=str,
)
def test_the_scale_of_the_weight_does_not_matter(device, api, dtype, exponent):
    torchs = torchs_layer(api, torch.randn(40, 300, dtype=dtype), eps=0.0)
    layer, grad, scale = ours(torchs, device), torch.randn(40, 300, dtype=dtype), 2.0**exponent
    next(layer.parameters()).data.mul_(scale)
    actual, expected = step(layer, grad.to(device)), step(torchs, grad)
    actual["grad_weight"] *= scale
    assert all(error(actual[k], expected[k]) < 20 * torch.finfo(dtype).eps for k in expected)


@backends.on(backends.KERNELS)
@pytest.mark.parametrize("api", SPECTRAL_APIS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("shape", "dim"), [((70, 2504), 0), ((150, 35, 4, 4), 1)], ids=str)
def test_bits_do_not_depend_on_threads_or_alignment(device, api, dtype, shape, dim):
    torchs = torchs_layer(api, torch.randn(shape, dtype=dtype), dim=dim)
    grad = torch.randn(shape, dtype=dtype).to(device)
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        expected = step(ours(torchs, device), grad)
        for threads, offset in ((2, 0), (3, 1), (5, 3)):
            torch.set_num_threads(threads)
            layer = ours(torchs, device)
            for tensor in (*layer.parameters(), *layer.buffers()):
                tensor.data = misaligned(tensor.data, offset)
            assert_identical(step(layer, misaligned(grad, offset)), expected)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("dim", [0, 1])
def test_gradcheck_and_gradgradcheck(device, dim):
    layer = ours(torchs_layer("hook", torch.randn(3, 2, 2, dtype=torch.float64), dim=dim), device)
    layer.eval()  # gradients don't flow through the iteration, and finite differences would

    def function(weight):
        return torch.func.functional_call(layer, {"weight_orig": weight}, ())

    assert torch.autograd.gradcheck(function, layer.weight_orig)
    assert torch.autograd.gradgradcheck(function, layer.weight_orig)


@pytest.mark.parametrize("api", SPECTRAL_APIS)
def test_the_first_four_derivatives_are_torchs(device, api):
    torchs = torchs_layer(api, torch.randn(5, 4, 2, dtype=torch.float64), dim=1)
    derivatives = []
    for layer in (ours(torchs, device), torchs):
        value, weight = layer(), next(layer.parameters())
        for _ in range(4):
            (value,) = torch.autograd.grad(value.sin().sum(), weight, create_graph=True)
            derivatives.append(value)
    assert_same(derivatives[:4], derivatives[4:])


@pytest.mark.parametrize("api", SPECTRAL_APIS)
@pytest.mark.parametrize("shape", [(4, 6), (70, 2500)], ids=str)
@pytest.mark.parametrize("value", [0.0, math.nan, math.inf])
def test_a_zero_or_broken_weight_loses_nothing(device, api, shape, value):
    torchs = torchs_layer(api, torch.randn(shape, dtype=torch.float64))
    layer, grad = ours(torchs, device), torch.randn(shape, dtype=torch.float64)
    weight, (u, v) = next(layer.parameters()), torchs.buffers()
    weight.data.fill_(value)
    broken = step(layer, grad.to(device))
    assert_identical((broken["u"].cpu(), broken["v"].cpu()), (u, v))
    if value == 0:
        assert not broken["output"].any()
        assert_same(broken["grad_weight"], grad)
    else:
        assert broken["output"].isnan().all()

    weight.data.copy_(next(torchs.parameters()))
    assert_same(step(layer, grad.to(device)), step(torchs, grad))


@pytest.mark.parametrize("api", SPECTRAL_APIS)
def test_a_weight_below_eps_is_divided_by_eps(device, api):
    weight = torch.randn(5, 7) * 1e-15
    layer = SPECTRAL_APIS[api][0](Holder(weight.to(device)))
    for training in [True] * 60 + [False]:
        result = step(layer.train(training), torch.ones(5, 7, device=device))
    assert error(result["output"], weight / 1e-12) < 1e-6
    assert error(result["grad_weight"], torch.full((5, 7), 1e12)) < 1e-6
    assert abs(result["u"].cpu() @ torch.linalg.svd(weight.double()).U[:, 0].float()) > 0.9999


@backends.on(backends.ALL)
@pytest.mark.parametrize("api", SPECTRAL_APIS)
@pytest.mark.parametrize("shape", [(4, 6), (70, 300)], ids=str)
def test_zero_vectors_restart_from_a_fixed_one(device, api, shape):
    torchs = torchs_layer(api, torch.randn(shape, dtype=torch.float64))
    layer, grad = ours(torchs, device), torch.randn(shape, dtype=torch.float64)
    for vector in layer.buffers():
        vector.zero_()
    state = torch.get_rng_state()
    actual = step(layer, grad.to(device))
    assert torch.equal(torch.get_rng_state(), state)

    # The hook's first product gives v, and the parametrization's gives u.
    start = torch.arange(1.0, 1 + shape[api == "hook"], dtype=torch.float64).sqrt()
    start, weight = start / start.norm(), next(torchs.parameters()).detach()
    product = weight @ start if api == "hook" else start @ weight
    vectors = (product / product.norm(), start)[:: 1 if api == "hook" else -1]
    assert_same((actual["u"], actual["v"]), vectors)
    assert_same(actual["output"], weight / product.norm())


@pytest.mark.parametrize("api", SPECTRAL_APIS)
def test_a_sparse_gradient(device, api):
    torchs = SPECTRAL_APIS[api][1](nn.Embedding(7, 4, sparse=True, dtype=torch.float64))
    layer, rows = ours(torchs, device), torch.tensor([1, 2, 2])
    layer(rows.to(device)).sin().sum().backward()
    torchs(rows).sin().sum().backward()
    assert_same(*(next(each.parameters()).grad.to_dense() for each in (layer, torchs)))
