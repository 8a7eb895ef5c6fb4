"""How the kernels use a GPU's memory and multiprocessors, as the simulator counts it."""

import math
from itertools import chain

import pytest
import torch

from benchmarks.cuda_counts import resnet50_bytes

from ..simulator.device import MULTIPROCESSORS
from .cases import BatchCase, SpectralCase
from .test_launches import launches, planned

pytestmark = pytest.mark.cuda_sim

FLOAT32, BFLOAT16 = torch.float32, torch.bfloat16


def batch(*shape, **options):
    return BatchCase(shape, None, **options)


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        (batch(16, 64, 56, 56, channels_last=True), BFLOAT16),
        (batch(16, 1024, 14, 14, channels_last=True), BFLOAT16),
        (batch(8, 24, 56, 56, channels_last=True, activation="relu"), torch.float16),
        (batch(8, 32, 24, 24, channels_last=True), FLOAT32),
        (batch(32, 8, 56, 56), BFLOAT16),
        (batch(8, 32, 24, 24), FLOAT32),
        (batch(32, 256, 7, 7), FLOAT32),
        (batch(32, 256, 7, 7), BFLOAT16),
        (batch(32, 64, 14, 14), BFLOAT16),
        (batch(16, 32, 32, 32, per_sample=True), FLOAT32),
    ],
    ids=lambda value: str(getattr(value, "shape", value)),
)
def test_a_batch_moves_16_bytes_at_a_time_and_within_5_per_cent_of_the_fewest_passes(case, dtype):
    size = math.prod(case.shape) * dtype.itemsize
    for part, passes in zip(launches(case, dtype), (3, 5), strict=True):
        moved = sum(launch.read + launch.written for launch in part)
        assert passes * size <= sum(launch.wide for launch in part) <= moved <= 1.05 * passes * size


@pytest.mark.parametrize(
    ("layout", "samples"), [(torch.contiguous_format, 2), (torch.channels_last, 16)], ids=str
)
def test_a_fused_resnet50_moves_at_most_225_mb_for_each_image(layout, samples):
    """A larger batch moves less for each, so the contiguous one can be small."""
    assert 222e6 < resnet50_bytes(True, samples, layout) <= 225e6


@pytest.mark.parametrize("gpu", MULTIPROCESSORS)
@pytest.mark.parametrize(
    "case",
    [
        batch(8, 3, 224, 224),
        batch(8, 3, 224, 224, channels_last=True),
        batch(8, 64, 56, 56, channels_last=True),
        batch(16, 314, 16, 16),
        batch(8, 2200, 7, 7),
        batch(48, 67, 32, 32, per_sample=True),
        SpectralCase((1, 1 << 20), None),
        SpectralCase((1 << 20, 1), None),
        SpectralCase((384, 5024), None),
    ],
    ids=lambda case: f"{case.shape}, {case.channels_last}",
)
def test_a_large_tensors_blocks_are_one_wave_that_is_at_least_half_full(simulated, gpu, case):
    slots = 2 * MULTIPROCESSORS[gpu]
    with simulated.configured(multiprocessors=MULTIPROCESSORS[gpu]):
        for launch in chain(*planned(case)):
            assert launch.kernel.startswith("merge") or slots / 2 <= launch.blocks <= slots, launch


@pytest.mark.parametrize(
    "case",
    [batch(16, 2, 64, 64), batch(8, 16, 32, 32, channels_last=True)],
    ids=["rows", "columns"],
)
def test_a_batchs_second_pass_goes_backward(case):
    for first, _, second in launches(case):
        assert first.backward < 0.01 * first.read
        assert second.backward > 0.8 * second.read  # all but each thread's first load


def test_a_weights_last_pass_goes_backward(simulated):
    """In stretches, so that only the first load of each is behind the one before."""
    with simulated.configured(multiprocessors=1):
        forward, backward = launches(SpectralCase((4096, 16), None, u_first=True))
    for *_, before, last in (forward, backward):
        assert before.backward / before.read < 0.05 < last.backward / last.read


def test_a_conditional_batch_norm_takes_the_plain_kernels_and_as_few_barriers():
    """A sample's map is to it what a channel is to the plain one."""
    conditional = launches(batch(8, 48, 32, 32, per_sample=True))
    plain = launches(batch(1, 8 * 48, 32, 32, training=False))
    assert conditional[0][-1].kernel == plain[0][0].kernel
    assert conditional[0][-1].barriers == plain[0][0].barriers
    adding, _, differentiating = conditional[1]
    assert adding.kernel == differentiating.kernel == plain[1][0].kernel
    assert adding.barriers + differentiating.barriers == plain[1][0].barriers
