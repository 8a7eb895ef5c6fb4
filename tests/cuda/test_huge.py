"""Offsets past 2^32, on the simulator. Only a launch's last block runs, in sparse memory."""

import math
import mmap

import pytest
import torch
import torch.nn.functional as F

from .. import simulator

pytestmark = pytest.mark.cuda_sim

_MAP_NORESERVE = 0x4000


def sparse(*shape, dtype=torch.bfloat16):
    """Zeros that take no memory until they are touched."""
    flags = mmap.MAP_PRIVATE | _MAP_NORESERVE
    mapping = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags)
    mapping.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(mapping, dtype=dtype).view(shape)


@pytest.fixture
def last_block():
    with simulator.device().configured(last_blocks=1, multiprocessors=1 << 20):
        yield simulator.backend()


@pytest.mark.parametrize(("channels", "spatial"), [(1 << 14, 512), (1 << 14, 509), (1 << 23, 1)])
def test_batch_norm(last_block, channels, spatial):
    shape = (520, channels, spatial)
    input, output, grad, grad_input = (sparse(*shape) for _ in range(4))
    statistics = sparse(2 * channels + 1, dtype=torch.float64)
    statistics[-1] = 520 * spatial  # which the first block would write
    for tensor in (input, grad):
        tensor[:, -1:] = torch.randn(520, 1, spatial)
    common = {"input": input, "statistics": statistics, "training": True}
    common.update(channels=channels, shape=shape)
    with last_block.module.configured(multiprocessors=channels // 2):  # a block to a tile
        last_block.run("batch_norm_normalize", output=output, eps=1e-5, **common)
        last_block.run(
            "batch_norm_input_gradient", grad_output=grad, grad_input=grad_input, **common
        )

    last = input[:, -1:].float().requires_grad_()
    expected = F.batch_norm(last, None, None, training=True)
    expected.backward(grad[:, -1:].float())
    torch.testing.assert_close(output[:, -1:], expected.bfloat16())
    torch.testing.assert_close(grad_input[:, -1:], last.grad.bfloat16())


def test_slices_are_short_enough_to_count_in_float32(last_block):
    channels, spatial = 513, 1 << 25
    moments = torch.empty(2 * channels + 1, dtype=torch.float64)
    fields = {"channels": channels, "shape": (1, channels, spatial), "moments": moments}
    with last_block.module.configured(multiprocessors=1500), last_block.module.record() as log:
        last_block.run("batch_norm_statistics", input=sparse(channels, spatial), **fields)
    assert spatial / (log[0].blocks / channels) <= 1 << 24


def test_spectral_norm(last_block):
    rows, columns = 1 << 16, (1 << 16) + 64
    weight, output = sparse(rows, columns), sparse(rows, columns)
    weight[-1] = torch.randn(columns)
    u, v, saved = torch.ones(rows), torch.ones(columns), torch.zeros(rows + columns + 2)
    common = {"weight": weight, "rows": rows, "inner": columns, "saved": saved}
    # The last block sees only part of sigma, so ask for a scale of 1. It ends at the first columns.
    options = {"iterations": 1, "u_first": True, "clip": True, "target": 1e30}
    last_block.run("spectral_norm_forward", u=u, v=v, output=output, **options, **common)
    assert torch.equal(output[-1, :64], weight[-1, :64])

    saved[-2:] = torch.tensor([2.0, 0.0])
    last_block.run("spectral_norm_backward", grad_output=weight, grad_weight=output, **common)
    assert torch.equal(output[-1, :64], 2 * weight[-1, :64])
