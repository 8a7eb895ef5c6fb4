"""A list of layers gives each the bits that it would get alone."""

import pytest
import torch

from ddpnorm.backends import selection

from .. import backends
from ..cuda.cases import SPECTRAL_CASES, ListCase, SpectralCase, placer
from ..support import assert_identical


@backends.on(backends.KERNELS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("threads", [1, 3])
def test_each_layer_is_as_alone(device, dtype, threads):
    backend, place = (
        selection.select("native", torch.empty(1, device=device)),
        placer(dtype, device),
    )
    layers = (*SPECTRAL_CASES.values(), SpectralCase((200, 400), None))
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        together = ListCase(layers, None).results(backend, place)
    finally:
        torch.set_num_threads(before)
    for index, layer in enumerate(layers):
        alone = layer.results(backend, place)
        assert_identical({name: together[f"{name} {index}"] for name in alone}, alone)
