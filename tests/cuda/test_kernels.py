"""Every branch of the launch code, against float64, on the simulator and on a GPU."""

import pytest
import torch

from ddpnorm.backends import selection
from ddpnorm.backends.interface import BatchOptions, BatchTensors, SpectralOptions, SpectralTensors
from ddpnorm.distributed.records import TAG_SIZE, Tag

from .. import backends, simulator
from ..support import FLOATS, assert_identical
from .cases import LARGE_CASES, SMALL_CASES, check, placer

pytestmark = backends.on([name for name in backends.KERNELS if name not in backends.CPU_KERNELS])


@pytest.fixture
def backend(device):
    return selection.select("native", torch.empty(1, device=device))


def bare_batch_norm(backend, input):
    tensors = BatchTensors(input)
    return backend.batch_norm_forward(tensors, BatchOptions(True, 1e-5)), tensors


def spectral_norm(backend, weight, u, v, options):
    return backend.spectral_norm_forward(SpectralTensors(weight, u, v), options)(weight, u, v)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", SMALL_CASES)
def test_matches_float64(backend, device, name, dtype):
    check(SMALL_CASES[name], backend, dtype, device)


@pytest.mark.parametrize("name", LARGE_CASES)
def test_matches_float64_on_large_grids(backend, device, name):
    check(LARGE_CASES[name], backend, device=device)


@pytest.mark.parametrize("name", SMALL_CASES)
def test_bits_depend_on_neither_alignment_nor_schedule(backend, device, name):
    aligned = SMALL_CASES[name].results(backend, placer(torch.float32, device))
    place = placer(torch.float32, device, offset=1)
    if device.type == "cuda":
        shifted = SMALL_CASES[name].results(backend, place)
    else:
        with simulator.device().configured(seed=12345):
            shifted = SMALL_CASES[name].results(backend, place)
    assert_identical(shifted, aligned)


@pytest.mark.parametrize("shape", [(5, 2, 5001), (5, 2, 9000), (9001, 3), (9001, 8)], ids=str)
def test_a_constant_has_no_variance(backend, device, shape):
    input = torch.full(shape, 1.2345e30, device=device)
    forward, tensors = bare_batch_norm(backend, input)
    mean, squares, count = forward.moments(tensors, Tag())[:-TAG_SIZE].split(shape[1])
    assert (mean == input.view(-1)[0].double()).all()
    assert (squares == 0).all()
    assert count == input[:, 0].numel()


def test_an_overflowed_variance_is_not_a_finite_output(backend, device):
    input = torch.randn(64, 3, device=device) * 1e25
    forward, tensors = bare_batch_norm(backend, input)
    output, _ = forward.normalize(tensors, 0.1, None)
    assert output.isnan().all()


@pytest.mark.parametrize("shape", [(5, 7), (96, 260), (9, 5001)], ids=str)
@pytest.mark.parametrize(
    ("dtype", "exponent"),
    [(torch.float32, 100), (torch.float32, -90), (torch.float64, 900), (torch.float64, -900)],
)
def test_norms_neither_overflow_nor_vanish(backend, device, shape, dtype, exponent):
    weight, u, v = (torch.randn(size, dtype=dtype, device=device) for size in (shape, *shape))
    options = SpectralOptions(dim=0, iterations=1, u_first=False, eps=0.0)
    results = []
    for scale in (1.0, 2.0**exponent):
        state = u.clone(), v.clone()
        results.append((spectral_norm(backend, weight * scale, *state, options)[0], *state))
    assert_identical(*results)  # a power of two changes no rounding


@pytest.mark.parametrize("shape", [(96, 260), (9, 5001), (2100, 18)], ids=str)
@pytest.mark.parametrize("value", [0.0, torch.inf, torch.nan])
def test_a_degenerate_product_leaves_the_vectors_across_launches(backend, device, shape, value):
    weight = torch.zeros(shape, device=device)
    weight[-1, -1] = value
    u, v = (torch.rand(size, device=device) for size in shape)
    before = torch.cat([u, v])
    _, saved = spectral_norm(backend, weight, u, v, SpectralOptions(2, 0, False, 1e-12))
    factors = [1.0, 0.0] if value == 0 else [torch.nan, torch.nan]
    assert_identical(torch.cat([u, v]), before)
    assert_identical(saved, torch.cat([before, before.new_tensor(factors)]))
